"""How a flat array is divided between servers."""

from typing import NamedTuple

from aps.base import limits

__all__ = ["Shard", "split"]


class Shard(NamedTuple):
    """One server's part of a table, in elements."""

    offset: int
    size: int


def split(size: int, parts: int) -> list[Shard]:
    """Give each part `size // parts` elements, and the last the remainder too.

    >>> split(10, 3)
    [Shard(offset=0, size=3), Shard(offset=3, size=3), Shard(offset=6, size=4)]
    """
    size, parts = limits.whole("size", size, 0), limits.whole("parts", parts, 1)
    each = size // parts
    last = each * (parts - 1)
    return [Shard(each * part, each) for part in range(parts - 1)] + [Shard(last, size - last)]
