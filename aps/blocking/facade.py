"""What a blocking client and a blocking store share: the thread, and the calls that all have."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

from aps.base.failures import raise_or_log
from aps.base.loops import LoopThread
from aps.clientside.binding import Work
from aps.clientside.participant import Participant

T = TypeVar("T")


class Facade:
    """Runs a `Participant` on a loop of its own, for callers that don't `await`.

    The blocking client and store extend it. The thread lives from `start` until `stop`. Calls reach
    the loop in the order that they were made, whether they wait (`_call`) or not (`_queue`).
    """

    def __init__(self, inner: Participant) -> None:
        self._inner, self._member = inner, inner._member
        self._thread: LoopThread | None = None
        self._refused: list[Exception] = []  # by a full queue, for the next call to raise

    @property
    def rank(self) -> int | None:
        return self._inner.rank

    @property
    def num_workers(self) -> int:
        return self._inner.num_workers

    def start(self) -> None:
        self._member.require_idle()
        work = self._starter()
        self._thread = LoopThread("aps-transfers")
        try:
            self._run(work)
        except BaseException:
            self._close()
            raise

    def stop(self, shutdown: bool = False) -> None:
        self._finish(partial(self._inner.stop, shutdown))

    def wait(self) -> None:
        self._call(self._inner.wait)

    def ping(self) -> int:
        return self._call(self._inner.ping)

    def barrier(self) -> None:
        self._call(self._inner.barrier)

    def checkpoint(self) -> None:
        self._member.running()
        self._queue(self._inner.checkpoint)

    def report(self, **numbers: Any) -> None:
        self._inner.report(**numbers)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._finish(partial(self._inner.__aexit__, kind, error, trace))

    def _starter(self) -> Work[None]:
        return self._inner.start

    def _queue(self, put: Callable[[], object]) -> None:
        def on_loop() -> None:
            try:
                put()
            except Exception as error:
                self._refused.append(error)

        assert self._thread
        self._thread.loop.call_soon_threadsafe(on_loop)

    def _call(self, work: Work[T]) -> T:
        self._member.running()
        result = self._run(work)
        if self._refused:
            self._report(raises=True)
        return result

    def _report(self, *, raises: bool) -> None:
        refused, self._refused = self._refused, []
        subject = f"table {self._member.options.group!r}"
        raise_or_log([(error, subject) for error in refused], lambda error: raises)

    def _run(self, work: Work[T]) -> T:
        assert self._thread
        future = self._thread.submit(work())
        try:
            return future.result()
        finally:
            future.cancel()  # if Ctrl-C ended the wait

    def _finish(self, stop: Work[None]) -> None:
        if self._thread:
            self._member.running()
            try:
                self._call(stop)
            finally:
                self._close()

    def _close(self) -> None:
        if thread := self._thread:
            self._thread = None
            thread.loop.call_soon_threadsafe(self._member.abandon)
            thread.close()
            self._report(raises=False)
