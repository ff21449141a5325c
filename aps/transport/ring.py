"""One direction of a connection's shared memory: a few slots, and then the reader's count.

The reader takes blocks in the order lent, so how many it has taken says which slots are free.
It costs no system call, and whatever the number is, it can spoil only this connection's blocks.
"""

import mmap
from collections import deque

from aps.base.limits import LARGEST_BLOCK

SLOTS = 4
RING_BYTES = SLOTS * LARGEST_BLOCK + mmap.PAGESIZE  # only what has been used takes any memory


class End:
    def __init__(self, memory: memoryview) -> None:
        self._slots = [memory[slot * LARGEST_BLOCK :][:LARGEST_BLOCK] for slot in range(SLOTS)]
        self._taken = memory[-8:].cast("Q")
        self._count = 0  # of the blocks that this end knows to be taken

    def close(self) -> None:
        self._slots, self._taken = [], memoryview(bytearray(8)).cast("Q")


class RingWriter(End):
    def __init__(self, memory: memoryview) -> None:
        super().__init__(memory)
        self._free = list(range(SLOTS))  # the last one back is next, since it is still in cache
        self._lent: deque[int] = deque()

    def has_room(self) -> bool:
        while self._lent and self._count < self._taken[0]:
            self._free.append(self._lent.popleft())
            self._count += 1
        return bool(self._free)

    def room(self, length: int) -> memoryview | None:
        return self._slots[self._free[-1]][:length] if self.has_room() else None

    def lend(self) -> int:
        """The slot of the last `room`."""
        self._lent.append(slot := self._free.pop())
        return slot


class RingReader(End):
    def slot(self, slot: int, length: int) -> memoryview:
        return self._slots[slot % SLOTS][:length]

    def give_back(self) -> None:
        self._taken[0] = self._count = self._count + 1

    def publish(self) -> None:
        self._taken[0] = self._count
