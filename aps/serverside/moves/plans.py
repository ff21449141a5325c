"""Whether to move now, and to which placement. Nothing here waits, or changes the job."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from aps.base import limits
from aps.base.errors import LimitError
from aps.control.shares import Holder, Network, evenly, is_worth_it, whole_buckets
from aps.protocol import messages as m
from aps.serverside.moves.pool import Candidate
from aps.spec.placement import Placement

FULL = 0.9  # of its memory, which a server is given only if the others have no room either
BLOCK_SECONDS = 0.002  # on the fastest link, which is some twenty times a block's Python
NO_GAIN = "the job's steps would be no faster with it"


class Proposal(NamedTuple):
    job: tuple[m.ServerId, ...]
    placement: Placement
    cause: str
    optional: bool  # it only saves time


def propose(
    job: Sequence[m.ServerId],
    placement: Placement,
    members: Sequence[Candidate],
    outsiders: Sequence[Candidate],
    workers: Counter[str],
    size: int,
) -> Proposal | None:
    """`outsiders` may be given a share, `workers` are counted by machine, and `size` is in bytes.

    Raises if the members that are leaving can't be spared.
    """
    leaving = [member for member in members if member.leaving]
    staying = [(n, member) for n, member in enumerate(members) if not member.leaving]
    origins = [*(n for n, _ in staying), *[None] * len(outsiders)]
    candidates = [*(member for _, member in staying), *outsiders]
    if (missing := size - sum(each.vitals.memory for each in candidates)) > 0 and leaving:
        raise LimitError(
            f"the other servers lack {missing:,} bytes for its share; add a server, or give them a "
            "larger --max-memory"
        )
    holders, network = _holders(candidates, size), _network(candidates, workers)
    lent = any(each.server.kind == "lent" for each in candidates)
    shares = network.best_shares(holders) if lent else evenly([h.room for h in holders], 1)
    counts = whole_buckets(shares, placement.owners.size)
    shares = [count / sum(counts) for count in counts]
    now = [0.0 if origin is None else placement.shares[origin] for origin in origins]
    gaining = [
        c for c, n, count in zip(candidates, origins, counts, strict=True) if n is None and count
    ]
    saving = 0.0 if leaving else _saving(network, holders, now, shares)
    optional = False
    if shunned := [each for each in leaving if each.shunned]:
        cause = f"a client can't dial {_names(shunned)}"
    elif leaving:
        cause = f"{_names(leaving)} drained"
    elif any(each.new for each in gaining) and (saving > -0.01 or not lent):
        cause = f"{_names(gaining)} joined"
    elif any(map(partial(_is_relieved, size), candidates, now, shares)):
        cause = "a server's memory was nearly full"
    elif lent and is_worth_it(saving, _busiest(candidates), _cost(candidates, now, shares, size)):
        cause, optional = f"that makes a step's transfers {saving:.0%} shorter", True
    else:
        for outsider in outsiders:
            outsider.why = NO_GAIN
        return None
    # A founder stays even with no share, so that the job's first list of servers still holds.
    kept = [
        (each.server if origin is None else job[origin], origin, count)
        for each, origin, count in zip(candidates, origins, counts, strict=True)
        if count or each.server.kind == "founder"
    ]
    servers, kept_origins, kept_counts = zip(*kept, strict=True)
    reshared = placement.reshared(kept_origins, kept_counts)
    return Proposal(servers, replace(reshared, halvings=_halvings(candidates)), cause, optional)


def _halvings(candidates: Sequence[Candidate]) -> int:
    """A worker's last block to each server comes back after all the rest, so small ones pay."""
    if not (fastest := max(each.vitals.link.rate for each in candidates)):
        return 0
    wanted = math.ceil(math.log2(limits.BLOCK_BYTES / (fastest * BLOCK_SECONDS)))
    return min(max(wanted, 0), limits.HALVINGS)


def _holders(candidates: Sequence[Candidate], size: int) -> list[Holder]:
    rooms = [each.vitals.memory / max(size, 1) for each in candidates]
    fill = min(max(FULL, 1 / sum(rooms)), 1)
    return [
        Holder(c.vitals.machine, room * fill * c.margin)
        for c, room in zip(candidates, rooms, strict=True)
    ]


def _network(candidates: Sequence[Candidate], workers: Counter[str]) -> Network:
    """A link that nobody has measured is that of a job on one machine, where any rate will do."""
    rates = dict.fromkeys((each.vitals.machine for each in candidates), 1.0)
    for each in candidates:
        rates[each.vitals.machine] = max(rates[each.vitals.machine], each.vitals.link.rate)
    return Network(rates, workers)


def _saving(
    network: Network, holders: Sequence[Holder], now: Sequence[float], then: Sequence[float]
) -> float:
    before, after = network.seconds(holders, now), network.seconds(holders, then)
    return (before - after) / max(before, after) if before or after else 0.0


def _is_relieved(size: int, candidate: Candidate, now: float, then: float) -> bool:
    nearly_full = now * size > (1 + FULL) / 2 * candidate.vitals.memory
    return nearly_full and then < 0.97 * now


def _busiest(candidates: Sequence[Candidate]) -> float:
    links = [each.vitals.link for each in candidates]
    return max((link.usage / link.rate for link in links if link.rate), default=0.0)


def _cost(
    candidates: Sequence[Candidate], now: Sequence[float], then: Sequence[float], size: int
) -> float:
    """About how many seconds the move would take."""
    changes = zip(candidates, now, then, strict=True)
    return max(abs(new - old) * size / (c.vitals.link.rate or 1e12) for c, old, new in changes)


def _names(candidates: Sequence[Candidate]) -> str:
    return " and ".join(each.server.address or each.server.label for each in candidates)
