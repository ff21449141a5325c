"""The coroutine queue. Every transfer is a coroutine, and this is what runs it.

A coroutine runs until it awaits `turn()`, as it does after each block, or a `Signal`. The most
urgent ready one goes next, and equals take turns. There is no asyncio task per coroutine: the
queue resumes them straight from a socket's callback, which saves a small step most of its time.
"""

import asyncio
import heapq
import itertools
import types
from collections.abc import Callable, Coroutine, Generator, Iterable
from time import perf_counter
from typing import Any, TypeVar

from aps.base import limits
from aps.base.errors import NonFiniteError
from aps.base.failures import raise_or_log
from aps.base.meter import Meter
from aps.base.spin import Spinner

T = TypeVar("T")
Place = tuple[int, int, "Job"]  # in a heap: minus the priority, then a ticket
Subject = Callable[[], str]  # names what an operation is about, such as "key 3"


class Signal:
    """`await signal` parks a queued coroutine until the next `fire()`."""

    __slots__ = ("_parked", "_queue")

    def __init__(self, queue: "CoQueue") -> None:
        self._queue = queue
        self._parked: list[Place] = []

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

    def __init__(self, meter: Meter, priority: int, after: "Job | None", subject: Subject) -> None:
        self.priority, self.after, self.subject = priority, after, subject
        self.error: Exception | None = None
        self.result: Any = None
        self.on_cancel: list[Callable[[], None]] = []  # called if an awaiter is cancelled
        self._meter, self._began = meter, perf_counter()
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


class Job:
    """A coroutine in the queue."""

    __slots__ = ("blockers", "coroutine", "done", "followers", "operation", "priority")

    def __init__(
        self, coroutine: Coroutine[Any, Any, None], operation: Operation, priority: int
    ) -> None:
        self.coroutine, self.operation, self.priority = coroutine, operation, priority
        self.done = False
        self.blockers = 0
        self.followers: list[Job] = []


class CoQueue:
    """Holds at most `capacity` coroutines. `on_idle` is called whenever none is left to run.

    `poll` looks for what they are waiting for, ahead of the loop.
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
        self._jobs: dict[Job, None] = {}  # in order
        self._heap: list[Place] = []
        self._tickets = itertools.count()
        self._failed: list[Operation] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._divider: Job | None = None  # that every later operation waits for
        self._due = False  # the loop has a run scheduled

    def __len__(self) -> int:
        """The number of unfinished coroutines."""
        return len(self._jobs)

    def begin(
        self, coroutines: int, priority: int = 0, subject: Subject = lambda: "the job"
    ) -> Operation:
        """Start an operation, if there is room for all its coroutines. Higher priority is first."""
        if len(self._jobs) + coroutines > self._capacity:
            fix = "wait() for some before queueing more"
            limits.at_most(len(self._jobs) + coroutines, self._capacity, "queued transfers", fix)
        return Operation(self.meter, priority, self._divider, subject)

    def put(
        self,
        coroutine: Coroutine[Any, Any, None],
        operation: Operation,
        after: Iterable[Job] = (),
        priority: int | None = None,
    ) -> Job:
        """Queue `coroutine`, to start once the jobs in `after` have ended, well or badly."""
        job = Job(coroutine, operation, operation.priority if priority is None else priority)
        operation._left += 1
        self._jobs[job] = None
        for earlier in (*after, operation.after) if operation.after else after:
            if not earlier.done:
                earlier.followers.append(job)
                job.blockers += 1
        if not job.blockers:
            self._ready(job)
        if not self._due:  # not at once, so that calls made together share a system call
            self._due = True
            self._loop.call_soon(self.run)
        return job

    def put_between(self, work: Callable[[], "asyncio.Future[Any]"]) -> Operation:
        """Queue `work` behind every operation so far, and ahead of every later one."""
        earlier, operation = dict.fromkeys(job.operation for job in self._jobs), self.begin(1)

        async def between() -> None:
            try:
                for each in earlier:  # not their jobs, since one may yet queue more
                    if not each.done():
                        await self.until(_wait_in(each._waiters))
                operation.result = await self.until(work())
            finally:
                if self._divider is job:
                    self._divider = None

        self._divider = job = self.put(between(), operation)
        return operation

    def run(self) -> None:
        """Resume coroutines until none is ready."""
        heap, self._due = self._heap, False
        while heap:
            job = (place := heapq.heappop(heap))[2]
            try:
                signal = job.coroutine.send(None)
            except StopIteration:
                self._finish(job, None)
            except Exception as error:
                self._finish(job, error)
            else:
                if signal is None:
                    self._ready(job)
                else:
                    heapq.heappush(signal._parked, place)
        self._on_idle()

    async def wait(self, raises: Callable[[Exception], bool] = lambda error: True) -> None:
        """Until the queue is empty. Then `report` the failures."""
        began = perf_counter()
        self.run()
        if self._jobs:
            self.meter.waiting.start(began)  # only now, while the servers are at work
            try:
                if self._spinner.worthwhile():
                    await turn()  # the loop's, which it would otherwise never have
                    self._spinner.poll(self._poll, self._jobs)
                if self._jobs:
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

    def abort(self, error: Exception) -> None:
        """End every coroutine, and fail its operation with `error`."""
        for job in list(self._jobs):
            job.coroutine.close()
            self._finish(job, error)
        self._heap.clear()

    def _ready(self, job: Job) -> None:
        if not job.done:
            heapq.heappush(self._heap, (-job.priority, next(self._tickets), job))

    def _finish(self, job: Job, error: Exception | None) -> None:
        job.done = True
        del self._jobs[job]
        for follower in job.followers:
            follower.blockers -= 1
            if not follower.blockers:
                self._ready(follower)
        operation = job.operation
        if error and not operation.error:
            operation.error = error
            self.meter.refused += isinstance(error, NonFiniteError)
            if self._failed and self._failed[-1]._seen:
                self._failed.pop()
            self._failed.append(operation)
        operation._left -= 1
        if not operation._left:
            self.meter.latencies.append(perf_counter() - operation._began)
            operation.on_cancel.clear()
            _wake(operation._waiters)
        if not self._jobs:
            _wake(self._waiters)


def _wait_in(waiters: "list[asyncio.Future[None]]") -> "asyncio.Future[None]":
    waiters.append(asyncio.get_running_loop().create_future())
    return waiters[-1]


def _wake(waiters: "list[asyncio.Future[None]]") -> None:
    while waiters:
        if not (waiter := waiters.pop()).done():
            waiter.set_result(None)
