"""A job's servers, as real processes on this machine."""

import asyncio
import os
from collections.abc import Iterable
from types import ModuleType
from typing import Self, cast

from aps import limits
from aps.errors import UsageError
from aps.processes import Family, start_servers

Plugin = str | os.PathLike[str] | ModuleType


class LocalCluster:
    """Servers on free loopback ports, for the length of a `with` or an `async with`.

    `plugins` are modules, or their names or files, that define rules with `@aps.rule`.
    """

    def __init__(
        self, servers: int = 1, *, device: str = "cpu", plugins: Plugin | Iterable[Plugin] = ()
    ) -> None:
        self._servers = limits.whole("servers", servers, 1)
        limits.at_most(servers, limits.SERVERS, "servers", "use fewer")
        self._arguments = [f"--device={device}"]
        alone = isinstance(plugins, (str, os.PathLike, ModuleType))
        for plugin in cast(Iterable[Plugin], [plugins] if alone else plugins):
            where = plugin.__file__ if isinstance(plugin, ModuleType) else plugin
            self._arguments.append(f"--plugin={where}")
        self._family = Family()
        self._addresses: list[str] = []

    @property
    def address(self) -> str:
        """The job's address, for `Client(address=…)`."""
        if not self._addresses:
            raise UsageError("this cluster isn't running; use it in a `with` or an `async with`")
        return ",".join(self._addresses)

    @property
    def pids(self) -> list[int]:
        """The servers' process ids, in the order of the address."""
        return [server.pid for server in self._family.children]

    def __enter__(self) -> Self:
        if self._family.children:
            raise UsageError("this cluster is already running")
        try:
            self._addresses = start_servers(self._family, [self._arguments] * self._servers)
        except BaseException:
            self._family.end()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._addresses = []
        self._family.end()

    async def __aenter__(self) -> Self:
        starting = asyncio.ensure_future(asyncio.to_thread(self.__enter__))
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:  # a thread can't be cancelled: see it out, then undo it
            await asyncio.gather(starting, return_exceptions=True)
            self.__exit__()
            raise

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.__exit__)
