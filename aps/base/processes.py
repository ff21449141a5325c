"""Child processes that never outlive the program that started them."""

import asyncio
import contextlib
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from aps.base.errors import UnavailableError
from aps.base.machine import allow_many_connections

READY = "serving on "
START_SECONDS = 120.0
GRACE_SECONDS = 5.0
SAVING_SECONDS = 3600.0  # the grace of servers that keep checkpoints, which give up by themselves


class Family:
    """Each child leads a process group, so that ending it also ends whatever it started.

    That keeps Ctrl-C from the children too: the parent decides who goes, and in what order.
    """

    def __init__(self, grace: float = GRACE_SECONDS) -> None:
        allow_many_connections()  # each child takes a few
        self._grace = grace
        self.children: list[subprocess.Popen[bytes]] = []

    def spawn(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        with _uninterrupted():  # or a child could be running that nobody knows of
            self.children.append(subprocess.Popen(command, start_new_session=True, **options))
        return self.children[-1]

    def bury(self, child: "subprocess.Popen[bytes]") -> None:
        """Kill a child and whatever it has left running, and forget it."""
        _kill(child)
        self.children.remove(child)

    def end(self, ask: signal.Signals = signal.SIGTERM) -> None:
        """Ask them all to go, and kill those that haven't after a grace."""
        children, self.children = self.children, []
        deadline = time.monotonic() + self._grace
        try:
            for child in children:
                _signal(child, ask)
                _signal(child, signal.SIGCONT)  # one that is frozen can't hear it otherwise
            for child in children:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(deadline - time.monotonic())
        finally:  # even after a second Ctrl-C
            for child in children:
                _kill(child)

    def __enter__(self) -> "Family":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.end(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off the signals that Python handles. A child would inherit a blocked one."""
    endings = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    main = threading.current_thread() is threading.main_thread()
    handled = [number for number in endings if main and callable(signal.getsignal(number))]
    with contextlib.ExitStack() as later, contextlib.ExitStack() as handlers:

        def put_off(number: int, frame: object) -> None:
            later.callback(signal.raise_signal, number)

        for number in handled:
            handlers.callback(signal.signal, number, signal.signal(number, put_off))
        yield


def _kill(child: "subprocess.Popen[bytes]") -> None:
    _signal(child, signal.SIGKILL)
    child.wait()
    for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
        pipe.close()


def _signal(child: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)


def python(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", module, *arguments]


def start_servers(
    family: Family, arguments: Sequence[Sequence[str]], env: Mapping[str, str] | None = None
) -> list[str]:
    """Run `aps serve` once for each list of arguments. Return their addresses once they serve."""
    serve = python("aps", "serve", "--parent", str(os.getpid()))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    # Plugins are then found wherever this program would find them.
    env = {
        **os.environ,
        **(env or {}),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    started = [family.spawn([*serve, *each], env=env, **pipes) for each in arguments]
    return [_await_address(server) for server in started]


def _await_address(server: "subprocess.Popen[bytes]") -> str:
    assert server.stdout
    with selectors.PollSelector() as selector:  # `select` takes only the first 1,024 descriptors
        selector.register(server.stdout, selectors.EVENT_READ)
        if not selector.select(START_SECONDS):
            raise UnavailableError(f"a server took over {START_SECONDS:g} s to start")
    line = server.stdout.readline().decode(errors="replace").strip()
    if not line.startswith(READY):
        raise UnavailableError(line or f"a server failed to start, with status {server.wait()}")
    return line.removeprefix(READY)


class Failure(NamedTuple):
    text: str
    status: int  # as a shell would give it

    @classmethod
    def of(cls, who: str, child: "subprocess.Popen[bytes]") -> "Failure | None":
        if (status := child.poll() or 0) < 0:
            return cls(
                f"{who} died of signal {-status} ({signal.strsignal(-status)})", 128 - status
            )
        return cls(f"{who} exited with status {status}", status) if status else None


def first_failure(role: str, children: "Sequence[subprocess.Popen[bytes]]") -> Failure | None:
    failures = (Failure.of(f"{role} {i}", child) for i, child in enumerate(children))
    return next(filter(None, failures), None)


async def when_orphaned(parent: int | None, stop: Callable[[], object]) -> None:
    """A child's side of the promise, for a parent that is killed outright."""
    if parent:
        while os.getppid() == parent:
            await asyncio.sleep(0.5)
        stop()
