"""How much of the model each server should hold, so that the slowest link finishes soonest.

In a step, each of N workers sends the model and gets it back. A machine with w of those workers,
whose servers have a share s, then carries w + (N - 2w) s times the model each way.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

ALIKE = 1.12  # links that differ by less count as equal, since measuring them is no more exact
LEAST_SHARE = 0.01  # a smaller one isn't worth every worker's connections
HORIZON_SECONDS = 300.0  # in which a move must save twice what it costs
LEAST_SAVING = 0.04  # of a step's time


class Holder(NamedTuple):
    """A server that may be given a share."""

    machine: str
    room: float  # the share that its memory could hold


class Network:
    """The machines' links, in bytes per second, and where the workers are."""

    def __init__(self, rates: Mapping[str, float], workers: Mapping[str, int]) -> None:
        self._rates, self._workers = _levelled(rates), Counter(workers)
        self._total = sum(workers.values()) or 1  # some worker will come, from somewhere

    def best_shares(self, holders: Sequence[Holder]) -> list[float]:
        """They add up to 1, if the holders have room for that."""
        shares = self._filled(holders)
        ample = [
            h if s >= LEAST_SHARE else h._replace(room=0)
            for h, s in zip(holders, shares, strict=True)
        ]
        enough = sum(holder.room for holder in ample) >= 1
        return self._filled(ample) if enough else shares

    def seconds(self, holders: Sequence[Holder], shares: Sequence[float]) -> float:
        """What the slowest of their machines' links takes in a step, for each byte of the model."""
        held = defaultdict[str, float](float)
        for holder, share in zip(holders, shares, strict=True):
            held[holder.machine] += share
        loads = {m: self._workers[m] + self._slope(m) * share for m, share in held.items()}
        return max(round(load, 6) / self._rates[machine] for machine, load in loads.items())

    def _slope(self, machine: str) -> int:
        return self._total - 2 * self._workers[machine]

    def _filled(self, holders: Sequence[Holder]) -> list[float]:
        rooms: dict[str, list[float]] = {}
        for holder in holders:
            rooms.setdefault(holder.machine, []).append(min(holder.room, 1))
        # A share adds nothing to the link of a machine that has half of the workers.
        free = {m: sum(each) for m, each in rooms.items() if self._slope(m) <= 0}
        taken = dict(zip(free, evenly(list(free.values()), 1), strict=True))
        rest = [machine for machine in rooms if machine not in free]

        def within(seconds: float) -> list[float]:
            """The most that each could take, and still finish in that time."""
            spare = (seconds * self._rates[m] - self._workers[m] for m in rest)
            most = (each / self._slope(m) for m, each in zip(rest, spare, strict=True))
            return [min(max(s, 0), sum(rooms[m])) for m, s in zip(rest, most, strict=True)]

        longest = self._total / min(self._rates.values())
        taken |= zip(rest, _raised(within, 1 - sum(taken.values()), longest), strict=True)
        parts = {m: iter(evenly(each, taken[m])) for m, each in rooms.items()}
        return [next(parts[holder.machine]) for holder in holders]


def evenly(rooms: Sequence[float], total: float) -> list[float]:
    """Equal parts of `total`, but none above its room."""
    return _raised(lambda level: [min(room, level) for room in rooms], total, 1)


def is_worth_it(saving: float, busy: float, cost: float) -> bool:
    """For a move that saves that part of the time in which the slowest link is `busy`."""
    return saving > LEAST_SAVING and saving * busy * HORIZON_SECONDS > 2 * cost


def whole_buckets(shares: Sequence[float], buckets: int) -> list[int]:
    """Those with the largest remainders get the buckets that are left over."""
    exact = [share / sum(shares) * buckets for share in shares]
    counts = [int(each) for each in exact]
    wanting = sorted(range(len(exact)), key=lambda server: counts[server] - exact[server])
    for server in wanting[: buckets - sum(counts)]:
        counts[server] += 1
    return counts


def _raised(parts_at: Callable[[float], list[float]], total: float, high: float) -> list[float]:
    """The parts at the lowest level at which they add up to `total`."""
    low = 0.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if sum(parts_at(middle)) >= total - 1e-9 else (middle, high)
    return parts_at(high)


def _levelled(rates: Mapping[str, float]) -> dict[str, float]:
    """Each takes the rate of the fastest that it is like, since a measurement can only be low."""
    levelled, level = {}, 0.0
    for machine in sorted(rates, key=lambda machine: -rates[machine]):
        level = level if 0 < level < rates[machine] * ALIKE else rates[machine]
        levelled[machine] = level
    return levelled
