"""Keeping one write's transfers abreast, where they share a slow link.

A round's block closes when the last worker has sent it. Left to TCP, each slow worker would favour
other servers, so few blocks would close until the end, and all would then have to come back.
"""

from collections.abc import Iterable

from aps.coq import CoQueue, Signal

SLACK = 1 / 64  # of its blocks, by which a transfer may be ahead of the last


class Pacer:
    def __init__(self, queue: CoQueue, transfers: Iterable[object]) -> None:
        self.moved = Signal(queue)
        self._sent = dict.fromkeys(transfers, 0.0)  # the part of each one's blocks
        self._last = 0.0

    def is_ahead(self, part: float) -> bool:
        return part > self._last + SLACK

    def note(self, transfer: object, part: float) -> None:
        """It never goes back, so a block that must be sent again holds no other server up."""
        self._sent[transfer] = max(self._sent[transfer], part)
        if (last := min(self._sent.values())) > self._last:
            self._last = last
            self.moved.fire()
