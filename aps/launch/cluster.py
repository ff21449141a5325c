"""A job's servers, as real processes on this machine."""

import asyncio
import contextlib
import itertools
import os
import signal
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Self, cast

from aps.base import limits
from aps.base.access import Access
from aps.base.address import parse_one
from aps.base.errors import ApsError, CheckpointError, UsageError
from aps.base.loops import run_on_thread
from aps.base.processes import SAVING_SECONDS, Family, start_servers
from aps.clientside import options, resizing
from aps.dashboard.launch import launched
from aps.kernels.devices import expand

Plugin = str | os.PathLike[str] | ModuleType


class LocalCluster:
    """Servers on free loopback ports, from `start()` to `stop()` or within a `with`.

    `plugins` are modules, or their names or files, that define rules with `@aps.rule`.
    """

    def __init__(
        self,
        servers: int = 1,
        *,
        device: str = "cpu",
        plugins: Plugin | Iterable[Plugin] = (),
        checkpoint_dir: str | os.PathLike[str] | None = None,
        dashboard: bool = False,
    ) -> None:
        self._servers = limits.whole("servers", servers, 1)
        limits.at_most(servers, limits.SERVERS, "servers", "use fewer")
        self._device, self._arguments = device, []
        if checkpoint_dir is not None:
            self._arguments.append(
                f"--checkpoint-dir={limits.path('checkpoint_dir', checkpoint_dir)}"
            )
        alone = isinstance(plugins, (str, os.PathLike, ModuleType))
        for plugin in cast(Iterable[Plugin], [plugins] if alone else plugins):
            where = plugin.__file__ if isinstance(plugin, ModuleType) else plugin
            self._arguments.append(f"--plugin={where}")
        self._dashboard = options.flag("dashboard", dashboard)
        self._url: str | None = None
        self._saves = checkpoint_dir is not None
        self._family = Family(SAVING_SECONDS) if self._saves else Family()
        self._watchers = contextlib.ExitStack()
        self._addresses: list[str] = []

    @property
    def address(self) -> str:
        """The job's address, for `Client(address=…)`."""
        if not self._addresses:
            raise UsageError("this cluster isn't running; use it in a `with`, or start() it")
        return ",".join(self._addresses)

    @property
    def pids(self) -> list[int]:
        """The servers' process ids, in the order of the address."""
        return [server.pid for server in self._family.children]

    @property
    def dashboard_url(self) -> str | None:
        return self._url

    def start(self) -> str:
        """Start the servers, and return the job's address."""
        if self._family.children:
            raise UsageError("this cluster is already running")
        try:
            self._devices = itertools.cycle(expand(str(self._device)))
            self._addresses = self._start_servers(self._servers)
            run_on_thread(resizing.introduce(self._addresses, _access()))
            if self._dashboard:
                self._url = self._watchers.enter_context(launched({"APS_ADDRESS": self.address}))
                print(f"aps: the dashboard is at {self._url}", file=sys.stderr)
        except BaseException:
            self.stop()
            raise
        return self.address

    def add_server(self) -> str:
        """Start one more server, and return its address once the shares are equal again."""
        lead, children = parse_one(self.address.split(",")[0]), self._family.children
        limits.at_most(len(children) + 1, limits.SERVERS, "servers", "use fewer")
        run_on_thread(resizing.begin_job(lead, _access()))
        with contextlib.ExitStack() as undo:
            undo.callback(self._bury_after, len(children))
            [address] = self._start_servers(1, f"--join={lead}", "--kind=added")
            self._addresses.append(address)
            undo.pop_all()  # from here on, it may hold a share even if this call is interrupted
        try:
            run_on_thread(resizing.await_share(lead, parse_one(address), _access()))
        except ApsError:
            self._bury_after(len(children) - 1)
            raise
        return address

    def remove_server(self, address: str) -> None:
        """Share that server's part out equally among the others, and stop it."""
        index = resizing.removable(address, self.address)
        if self._family.children[index].poll() is None:
            run_on_thread(resizing.remove(self._addresses, index, _access()))
        del self._addresses[index]
        self._family.children[index].wait()
        self._family.bury(self._family.children[index])

    def stop(self) -> None:
        """With a `checkpoint_dir`, the job is saved first."""
        saving = [
            s for s in self._family.children if self._saves and self._addresses and s.poll() is None
        ]
        self._addresses, self._url = [], None
        with self._family:
            self._watchers.close()
        # One that was already on its way out, having saved, may die of the signal itself.
        if any(server.returncode not in (0, -signal.SIGTERM) for server in saving):
            raise CheckpointError("the servers stopped without a last checkpoint; see their output")

    def _start_servers(self, count: int, *arguments: str) -> list[str]:
        devices = itertools.islice(self._devices, count)
        each = [[*self._arguments, *arguments, f"--device={device}"] for device in devices]
        return start_servers(self._family, each)

    def _bury_after(self, count: int) -> None:
        del self._addresses[count:]
        for child in self._family.children[count:]:
            self._family.bury(child)

    def _repr_html_(self) -> str | None:
        """How a notebook shows it."""
        link = f'<a href="{self._url}" target="_blank">aps dashboard</a>'
        frame = f'<iframe src="{self._url}" title="aps" width="100%" height="720"></iframe>'
        return self._url and f"<p>{link}</p>{frame}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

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


def _access() -> Access:
    """Its servers have this program's token, and no certificate."""
    return Access(Access.of(None).token)
