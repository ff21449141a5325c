"""A client's life in a job, from `start` to `stop`: one queue, and one session after another."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from aps.base import limits
from aps.base.access import Access
from aps.base.address import Address
from aps.base.errors import (
    ApsError,
    EvictedError,
    StoppedError,
    UnavailableError,
    UsageError,
    for_good,
)
from aps.base.machine import allow_many_connections
from aps.clientside.admin import stop_job
from aps.clientside.options import Options
from aps.clientside.session import Session
from aps.coq import CoQueue, Operation
from aps.discovery.directory import Directory

log = logging.getLogger("aps")


def _actionable(error: Exception) -> bool:
    """With the servers gone, there is nobody left to finish the work with."""
    return isinstance(error, EvictedError) or not isinstance(error, UnavailableError)


def _never(error: Exception) -> bool:
    return False


class Membership:
    """One client's place in a job, which outlasts its sessions.

    Every client, store and adapter has one, and gets sessions from it. At most one session is
    unended at a time. All share one queue, and a new one begins only when work needs it. `live`,
    `checkpoint`, `abandon` and the coroutines run on the client's loop; the rest, on any thread.
    """

    def __init__(self, options: Options) -> None:
        allow_many_connections()
        self.options = options
        self._directory = Directory(options.where)
        self._session: Session | None = None
        self._process: int | None = None  # whose it is, from `start` to `stop`

    @property
    def session(self) -> Session:
        """The latest session, even if it has ended."""
        if not self._session:
            raise UsageError("this client hasn't started; use it in a `with`, or start() it")
        return self._session

    @property
    def rank(self) -> int | None:
        return self.session.rank

    @property
    def workers(self) -> int:
        return self.session.workers

    @property
    def connected(self) -> bool:
        """Is the latest session still going?"""
        return not self.session.over

    @property
    def stopped(self) -> bool:
        """Were the job's servers stopped on purpose?"""
        return isinstance(self.session.ending, StoppedError)

    def running(self) -> Session:
        """The latest session, if this process has started the client and not stopped it."""
        if self._process != os.getpid() and self.session:
            if self._process:
                raise UsageError("this client belongs to the parent process; make a new one here")
            raise UsageError("this client isn't running; use it in a `with`, or start() it")
        return self.session

    def live(self) -> Session:
        """The session, or if that has ended a new one, which takes work while it opens."""
        session = self.session
        if session.over:
            session.end_if_failed()
            self.running()
            session = self._session = Session(self.options, self._directory, session.queue, session)
            session.background(session.open())
        return session

    def require_worker(self, action: str) -> None:
        if self.options.readonly:
            raise UsageError(f"a reader can't {action}; make the client without readonly=True")

    def require_idle(self) -> None:
        if self._process:
            raise UsageError("this client has already started")

    def use_own_server(self, address: Address, access: Access) -> None:
        """Join as the only worker of a server whose address wasn't known until it started."""
        self.require_idle()
        self.options = dataclasses.replace(self.options, where=(address,), access=access, rank=0)

    async def start(self, begin: Callable[[Session], Awaitable[None]]) -> None:
        """Open a session and `begin` in it, again if the job evicts it meanwhile."""
        self.require_idle()
        queue, self._session = CoQueue(self._flush, poll=self._poll), None
        while not self._process:
            self._directory = directory = Directory(self.options.where)
            try:
                await directory.open(self.options.timeout)
                session = self._session = Session(self.options, directory, queue, self._session)
                await session.open()
                await begin(session)
                self._process = os.getpid()
            except BaseException as error:
                if self._session and isinstance(error, Exception):
                    self._session.note_failure(error)
                self.abandon(error if isinstance(error, ApsError) else None)
                if not isinstance(error, EvictedError):
                    raise

    async def stop(self, shutdown: bool, raises: Callable[[Exception], bool] = _actionable) -> None:
        """Finish queued work and leave. The failures that it doesn't raise are logged."""
        if not self._process:
            return
        session = self.running()
        try:
            try:
                await session.queue.wait(raises)
            finally:
                if not len(session.queue):
                    await (self._stop_servers() if shutdown else self._leave())
        finally:
            self.abandon()

    async def exit(self, error: BaseException | None) -> None:
        """Stop, as suits the way that a `with` block ended."""
        if self._session and isinstance(error, Exception):
            self._session.note_failure(error)
        if not error:
            await self.stop(shutdown=False)
        elif isinstance(error, Exception) and not self._may_wait_for_others():
            with contextlib.suppress(ApsError):  # it would hide the caller's own
                await self.stop(shutdown=False, raises=_never)
        else:  # Ctrl-C, a cancellation, or work that may never end: wait for nothing
            self.abandon()

    def fail(self, error: ApsError) -> None:
        """End the session, and have the job's status show why."""
        if self._session:
            self._session.note_failure(error)
            self._session.end(error)

    def abandon(self, cause: ApsError | None = None) -> None:
        self._process = None
        if self._session:
            self._session.queue.report(_never)
            self._session.end(cause or for_good("the client has stopped"))
        self._directory.close()

    async def wait(self) -> None:
        await self.running().queue.wait()

    async def ping(self) -> int:
        queue = self.running().queue
        queue.run()
        await asyncio.sleep(0)
        return len(queue)

    async def barrier(self) -> None:
        self.require_worker("join a barrier")
        await self.wait()
        await self.live().barrier()

    def checkpoint(self) -> Operation:
        self.running()
        session = self.live()
        return session.queue.put_between(lambda: session.spawn(session.save()))

    def report(self, numbers: Mapping[str, Any]) -> None:
        session = self.running()
        session.report({limits.name("a metric", k): limits.real(k, v) for k, v in numbers.items()})

    def count_refusal(self) -> None:
        """For an adapter that has found NaN or infinity itself, and so sent nothing."""
        self.session.count_refusal()

    def _flush(self) -> None:
        for link in self._session.links if self._session else ():
            if link.stream:
                link.stream.flush()

    def _poll(self) -> None:
        for link in self._session.links if self._session else ():
            if link.stream:
                link.stream.poll()

    def _may_wait_for_others(self) -> bool:
        return bool(self._process and self.session.paced and len(self.session.queue))

    async def _leave(self) -> None:
        with contextlib.suppress(UnavailableError):  # then it has as good as left
            await self.session.leave()

    async def _stop_servers(self) -> None:
        timeout = self.options.timeout
        try:
            # A server that has been waited for already gets no second timeout.
            timeout = min(timeout, 1) if self.session.over else timeout
            await stop_job(self.options.where, self.options.access, timeout)
        except UnavailableError as error:
            log.warning("not every server was stopped: %s", error)
