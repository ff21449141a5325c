"""The limits of docs/reference/limits.md. Each is checked before anything is allocated for it."""

import math
import operator
import os
from pathlib import Path
from typing import Any

from aps.base.errors import LimitError, UsageError

BLOCK_BYTES = 512 * 1024  # or more, for a large shard
HALVINGS = 3  # of that, at most, in a job whose links are slow
LARGEST_BLOCK = 4 * BLOCK_BYTES
WINDOW = 16  # blocks of the smallest size, in flight per table and connection: 8 MiB
CREDIT = 4096  # blocks, that a window may grow to on a long link
GREETING_BYTES = 4 * 1024  # a message from someone who has not yet said hello
GREETING_SECONDS = 5.0
DIAL_SECONDS = 3.0  # for a client to reach a new server, before the lead hears that it can't
MESSAGE_BYTES = 32 * 1024 * 1024
NAME_LENGTH = 1024
DIMENSIONS = 64
ELEMENTS = 2**40  # per table
ROW_ELEMENTS = 32_768
GROUPS = 16, 65_536  # elements that share a scale, in a compressed block
TENSORS = 100_000  # per table
TABLES = 65_536
SERVERS = 1024
BUCKETS = 4096  # in a job, rounded up to a multiple of its first servers
CONNECTIONS = 8192  # per server; a client has two
SESSIONS = 8192
QUEUED = 262_144  # coroutines per client
BATCHES = 2**40  # and epochs, in a plan
WEIGHTS = 1e-15, 1e15  # of an average, so that float32 holds their products
METRICS = 256  # names per client
CHECKPOINT_SECONDS = 600.0  # between two, by default

# What a survey holds, so that watching costs a large job no more than a small one
TABLES_SHOWN = 256  # the largest
TENSORS_SHOWN = 1024  # whose gradients are measured
EVENTS_SHOWN = 1000  # the latest
MOVES_SHOWN = 100  # the latest
DEPARTED_SHOWN = 256  # workers


def at_most(count: int, limit: int, what: str, fix: str) -> None:
    if count > limit:
        raise LimitError(f"{count:,} {what} is past the limit of {limit:,}; {fix}")


def name(what: str, value: object) -> str:
    """Return `value` if it can name a table, tensor, worker or metric."""
    if not isinstance(value, str) or not value:
        raise UsageError(f"{what} must be a non-empty string, not {value!r}")
    at_most(len(value), NAME_LENGTH, f"characters in {what}", "use a shorter one")
    return value


def path(what: str, value: str | os.PathLike[str]) -> Path:
    """Path("") is the current folder, which is not what an unset variable was to mean."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise UsageError(
            f"{what} must be a path, not {value!r}; if it comes from a variable, set that"
        )
    return Path(value)


def real(what: str, value: Any) -> float:
    """Return a Python, NumPy or torch scalar as a float."""
    if not isinstance(value, str | bytes):
        try:
            return float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            pass
    raise UsageError(f"{what} must be a number, not the {type(value).__name__} {value!r:.60}")


def number(what: str, value: object, least: float = -math.inf) -> float:
    """Return `value` as a float, if it is finite and at least `least`."""
    result = real(what, value)
    if not math.isfinite(result):
        raise UsageError(f"{what} must be finite, not {result}")
    if result < least:
        raise UsageError(f"{what} must be at least {least:g}, not {result:g}")
    return result


def fraction(what: str, value: object) -> float:
    if (result := number(what, value, 0)) > 1:
        raise UsageError(f"{what} must be from 0 to 1, not {result:g}")
    return result


def whole(what: str, value: Any, least: int) -> int:
    """Return `value` as an int, if it is one and is at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)
