"""Which of a job's servers holds what.

A job has a fixed number of buckets, and each belongs to one server. Row r of any table is in bucket
r mod B, and a table that lives whole is in one bucket. Any other table is cut into one range per
server, in proportion to the servers' buckets.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from aps.base import limits
from aps.shards import Shard, split

Numbers = NDArray[np.int64]
GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples, modulo 1, spread any run of numbers evenly


class Placement(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """With no `buckets`, the servers take them in turn, as a job's first servers do.

    Its `generation` is the number of the lead's event that made it, and 0 until the first move.
    A server keeps its rows of a table in ascending order, and numbers them from 0.
    """

    servers: Annotated[int, msgspec.Meta(ge=1, le=limits.SERVERS)] = 1
    buckets: Annotated[tuple[int, ...], msgspec.Meta(max_length=2**16)] = ()  # each one's server
    generation: int = 0
    halvings: Annotated[int, msgspec.Meta(ge=0, le=limits.HALVINGS)] = 0  # see `Layout.block_bytes`

    def __post_init__(self) -> None:
        if not all(0 <= server < self.servers for server in self.buckets):
            raise ValueError("a bucket belongs to no server")

    @cached_property
    def owners(self) -> Numbers:
        """Each bucket's server. In turn, row r is on server r mod S, since S divides B."""
        in_turn = np.arange(math.ceil(limits.BUCKETS / self.servers) * self.servers) % self.servers
        return np.array(self.buckets, np.int64) if self.buckets else in_turn

    @cached_property
    def counts(self) -> list[int]:
        """How many buckets each server has."""
        counts: list[int] = np.bincount(self.owners, minlength=self.servers).tolist()
        return counts

    @property
    def shares(self) -> list[float]:
        return [count / self.owners.size for count in self.counts]

    def ranges(self, size: int) -> list[Shard]:
        """Each server's part of that many elements."""
        if not self.buckets:
            return split(size, self.servers)
        before = itertools.accumulate(self.counts, initial=0)
        edges = [size * buckets // self.owners.size for buckets in before]
        return [Shard(start, stop - start) for start, stop in itertools.pairwise(edges)]

    def rows(self, count: int) -> list[int]:
        """How many of a table's rows each server has."""
        laps, rest = divmod(count, self.owners.size)
        extra = np.bincount(self.owners[:rest], minlength=self.servers).tolist()
        return [laps * buckets + more for buckets, more in zip(self.counts, extra, strict=True)]

    def most_rows(self, count: int) -> int:
        """No server has more of a table's rows."""
        laps = math.ceil(count / (self.owners.size if self.buckets else self.servers))
        return min(laps * max(self.counts), count) if self.buckets else laps

    def locate(self, ids: Numbers) -> tuple[Numbers, Numbers]:
        """Each row's server, and its number there."""
        if not self.buckets:
            return ids % self.servers, ids // self.servers
        laps, buckets = np.divmod(ids, self.owners.size)
        return self.owners[buckets], laps * self._strides[buckets] + self._places[buckets]

    def ids(self, server: int, rows: Numbers) -> Numbers:
        """The reverse of `locate`."""
        laps, places = np.divmod(rows, self.counts[server])
        ids: Numbers = laps * self.owners.size + self._owned[server][places]
        return ids

    def server_of(self, bucket: int) -> int:
        return int(self.owners[bucket])

    def bucket_on(self, server: int, table: int) -> int:
        """A home for a table. Tables get different ones, so that a move takes its share of them."""
        owned = self._owned[server]
        return int(owned[int(table * GOLDEN % 1 * owned.size)])

    def reshared(self, origins: Sequence[int | None], counts: Sequence[int]) -> "Placement":
        """The placement in which each server has `counts` buckets, and fewest change hands.

        `origins` has each server's number here, or None for a new one. The buckets that move are
        scattered, since a table's low rows are often its busiest.
        """
        numbers = {old: new for new, old in enumerate(origins)}
        room, buckets, free = list(counts), [0] * self.owners.size, []
        for bucket in sorted(range(len(buckets)), key=lambda bucket: bucket * GOLDEN % 1):
            if (server := numbers.get(self.server_of(bucket))) is not None and room[server]:
                buckets[bucket], room[server] = server, room[server] - 1
            else:
                free.append(bucket)
        takers = (server for server, count in enumerate(room) for _ in range(count))
        for bucket, server in zip(free, takers, strict=True):
            buckets[bucket] = server
        return Placement(len(counts), tuple(buckets))

    @cached_property
    def _owned(self) -> list[Numbers]:
        """Each server's buckets, in ascending order."""
        return np.split(self.owners.argsort(kind="stable"), np.cumsum(self.counts)[:-1])

    @cached_property
    def _places(self) -> Numbers:
        """Each bucket's place among its server's."""
        places = np.empty_like(self.owners)
        for owned in self._owned:
            places[owned] = np.arange(owned.size)
        return places

    @cached_property
    def _strides(self) -> Numbers:
        """For each bucket, how many its server has."""
        return np.array(self.counts, np.int64)[self.owners]


class Homes:
    """It gives each table that lives whole to the server that has least of them, for its share."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._loads = {server: 0 for server, count in enumerate(placement.counts) if count}

    def choose(self, table: int, size: int) -> int:
        """The bucket for a table of that number and that many elements."""
        counts = self._placement.counts
        server = min(self._loads, key=lambda server: (self._loads[server] + size) / counts[server])
        self.count(home := self._placement.bucket_on(server, table), size)
        return home

    def count(self, home: int | None, size: int) -> None:
        if home is not None:
            self._loads[self._placement.server_of(home)] += size
