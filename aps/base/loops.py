"""Event loops: one on a thread of its own, and time as a loop has really seen it pass."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from aps.base import runtime

T = TypeVar("T")


class LoopThread:
    """A loop on a thread of its own."""

    def __init__(self, name: str) -> None:
        self.stack = contextlib.AsyncExitStack()  # for the loop to unwind when it is closed
        self._closing = asyncio.Event()
        self.loop, self._join = runtime.current().loop_thread(name, self._live)

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self) -> None:
        """Cancel whatever still runs, and wait for the thread."""
        self.loop.call_soon_threadsafe(self._closing.set)
        self._join()

    async def _live(self) -> None:
        async with self.stack:
            await self._closing.wait()


async def ticks(period: float) -> AsyncIterator[float]:
    """Every `period`, yield the seconds that passed while this loop was able to listen.

    A process that was frozen, or a loop that was busy, must not blame its peers for the silence.
    """
    while True:
        before = runtime.now()
        await asyncio.sleep(period)
        yield min(runtime.now() - before, 2 * period)


@contextlib.asynccontextmanager
async def patience(seconds: float, futile: Callable[[], bool] = bool) -> AsyncIterator[None]:
    """`asyncio.timeout`, in the time of `ticks`. It expires early if waiting becomes `futile`."""

    async def expire(left: float) -> None:
        async for passed in ticks(0.05):
            if (left := left - passed) <= 0 or futile():
                return timeout.reschedule(0)
        return None

    async with asyncio.timeout(None) as timeout:
        clock = asyncio.create_task(expire(seconds))
        try:
            yield
        finally:
            clock.cancel()


async def everyone(work: Iterable[Awaitable[T]]) -> list[T]:
    """Run it all at once. The first failure cancels the rest, and is raised as it is."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def run_on_thread(work: Coroutine[Any, Any, T]) -> T:
    """For a call that blocks, and may be made where a loop is already running."""
    with contextlib.closing(LoopThread("aps-request")) as thread:
        return thread.submit(work).result()
