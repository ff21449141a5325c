"""A job's workers on this machine: one command, run once per rank and again if it fails."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from aps.base import machine
from aps.base.errors import UsageError
from aps.base.processes import Failure, Family
from aps.launch.output import PrefixedOutput

STDOUT, STDERR = 1, 2


def require_runnable(command: Sequence[str]) -> None:
    if not shutil.which(command[0]):
        raise UsageError(f"can't run {command[0]!r}; for a script, write `-- python SCRIPT`")


class Workers:
    def __init__(
        self,
        command: Sequence[str],
        ranks: Sequence[int],
        env: Mapping[str, str],
        max_restarts: int = 0,
    ) -> None:
        self._command, self._max_restarts = command, max_restarts
        # Left alone, each worker's torch or BLAS would start a thread for every core.
        threads = max(machine.cores() // (size := len(ranks) or 1), 1)
        defaults = {"PYTHONUNBUFFERED": "1"} | (
            {"OMP_NUM_THREADS": str(threads)} if size > 1 else {}
        )
        self._env = {**defaults, **os.environ, **env, "APS_WORKERS": str(size)}
        self._restarts = dict.fromkeys(ranks, 0)
        self._running: dict[int, subprocess.Popen[bytes]] = {}  # by rank
        self._family, self._relay = Family(), PrefixedOutput()

    def start(self) -> None:
        for rank in self._restarts:
            self._spawn(rank)

    def wait(self, check: Callable[[], Failure | None]) -> Failure | None:
        """Until all have exited well, or one or `check` has failed."""
        while self._running:
            time.sleep(0.05)
            if failure := check():
                return failure
            if error := self._relay.failure:
                return Failure(f"the workers' output can't be written ({error.strerror})", 1)
            for rank, child in list(self._running.items()):
                if child.poll() is not None and (failure := self._exited(rank)):
                    return failure
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._family.__exit__(kind, error, trace)
        self._relay.drain(seconds=2)

    def _exited(self, rank: int) -> Failure | None:
        child = self._running.pop(rank)
        failure = Failure.of(f"worker {rank}", child)
        if not failure or self._restarts[rank] == self._max_restarts:
            return failure
        self._family.bury(child)
        self._restarts[rank] += 1
        count = f"{self._restarts[rank]} of {self._max_restarts}"
        print(f"aps: {failure.text}; restart {count}", file=sys.stderr)
        self._spawn(rank)
        return None

    def _spawn(self, rank: int) -> None:
        env = self._env | {"APS_RANK": str(rank), "APS_RESTARTS": str(self._restarts[rank])}
        prefix = f"[{rank}] "
        with self._relay.pipe(prefix, STDOUT) as out, self._relay.pipe(prefix, STDERR) as err:
            try:
                self._running[rank] = self._family.spawn(
                    self._command, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
                )
            except OSError as error:
                raise UsageError(f"can't run {self._command[0]!r}: {error.strerror}") from None
