"""The coroutine queue. Every transfer is a coroutine, and this is what runs it.

A coroutine runs until it awaits `turn()`, as it does after each block, or a `Signal`. The most
urgent ready one goes next, and equals take turns. There is no asyncio task per coroutine: the
queue resumes them straight from a socket's callback, which saves a small step most of its time.
"""

import asyncio
import contextlib
import heapq
import itertools
import types
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from typing import Any, TypeVar

from aps.base import limits
from aps.base.errors import NonFiniteError
from aps.base.failures import raise_or_log
from aps.base.meter import Meter
from aps.base.spin import Spinner

T = TypeVar("T")
HeapEntry = tuple[int, int, "QueuedCoroutine"]  # minus the priority, then a ticket
Subject = Callable[[], str]  # names what an operation is about, such as "key 3"


class Signal:
    """`await signal` parks a queued coroutine until the next `fire()`."""

    __slots__ = ("_parked", "_queue")

    def __init__(self, queue: "CoQueue") -> None:
        self._queue = queue
        self._parked: list[HeapEntry] = []

    def __await__(self) -> Generator["Signal", None, None]:
        yield self

    def fire(self) -> None:
        """Make the parked coroutines ready. They go on when the queue next runs."""
        while self._parked:
            self._queue._ready(heapq.heappop(self._parked)[2])

    def fire_one(self) -> None:
        """The same for only the most urgent."""
        if self._parked:
            self._queue._ready(heapq.heappop(self._parked)[2])


@types.coroutine
def turn() -> Generator[None, None, None]:
    """Let the other coroutines go first, unless they are less urgent."""
    yield


class Operation:
    """One call's coroutines. Awaiting it waits for them all, and raises the first failure."""

    __slots__ = (
        "_began", "_left", "_meter", "_seen", "_waiters", "after", "error", "on_cancel",
        "priority", "result", "subject",
    )  # fmt: skip

    def __init__(
        self, meter: Meter, priority: int, after: "QueuedCoroutine | None", subject: Subject
    ) -> None:
        self.priority, self.after, self.subject = priority, after, subject
        self.error: Exception | None = None
        self.result: Any = None
        self.on_cancel: list[Callable[[], None]] = []  # called if an awaiter is cancelled
        self._meter, self._began = meter, meter.now()
        self._left = 0
        self._seen = False  # its failure has been raised or logged
        self._waiters: list[asyncio.Future[None]] = []

    def done(self) -> bool:
        return not self._left

    def cancel(self) -> None:
        while self._left and self.on_cancel:
            self.on_cancel.pop()()

    def __await__(self) -> Generator[Any, None, Any]:
        if self._left:
            try:
                with self._meter.waiting:
                    yield from _wait_in(self._waiters).__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
        if self.error:
            self._seen = True
            raise self.error
        return self.result


class QueuedCoroutine:
    """A coroutine in the queue."""

    __slots__ = ("blockers", "coroutine", "done", "followers", "operation", "priority", "work")

    def __init__(
        self, coroutine: Coroutine[Any, Any, None], operation: Operation, priority: int, work: Any
    ) -> None:
        self.coroutine, self.operation, self.priority = coroutine, operation, priority
        self.work = work
        self.done = False
        self.blockers = 0
        self.followers: list[QueuedCoroutine] = []


class CoQueue:
    """Runs one client's transfers, the most urgent first.

    `Membership` makes it, tables put coroutines in it, and data links run it as frames arrive.
    It is used from one loop only, and holds at most `capacity` coroutines. `report` raises or
    logs every failure that no awaiter has seen.

    `on_idle` is called whenever no coroutine is ready to run. `poll` looks for what they are
    waiting for, ahead of the loop.
    """

    def __init__(
        self,
        on_idle: Callable[[], None] = lambda: None,
        capacity: int = limits.QUEUED,
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        self._poll, self._spinner = poll, Spinner()
        self.meter = Meter()
        self._on_idle, self._capacity = on_idle, capacity
        self._loop = asyncio.get_running_loop()
        self._unfinished: dict[QueuedCoroutine, None] = {}  # in order
        self._heap: list[HeapEntry] = []
        self._tickets = itertools.count()
        self._failed: list[Operation] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._divider: QueuedCoroutine | None = None  # that every later operation waits for
        self._due = False  # the loop has a run scheduled

    def __len__(self) -> int:
        """The number of unfinished coroutines."""
        return len(self._unfinished)

    def begin(
        self, coroutines: int, priority: int = 0, subject: Subject = lambda: "the job"
    ) -> Operation:
        """Start an operation, if there is room for all its coroutines. Higher priority is first."""
        if (total := len(self._unfinished) + coroutines) > self._capacity:
            fix = "wait() for some before queueing more"
            limits.at_most(total, self._capacity, "queued transfers", fix)
        return Operation(self.meter, priority, self._divider, subject)

    def put(
        self,
        coroutine: Coroutine[Any, Any, None],
        operation: Operation,
        after: Iterable[QueuedCoroutine] = (),
        priority: int | None = None,
        work: Any = None,
    ) -> QueuedCoroutine:
        """Queue `coroutine`, to start once those in `after` have ended, well or badly.

        It can be `withdrawn` if it names the `work` that it is a part of.
        """
        queued = QueuedCoroutine(
            coroutine, operation, operation.priority if priority is None else priority, work
        )
        operation._left += 1
        self._unfinished[queued] = None
        for earlier in (*after, operation.after) if operation.after else after:
            if not earlier.done:
                earlier.followers.append(queued)
                queued.blockers += 1
        if not queued.blockers:
            self._ready(queued)
        if not self._due:  # not at once, so that calls made together share a system call
            self._due = True
            self._loop.call_soon(self.run)
        return queued

    def put_between(self, work: Callable[[], "asyncio.Future[Any]"]) -> Operation:
        """Queue `work` behind every operation so far, and ahead of every later one."""
        earlier = dict.fromkeys(queued.operation for queued in self._unfinished)
        operation = self.begin(1)

        async def between() -> None:
            try:
                for each in earlier:  # not their coroutines, since one may yet queue more
                    if not each.done():
                        await self.until(_wait_in(each._waiters))
                operation.result = await self.until(work())
            finally:
                if self._divider is queued:
                    self._divider = None

        self._divider = queued = self.put(between(), operation)
        return operation

    def run(self) -> None:
        """Resume coroutines until none is ready."""
        heap, self._due = self._heap, False
        while heap:
            entry = heapq.heappop(heap)
            queued = entry[2]
            try:
                signal = queued.coroutine.send(None)
            except StopIteration:
                self._finish(queued, None)
            except Exception as error:
                self._finish(queued, error)
            else:
                if signal is None:
                    self._ready(queued)
                else:
                    heapq.heappush(signal._parked, entry)
        self._on_idle()

    async def wait(self, raises: Callable[[Exception], bool] = lambda error: True) -> None:
        """Until the queue is empty. Then `report` the failures."""
        began = self.meter.now()
        self.run()
        if self._unfinished:
            self.meter.waiting.start(began)  # only now, while the servers are at work
            try:
                if self._spinner.worthwhile():
                    await turn()  # the loop's, which it would otherwise never have
                    self._spinner.poll(self._poll, self._unfinished)
                if self._unfinished:
                    await _wait_in(self._waiters)
            finally:
                self.meter.waiting.stop()
        if self._failed:
            self.report(raises)

    def report(self, raises: Callable[[Exception], bool]) -> None:
        """Of the failures that nobody has seen, raise the first that it `raises`. Log the rest."""
        failed, self._failed = self._failed, []
        unseen = [(each.error, each.subject()) for each in failed if each.error and not each._seen]
        raise_or_log(unseen, raises)

    async def until(self, future: "asyncio.Future[T]") -> T:
        """How a queued coroutine awaits an asyncio future."""
        signal = Signal(self)
        future.add_done_callback(lambda _: signal.fire())
        future.add_done_callback(lambda _: self.run())
        await signal
        return future.result()

    @contextlib.contextmanager
    def withdrawn(self) -> Iterator[list[tuple[Operation, Any]]]:
        """End every coroutine that names its work, and give that work in the order it was queued.

        Their operations stay unfinished within the block, so that it can queue the work anew.
        """
        taken = [queued for queued in self._unfinished if queued.work is not None]
        works = list({id(each.work): (each.operation, each.work) for each in taken}.values())
        for queued in taken:
            queued.coroutine.close()
            queued.done = True
        self._heap[:] = sorted(entry for entry in self._heap if not entry[2].done)
        yield works
        for queued in taken:
            self._finish(queued, None)

    def abort(self, error: Exception) -> None:
        """End every coroutine, and fail its operation with `error`."""
        for queued in list(self._unfinished):
            queued.coroutine.close()
            self._finish(queued, error)
        self._heap.clear()

    def _ready(self, queued: QueuedCoroutine) -> None:
        if not queued.done:
            heapq.heappush(self._heap, (-queued.priority, next(self._tickets), queued))

    def _finish(self, queued: QueuedCoroutine, error: Exception | None) -> None:
        queued.done, queued.work = True, None
        del self._unfinished[queued]
        for follower in queued.followers:
            follower.blockers -= 1
            if not follower.blockers:
                self._ready(follower)
        operation = queued.operation
        if error and not operation.error:
            operation.error = error
            if isinstance(error, NonFiniteError):
                self.meter.count_refusal()
            if self._failed and self._failed[-1]._seen:
                self._failed.pop()
            self._failed.append(operation)
        operation._left -= 1
        if not operation._left:
            self.meter.latencies.append(self.meter.now() - operation._began)
            operation.on_cancel.clear()
            _wake(operation._waiters)
        if not self._unfinished:
            _wake(self._waiters)


def _wait_in(waiters: "list[asyncio.Future[None]]") -> "asyncio.Future[None]":
    waiters.append(asyncio.get_running_loop().create_future())
    return waiters[-1]


def _wake(waiters: "list[asyncio.Future[None]]") -> None:
    while waiters:
        if not (waiter := waiters.pop()).done():
            waiter.set_result(None)
