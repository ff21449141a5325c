"""The client without `await`. Its transfers run on a thread of their own."""

from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

from aps import client
from aps.errors import ApsError, UsageError
from aps.loops import LoopThread
from aps.protocol.frames import ASSIGN, GRAD

__all__ = ["Client"]

T = TypeVar("T")


class Client:
    """`aps.Client`, with the same options and methods.

    `send_grad`, `send_param` and `recv_param` only queue, and `wait()` completes them.
    Everything else blocks and returns its value.
    """

    def __init__(self, param: Any, grad: Any = None, **options: Any) -> None:
        self._client = client.Client(param, grad, **options)
        self._thread: LoopThread | None = None
        self._refused: ApsError | None = None  # by a full queue, for `wait` to raise

    @property
    def rank(self) -> int | None:
        return self._client.rank

    @property
    def num_workers(self) -> int:
        return self._client.num_workers

    @property
    def version(self) -> int:
        return self._client.version

    @property
    def staleness(self) -> int:
        return self._client.staleness

    def start(self) -> None:
        if self._thread:
            raise UsageError("this client has already started")
        self._client._param.marked()
        self._thread = LoopThread("aps-transfers")
        try:
            self._run(self._client.start())
        except BaseException:
            self._close()
            raise

    def stop(self, shutdown: bool = False) -> None:
        self._finish(lambda: self._client.stop(shutdown))

    def send_grad(self) -> None:
        self._queue(self._client._write, GRAD, self._client._source(GRAD))

    def send_param(self) -> None:
        self._queue(self._client._write, ASSIGN, self._client._source(ASSIGN))

    def recv_param(self) -> None:
        self._queue(self._client._pull, self._client._target())

    def wait(self) -> None:
        self._call(self._client.wait)

    def ping(self) -> int:
        return self._call(self._client.ping)

    def step(self) -> None:
        source, target = self._client._ends()
        self._call(lambda: self._client._step(source, target))

    def reset(self, param: Any, grad: Any = None) -> None:
        self._client.reset(param, grad)

    def configure(self, pattern: str = "*", **hyper: Any) -> None:
        self._call(lambda: self._client.configure(pattern, **hyper))

    def barrier(self) -> None:
        self._call(self._client.barrier)

    def report(self, **numbers: Any) -> None:
        self._client.report(**numbers)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._finish(lambda: self._client.__aexit__(kind, error, trace))

    def _queue(self, put: Callable[..., object], *arguments: object) -> None:
        def on_loop() -> None:
            try:
                put(*arguments)
            except ApsError as error:
                self._refused = self._refused or error

        assert self._thread
        self._thread.loop.call_soon_threadsafe(on_loop)

    def _call(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._client._member.running()
        result = self._run(work())
        refused, self._refused = self._refused, None
        if refused:
            raise refused
        return result

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        assert self._thread
        future = self._thread.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # if Ctrl-C ended the wait

    def _finish(self, stop: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if self._thread:
            self._client._member.running()
            try:
                self._call(stop)
            finally:
                self._close()

    def _close(self) -> None:
        if thread := self._thread:
            self._thread = None
            thread.loop.call_soon_threadsafe(self._client._member.abandon)
            thread.close()
