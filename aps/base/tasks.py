"""Background work that can't die unseen."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from aps.base.errors import ApsError

log = logging.getLogger("aps")

OnFault = Callable[[ApsError], None]


def fault(what: str, error: BaseException) -> ApsError:
    """Log an exception that nothing was prepared for, and return what its owner is to raise."""
    failure = ApsError(
        f"{what} failed with {error!r}. That is a bug in aps; please report it, with the log"
    )
    failure.__cause__ = error
    log.error("%s", failure, exc_info=error)
    return failure


class Tasks:
    """One owner's background tasks. If any raises, it is logged and `on_fault` is called."""

    def __init__(self, on_fault: OnFault) -> None:
        self._on_fault = on_fault
        self._running: dict[asyncio.Task[None], None] = {}  # in order

    def __bool__(self) -> bool:
        return bool(self._running)

    def start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._running[task := asyncio.create_task(work)] = None
        task.add_done_callback(self._finish)
        return task

    def soon(self, callback: Callable[[], None]) -> None:
        """The same for a call on the loop's next turn."""

        def call() -> None:
            try:
                callback()
            except Exception as error:
                self._on_fault(fault("a background call", error))

        asyncio.get_running_loop().call_soon(call)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        if self._running:
            await asyncio.wait(self._running)

    def _finish(self, task: "asyncio.Task[None]") -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            self._on_fault(fault("a background task", error))
