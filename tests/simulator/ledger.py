"""The model: which writes a table may hold, and which it must.

A table is a few blocks, each with one element per write. Write k adds 1 to element k of every
block. So whatever a client reads says exactly which writes each block has had, and how often.
"""

from typing import NamedTuple

import numpy as np

WRITES = 768  # elements per block


class Violation(Exception):
    pass


class Read(NamedTuple):
    """What held when a read began."""

    era: int
    floor: np.ndarray


class Ledger:
    """With `gathered`, a write that has returned may still wait in an open round."""

    def __init__(self, blocks, first, *, gathered):
        self.blocks, self.first, self._gathered = blocks, first, gathered
        self.begun = 0
        self.returned = np.zeros(WRITES, bool)
        self._owed = np.zeros(WRITES, bool)  # returned, and not lost since with an excuse
        self._saved = np.zeros(WRITES, bool)  # in a checkpoint that was reported saved
        self._seen = np.zeros((blocks, WRITES), bool)
        self._split = np.zeros(WRITES, bool)  # seen in only some blocks of a snapshot
        self._recent = []
        self._era = self._lost_before = self._torn_before = 0

    def begin(self):
        self.begun += 1
        return self.begun - 1

    def acknowledge(self, write):
        self.returned[write], self._owed[write] = True, write >= self._lost_before
        self._require_whole()

    def expect(self, *, settled=False):
        """Call it as a read begins. It is `settled` if no round can be open."""
        returned = self._owed if settled or not self._gathered else False
        return Read(self._era, self._seen | returned)

    def observe(self, read, values, *, own=None, whole=False):
        """`own` is a write that was queued ahead of the read. A snapshot is `whole`."""
        counts = values.reshape(self.blocks, WRITES) - self.first
        held = counts == 1
        if (odd := ~held & (counts != 0)).any():
            block, write = np.argwhere(odd)[0]
            kind = "1, exactly once" if counts[block, write] > 1 else "4, no poison"
            raise Violation(
                f"guarantee {kind}: block {block} has {counts[block, write]} of write {write}"
            )
        if held[:, self.begun :].any():
            raise Violation("guarantee 4, no poison: a block holds a write that nobody made")
        if read.era != self._era:
            return
        if own is not None and not held[:, own].all():
            raise Violation(f"guarantee 3, own order: a pull lacks write {own}, queued ahead of it")
        if (missing := read.floor & ~held).any():
            block, write = np.argwhere(missing)[0]
            how = "had returned" if self.returned[write] else "had been read"
            raise Violation(
                f"guarantee 1, exactly once: block {block} lacks write {write}, which {how}"
            )
        for other in self._recent:
            if ((held & ~other).any(axis=1) & (other & ~held).any(axis=1)).any():
                raise Violation(
                    "guarantee 2, whole blocks: two reads can't both have been a block's state"
                )
        self._recent = [held, *self._recent[:3]]
        self._seen |= held
        if whole:
            self._split |= held.any(axis=0) & ~held.all(axis=0)
            self._require_whole()

    def before_save(self):
        return self._era, (
            self._owed & self._seen.all(axis=0) if self._gathered else self._owed.copy()
        )

    def after_save(self, before):
        if before[0] == self._era:
            self._saved |= before[1]

    def go_back(self, *, losing, saved_too=False):
        """The job may be going back: to a last checkpoint, or if `losing` to any that was saved."""
        self._era, self._recent = self._era + 1, []
        self._seen[:] = False
        if saved_too:
            self._saved[:] = False
        if losing:
            self._owed &= self._saved
            self._lost_before = self.begun

    def excuse_tears(self):
        """One shard has gone back without the others."""
        self._torn_before = self.begun

    def _require_whole(self):
        if (torn := np.flatnonzero((self._split & self.returned)[self._torn_before :])).size:
            write = torn[0] + self._torn_before
            raise Violation(
                f"guarantee 2: write {write} returned, but a snapshot or round has only a part"
            )
