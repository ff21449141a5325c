"""Numbers and lists, as a sentence has them."""

from collections.abc import Sequence

NAMED = 4


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}{'s' * (how_many != 1)}"


def duration(seconds: float) -> str:
    for unit, length in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"


def listed(items: Sequence[str]) -> str:
    if len(items) > NAMED + 1:
        items = [*items[:NAMED], f"{len(items) - NAMED:,} others"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def link(bytes_per_second: float) -> str:
    megabits = bytes_per_second * 8e-6
    return f"{megabits:.3g} Mbit/s" if megabits < 999.5 else f"{megabits / 1000:.3g} Gbit/s"
