"""To an adapter, an outage is a pause: it logs one line, joins again, and goes on."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from aps.base import limits, loops
from aps.base.errors import ApsError, StoppedError, UnavailableError, fields, is_outage
from aps.clientside.binding import Call
from aps.clientside.models.tables import ModelTables
from aps.clientside.options import TIMEOUT_SECONDS
from aps.clientside.session import Session
from aps.protocol import messages as m

log = logging.getLogger("aps")

RECONNECT_SECONDS = 600.0
LEAST_SECONDS = 2.0  # for a try to have a chance
PAUSE_SECONDS = 0.1

T = TypeVar("T")


def patience_of(reconnect: float | None, options: dict[str, Any]) -> float:
    """`attach`'s `reconnect`, in seconds. A short one shortens the `timeout` in `options` too."""
    if reconnect is None:
        return 0.0 if "timeout" in options else RECONNECT_SECONDS
    if (seconds := limits.real("reconnect", reconnect)) != float("inf"):
        limits.number("reconnect", seconds, 0)
    if seconds:
        options.setdefault("timeout", min(max(seconds, LEAST_SECONDS), TIMEOUT_SECONDS))
    return seconds


class Return(NamedTuple):
    """What a worker finds when it is back."""

    session: Session
    steps: m.Steps  # of the main table
    lost_work: bool  # some that it had queued has failed
    restored: bool  # the job has gone back to a checkpoint


class Outages:
    """Keeps a `ModelWorker` in its job, for up to `patience` seconds of each outage.

    Its methods run on the caller's thread, while a task on the loop does the trying. After each
    outage, and before anything else is sent, `on_return` is called on the caller's thread. With no
    patience, errors are raised, and the next call makes one try.
    """

    def __init__(
        self, tables: ModelTables, call: Call, patience: float, on_return: Callable[[Return], None]
    ) -> None:
        self._tables, self._member, self._call = tables, tables.member, call
        self._patience, self._on_return = patience, on_return
        self._session = self._member.session  # the last that the worker has caught up in
        self._failure: UnavailableError | None = None  # of a call, since then
        self._lost_work = False
        self._trying: asyncio.Task[Return | ApsError] | None = None
        self._reported: ApsError | None = None

    @property
    def _absent(self) -> bool:
        return self._session.over or self._failure is not None

    @property
    def given_up(self) -> bool:
        """Has the caller been told that the job is gone, and had no sign of it since?"""
        return bool(self._patience and self._reported and self._absent)

    def try_in_background(self) -> bool:
        """Begin to join again if need be, and don't wait. Returns whether a call could go ahead."""
        if not self._patience:
            return True
        return self._begin().done() if self._absent else self._session.reachable

    def sit_out(self) -> None:
        """Until the worker is in its job."""
        while self._absent:
            outcome = self._call(partial(_outcome, self._begin()))
            self._trying = None
            if isinstance(outcome, ApsError):
                self._reported = outcome
                raise outcome
            self._session, self._lost_work = outcome.session, False
            self._failure = self._reported = None
            try:
                self._on_return(outcome)
            except UnavailableError as error:
                self._note(error)

    def once(self, write: Callable[[], object]) -> None:
        """A write that an outage interrupts is not made again, since a part may be applied."""
        try:
            write()
        except UnavailableError as error:
            self._note(error)
            self.sit_out()

    def repeating(self, action: Callable[[], T]) -> T:
        """For what is safe to do twice."""
        while True:
            self.sit_out()
            try:
                return action()
            except UnavailableError as error:
                self._note(error)

    def _note(self, error: UnavailableError) -> None:
        if not (self._patience and is_outage(error)):
            self._reported = error
            raise error
        self._failure, self._lost_work = error, True

    def _begin(self) -> "asyncio.Task[Return | ApsError]":
        if not self._trying:
            cause = self._session.ending or self._failure
            assert cause
            if self._patience and isinstance(cause, StoppedError) and cause is not self._reported:
                self._note(cause)
            if self._patience:
                log.warning(
                    "%s is out of its job, and tries to join again for up to %g s. A step that "
                    "was under way is not sent again. The cause: %s",
                    *(self._member.options.name, self._patience, cause),
                )

            async def begin() -> "asyncio.Task[Return | ApsError]":
                return asyncio.create_task(self._try(cause))

            self._trying = self._call(begin)
        return self._trying

    async def _try(self, cause: ApsError) -> Return | ApsError:
        """It gives its failure as a result, since nobody may be left to ask for it."""
        self._session.end(cause)
        left = max(self._patience - self._session.trouble, LEAST_SECONDS)
        try:
            if not self._patience:
                return await self._rejoin()
            async with loops.patience(left):
                while True:
                    try:
                        return await self._rejoin()
                    except UnavailableError as error:
                        if not is_outage(cause := error):
                            raise
                    await asyncio.sleep(PAUSE_SECONDS)
        except TimeoutError:
            text = f"{cause}. This worker has tried for reconnect={self._patience:g} s"
            self._member.session.end(failure := UnavailableError(text, **fields(cause)))
            return failure
        except ApsError as error:
            return error

    async def _rejoin(self) -> Return:
        try:
            await self._member.wait()
        except UnavailableError as error:
            self._note(error)
        session = self._member.live()
        await session.opened()
        await loops.everyone(table.live().opened() for table in self._tables)
        steps = await self._tables.main.count_steps()
        return Return(session, steps, self._lost_work, session.run != self._session.run)


async def _outcome(trying: "asyncio.Task[T]") -> T:
    return await asyncio.shield(trying)  # Ctrl-C ends only the wait
