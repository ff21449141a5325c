"""Ways to send a gradient in fewer bytes. What one leaves out is added to the next gradient."""

from dataclasses import dataclass

from aps.base import limits
from aps.base.errors import UsageError

__all__ = ["BF16", "FP16", "Int8", "OneBit", "TopK", "TwoBit"]


@dataclass(frozen=True)
class FP16:
    """Each element as a float16."""


@dataclass(frozen=True)
class BF16:
    """Each element as a bfloat16."""


@dataclass(frozen=True)
class _Grouped:
    group: int = 256

    def __post_init__(self) -> None:
        least, most = limits.GROUPS
        object.__setattr__(self, "group", limits.whole("group", self.group, least))
        if self.group > most:
            raise UsageError(f"group must be from {least} to {most:,}, not {self.group:,}")


@dataclass(frozen=True)
class Int8(_Grouped):
    """Each element as a byte, which is a share of the largest of its `group`."""


@dataclass(frozen=True)
class OneBit(_Grouped):
    """Each element as its sign, times the mean size of its `group`."""


@dataclass(frozen=True)
class TwoBit:
    """MXNet's: each element as `threshold` or its negative if it has reached that, or else as 0."""

    threshold: float = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "threshold", limits.number("threshold", self.threshold))
        if not 1e-30 <= self.threshold <= 1e30:
            raise UsageError(f"threshold must be from 1e-30 to 1e30, not {self.threshold:g}")


@dataclass(frozen=True)
class TopK:
    """Only the largest `fraction` of each block's elements, with their positions."""

    fraction: float = 0.01

    def __post_init__(self) -> None:
        object.__setattr__(self, "fraction", limits.number("fraction", self.fraction))
        if not 0 < self.fraction <= 0.5:
            raise UsageError(
                f"fraction must be above 0 and at most 0.5, not {self.fraction:g}; "
                "past a half, the positions cost more than is saved"
            )


Compression = FP16 | BF16 | Int8 | OneBit | TwoBit | TopK
_NAMED: dict[str, type[Compression]] = {
    "fp16": FP16, "bf16": BF16, "int8": Int8, "2bit": TwoBit, "1bit": OneBit, "topk": TopK,
}  # fmt: skip


def chosen(given: object) -> Compression | None:
    if isinstance(given, Compression | None):
        return given
    if isinstance(given, str) and (kind := _NAMED.get(given.strip().lower())):
        return kind()
    raise UsageError(
        f"compression must be None, {', '.join(map(repr, _NAMED))}, or an object such as "
        f"aps.compression.TopK(0.01), not {given!r}"
    )
