"""How many blocks to keep in flight: twice what the link holds, and never fewer than a few.

More would fill no link any better. It would only queue ahead of urgent tables, and be sent twice
when a server holds a write.
"""

import math

from aps.base import runtime
from aps.base.limits import CREDIT


class Window:
    """Times one block at a time, from being sent until it is acknowledged."""

    def __init__(self, least: int) -> None:
        self.least = self.size = least
        self._shortest = math.inf  # of those times, which is the link's with nothing queued
        self._timed: tuple[int, int, float] | None = None  # the block, the cursor then, and when

    def on_send(self, block: int, cursor: int) -> None:
        if not self._timed:
            self._timed = block, cursor, runtime.now()

    def on_ack(self, cursor: int) -> None:
        if self._timed and cursor > self._timed[0]:
            (_, before, began), self._timed = self._timed, None
            seconds = max(runtime.now() - began, 1e-9)
            self._shortest = min(self._shortest, seconds)
            holds = (cursor - before) * self._shortest / seconds  # bandwidth times delay
            self.size = min(max(self.size, math.ceil(2 * holds)), CREDIT)

    def interrupt(self) -> None:
        """The timed block's answer, if it comes, will say nothing about the link."""
        self._timed = None
