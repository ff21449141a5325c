"""A client's connection to one server, which outlives its sockets."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from aps.base.access import Access
from aps.base.address import Address, Place
from aps.base.errors import ApsError, _SharingError
from aps.base.loops import ticks
from aps.base.tasks import Tasks
from aps.protocol.messages import Hello, Welcome
from aps.transport.dial import dial, give_up_sharing
from aps.transport.stream import Handler, Stream


class Lasting(Handler, ABC):
    """The base of `Channel` and `DataLink`: it dials a server, and dials again when it must.

    It reconnects only to the instance that it first found, wherever that has moved. It fails, for
    good, after `timeout` without a sign of health, and calls `on_failure` at most once.
    """

    welcome: Welcome

    def __init__(
        self,
        place: Place,
        access: Access,
        hello: Hello,
        timeout: float,
        on_failure: Callable[[ApsError], None],
    ) -> None:
        self.place, self._access = place, access
        self.stream: Stream | None = None
        self.error: ApsError | None = None
        self.epoch = 0  # of the server that it last reached
        self.trouble = 0.0  # seconds; a subclass clears it when work advances
        self._hello, self._timeout, self._on_failure = hello, timeout, on_failure
        self._tasks = Tasks(self.fail)

    @property
    def address(self) -> Address:
        return self.place.now[0]

    async def open(self, instance: int | None = None) -> None:
        """Connect. With `instance`, no other will do."""
        left = self._timeout - self.trouble
        stream, self.welcome = await dial(
            self.place, self._access, self._hello, self, left, instance
        )
        if self.error:
            stream.close()
            raise self.error
        if not self._tasks:
            self._tasks.start(self._watch())
        self.stream, self.epoch = stream, self.welcome.epoch
        self._resume(stream)
        stream.flush()

    def open_soon(self, instance: int) -> "asyncio.Task[None]":
        """`open` in the background, where a failure is this connection's. Cancel it to `close`."""
        return asyncio.create_task(self._open_or_fail(instance))

    def close(self, error: ApsError) -> None:
        self.error = self.error or error
        if self.stream:
            self.stream.close()
            self.stream = None
        self._tasks.cancel()

    def fail(self, error: ApsError) -> None:
        if not self.error:
            self.close(error)
            self._on_failure(error)

    def on_refusal(self, error: ApsError) -> None:
        """The server is closing this connection, and says why."""
        if not (isinstance(error, _SharingError) and self.stream):
            return self.fail(error)
        try:
            give_up_sharing(self.place, self._access, error)
        except ApsError as final:
            return self.fail(final)
        return self.stream.fail(ConnectionResetError())

    def on_lost(self, error: Exception) -> None:
        self.stream = None
        if isinstance(error, ApsError) or not isinstance(error, OSError):
            self.fail(
                ApsError(
                    f"the connection to server {self.address} failed: {error!r}",
                    server=self.address,
                )
            )
        else:
            self._tasks.start(self._open_or_fail(self.welcome.instance))

    @abstractmethod
    def _resume(self, stream: Stream) -> None:
        """Say again, on a new connection, whatever the old one may have lost."""

    def _beat(self, stream: Stream) -> None:
        """Called several times per timeout, while connected."""

    async def _open_or_fail(self, instance: int) -> None:
        try:
            await self.open(instance)
        except ApsError as error:
            self.fail(error)

    async def _watch(self) -> None:
        patience = min(self._timeout, self.welcome.evict_after)
        watched, silence = self.stream, 0.0
        async for passed in ticks(min(patience / 8, 0.5)):
            stream = self.stream
            self.trouble += passed
            silence = silence + passed if stream is watched else 0.0
            if stream and stream is watched and stream.heard:
                self.trouble = silence = 0.0
            watched = stream
            deposed = self.place.has_deposed(self.welcome.instance, self.welcome.epoch)
            if stream and (deposed or silence > patience / 2):  # perhaps only this one is dead
                stream.fail(TimeoutError())
            elif stream:
                stream.heard = False
                self._beat(stream)
