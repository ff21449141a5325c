"""How far each worker has got through a shard's rounds, and so which blocks have closed.

A round is one write from every working session, and a write is every block in order. So a
worker's place is one number, the blocks that it has passed in all rounds together, and blocks
close in that same order, up to the least of the places.
"""

from collections.abc import Callable, Collection

from msgspec import Struct


class RoundsState(Struct):
    """Each number counts blocks, through all rounds together."""

    closed: int
    furthest: int  # that any write has reached
    places: dict[int, int] = {}  # by session
    rested: dict[int, int] = {}  # places left while their round was still open
    short: bool = True  # of workers that the first round must wait for
    under_way: bool = False  # these workers have had their first round

    def counted(self, convert: Callable[[int], int]) -> "RoundsState":
        """The same in another unit, for a shard with another number of blocks."""
        places, rested = ({s: convert(p) for s, p in d.items()} for d in (self.places, self.rested))
        closed, furthest = convert(self.closed), convert(self.furthest)
        return RoundsState(closed, furthest, places, rested, self.short, self.under_way)


class Rounds:
    """Counts one shard's rounds, and says whether a worker may go on.

    Its `Table` reports each block that a worker passes, and the `Store` says whom to wait for.
    `close(block)` is called once per round for each block, in order. Workers may be `lag` rounds
    past the closed.
    """

    def __init__(self, blocks: int, lag: int, close: Callable[[int], None], first: int) -> None:
        self.at = RoundsState(first * blocks, first * blocks)
        self._blocks, self._lag, self._close = blocks, lag * blocks, close

    @property
    def closed(self) -> int:
        return self.at.closed

    def __contains__(self, session: int) -> bool:
        """Do the rounds wait for it?"""
        return session in self.at.places

    def call(self, working: Collection[int], *, short: bool) -> None:
        """Wait for these sessions from now on. A newcomer owes the first round not yet closing."""
        known = self.at.rested | self.at.places
        self.at.places = {
            session: self.at.places[session]
            if session in self.at.places
            else self._boundary(max(self.at.closed, known.get(session, 0)))
            for session in working
        }
        self.at.rested = {
            s: p for s, p in known.items() if p > self.at.closed and s not in self.at.places
        }
        self.at.under_way &= bool(working)
        self.at.short = short and not self.at.under_way
        self.settle()

    def completed(self, session: int) -> int:
        """How many rounds the session has passed."""
        return self.at.places[session] // self._blocks

    def skip(self, session: int, rounds: int) -> None:
        """Excuse a newcomer from rounds that another shard has closed without it."""
        if session in self.at.places and not self.at.places[session] % self._blocks:
            self.at.places[session] = max(self.at.places[session], rounds * self._blocks)
            self.settle()

    def allows(self, session: int, block: int) -> bool:
        """Have the others come close enough to the session's last write of this block?"""
        last_written = self.at.places.get(session, 0) - 1
        blocks_since = (last_written - block) % self._blocks  # since it wrote this one
        return last_written - blocks_since < self.at.closed + self._lag

    def awaits_only(self, session: int) -> bool:
        """Will the session's next block be the last of its round?"""
        places = self.at.places
        only = (
            places[session] == self.at.closed and list(places.values()).count(self.at.closed) == 1
        )
        return only and not self.at.short

    def advance(self, session: int, block: int) -> None:
        place = self.at.places[session]
        round_start = place - place % self._blocks
        self.at.places[session] = place = max(place, round_start + block + 1)
        self.at.furthest = max(self.at.furthest, place)
        self.settle()

    def hold_up(self) -> tuple[int, list[int], list[int]]:
        """The open round, the sessions that it keeps waiting, and those that it waits for."""
        waiting = [s for s in self.at.places if not self.allows(s, self._blocks - 1)]
        end = self._boundary(self.at.closed + 1)
        return end // self._blocks, waiting, [s for s, p in self.at.places.items() if p < end]

    def _boundary(self, place: int) -> int:
        return place + -place % self._blocks

    def settle(self) -> None:
        """Close the blocks that every worker has passed."""
        if self.at.short:
            return
        # With nobody left to wait for, whatever was begun is finished.
        reached = (
            min(self.at.places.values()) if self.at.places else self._boundary(self.at.furthest)
        )
        while self.at.closed < reached:
            self._close(self.at.closed % self._blocks)
            self.at.closed += 1
            self.at.under_way = bool(self.at.places)
