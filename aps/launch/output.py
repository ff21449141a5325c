"""A child's output, passed on a line at a time with a prefix that says whose it is."""

import contextlib
import os
import threading
import time
from typing import IO

CHUNK = 64 * 1024  # a line that is longer goes on in pieces


class PrefixedOutput:
    def __init__(self) -> None:
        self.failure: OSError | None = None  # that has ended a pipe's thread
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []

    def pipe(self, prefix: str, target: int) -> IO[bytes]:
        """A pipe for a child to write to, whose lines go to the descriptor `target`."""
        ours, theirs = os.pipe()
        copy = threading.Thread(target=self._run, args=(ours, prefix.encode(), target), daemon=True)
        copy.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), copy]
        return os.fdopen(theirs, "wb")

    def drain(self, seconds: float) -> None:
        """Wait for the last lines, and for however slow a reader.

        The limit is for a daemon that a child has left, which may hold its pipe for ever.
        """
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            while thread.is_alive() and time.monotonic() < deadline:
                thread.join(0.05)
                if self._lock.locked():
                    deadline = time.monotonic() + seconds

    def _run(self, source: int, prefix: bytes, target: int) -> None:
        try:
            self._copy(source, prefix, target)
        except OSError as error:  # a full disk, say
            self.failure = error

    def _copy(self, source: int, prefix: bytes, target: int) -> None:
        rest = b""
        # If our own reader goes away, closing the pipe tells the child, as a shell's would.
        with os.fdopen(source, "rb", 0) as pipe, contextlib.suppress(BrokenPipeError):
            while chunk := pipe.read(CHUNK):
                # A carriage return ends a line too, so that progress bars move.
                lines = (rest + chunk).splitlines(keepends=True)
                rest = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
                if len(rest) >= CHUNK:
                    lines, rest = [*lines, rest + b"\n"], b""
                self._write(target, prefix, lines)
            self._write(target, prefix, [rest + b"\n"] * bool(rest))

    def _write(self, target: int, prefix: bytes, lines: list[bytes]) -> None:
        with self._lock, open(target, "wb", closefd=False) as out:
            out.writelines(line if line == b"\r" else prefix + line for line in lines)
