"""Staying awake for an answer that is about to come.

Waking a process that has gone to sleep takes as long as a small step's own work. So both ends of
a step look again for a moment first. They offer the core to others between looks, and if a moment
has proved too short, they sleep through more and more waits before they try another.
"""

import asyncio
import os
from collections.abc import Callable
from time import perf_counter

from aps.base import runtime

MOMENT = 500e-6  # seconds
LONGEST_REST = 256  # waits


class Spinner:
    def __init__(self) -> None:
        self._rest = self._resting = 0
        self._until, self._allowed = 0.0, runtime.current().spins

    def worthwhile(self) -> bool:
        """Ask once per wait."""
        self._resting -= 1
        return self._resting < 0 and self._allowed

    def poll(self, look: Callable[[], None], unfinished: object) -> None:
        """Call `look` for a moment, or until `unfinished` is false. The loop stands still."""
        until = perf_counter() + MOMENT
        look()
        while unfinished and _look_again(until):
            look()
        self._judge(in_vain=bool(unfinished))

    def stay_awake(self) -> None:
        """Keep the loop turning for a moment from now. Call it after each piece of work."""
        if self._until:
            self._judge(in_vain=False)
        elif self.worthwhile():
            asyncio.get_running_loop().call_soon(self._turn)
        else:
            return
        self._until = perf_counter() + MOMENT

    def _turn(self) -> None:
        if _look_again(self._until):
            asyncio.get_running_loop().call_soon(self._turn)
        else:
            self._until = 0.0
            self._judge(in_vain=True)

    def _judge(self, *, in_vain: bool) -> None:
        self._resting = self._rest = min(2 * self._rest + 1, LONGEST_REST) if in_vain else 0


def _look_again(until: float) -> bool:
    os.sched_yield()
    return perf_counter() < until
