"""How far each worker has got through a shard's rounds, and so which blocks have closed.

A round is one write from every working session, and a write is every block in order. So a
worker's place is one number, the blocks that it has passed in all rounds together, and blocks
close in that same order, up to the least of the places.
"""

from collections.abc import Callable, Collection

State = tuple[int, dict[int, int], dict[int, int], int, bool, bool]


class Rounds:
    """`close(block)` is called once per round. Workers may be `lag` rounds past the closed."""

    def __init__(self, blocks: int, lag: int, close: Callable[[int], None], first: int) -> None:
        self.closed = first * blocks
        self.places: dict[int, int] = {}  # by session
        self._blocks, self._lag, self._close = blocks, lag * blocks, close
        self._rested: dict[int, int] = {}  # places left while their round was still open
        self._furthest = self.closed  # that any write has reached
        self._short = True  # of workers that the first round must wait for
        self._under_way = False  # these workers have had their first round

    @property
    def state(self) -> State:
        return self.closed, self.places, self._rested, self._furthest, self._short, self._under_way

    @state.setter
    def state(self, state: State) -> None:
        self.closed, self.places, self._rested, self._furthest, self._short, self._under_way = state

    def call(self, working: Collection[int], *, short: bool) -> None:
        """Wait for these sessions from now on. A newcomer owes the first round not yet closing."""
        known = self._rested | self.places
        self.places = {
            session: self.places[session]
            if session in self.places
            else self._boundary(max(self.closed, known.get(session, 0)))
            for session in working
        }
        self._rested = {s: p for s, p in known.items() if p > self.closed and s not in self.places}
        self._under_way &= bool(working)
        self._short = short and not self._under_way
        self._settle()

    def completed(self, session: int) -> int:
        """How many rounds the session has passed."""
        return self.places[session] // self._blocks

    def skip(self, session: int, rounds: int) -> None:
        """Excuse a newcomer from rounds that another shard has closed without it."""
        if session in self.places and not self.places[session] % self._blocks:
            self.places[session] = max(self.places[session], rounds * self._blocks)
            self._settle()

    def allows(self, session: int, block: int) -> bool:
        """Have the others come close enough to the session's last write of this block?"""
        last = self.places.get(session, 0) - 1
        return self.closed + self._lag > last - (last - block) % self._blocks

    def awaits_only(self, session: int) -> bool:
        """Will the session's next block be the last of its round?"""
        places = self.places
        only = places[session] == self.closed and list(places.values()).count(self.closed) == 1
        return only and not self._short

    def advance(self, session: int, block: int) -> None:
        place = self.places[session]
        self.places[session] = place = max(place, place - place % self._blocks + block + 1)
        self._furthest = max(self._furthest, place)
        self._settle()

    def hold_up(self) -> tuple[int, list[int], list[int]]:
        """The open round, the sessions that it keeps waiting, and those that it waits for."""
        waiting = [s for s in self.places if not self.allows(s, self._blocks - 1)]
        end = self._boundary(self.closed + 1)
        return end // self._blocks, waiting, [s for s, p in self.places.items() if p < end]

    def _boundary(self, place: int) -> int:
        return place + -place % self._blocks

    def _settle(self) -> None:
        if self._short:
            return
        # With nobody left to wait for, whatever was begun is finished.
        reached = min(self.places.values()) if self.places else self._boundary(self._furthest)
        while self.closed < reached:
            self._close(self.closed % self._blocks)
            self.closed += 1
            self._under_way = bool(self.places)
