"""Compressed blocks as bytes: a pair of functions for each form in docs/internals/protocol.md.

A payload holds its own settings, so a server needs none. All of it is whole-array NumPy, which
checks its own bounds, and spares a worker from loading a compiler.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, uint8, uint16, uint32
from numpy.typing import NDArray

from aps.base import limits
from aps.base.errors import ProtocolError
from aps.compression import BF16, FP16, Compression, Int8, OneBit, TopK, TwoBit

Values = NDArray[float32]
Parts = list[NDArray[Any]]
LARGEST = 1e30  # value that `pack` takes. No group of these can overflow.


class Payload:
    """Hands out a block's arrays in turn."""

    def __init__(self, data: bytes) -> None:
        self.data, self.left = data, len(data)

    def take(self, dtype: Any, count: int) -> NDArray[Any]:
        array = np.frombuffer(self.data, dtype, count, len(self.data) - self.left)
        self.left -= array.nbytes
        return array

    def scales(self, count: int) -> Values:
        """One for each element."""
        if not limits.GROUPS[0] <= (group := int(self.take(uint32, 1)[0])) <= limits.GROUPS[1]:
            raise ValueError(f"its groups are of {group}")
        return self.take(float32, -(-count // group)).repeat(group)[:count]

    def bits(self, count: int) -> NDArray[np.int8]:
        return np.unpackbits(self.take(uint8, -(-count // 8)), count=count).view(np.int8)


def to_bfloat16(values: NDArray[Any]) -> NDArray[uint16]:
    bits = values.astype(float32, copy=False).view(uint32)
    rounded = bits >> 16
    rounded &= 1  # a tie goes to the even neighbour
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded.astype(uint16)


def from_bfloat16(halves: NDArray[uint16]) -> Values:
    bits = halves.astype(uint32)
    bits <<= 16
    return bits.view(float32)


def _pack_fp16(values: Values, _: FP16) -> Parts:
    most = float(np.finfo(np.float16).max)
    return [values.clip(-most, most).astype(np.float16)]


def _unpack_fp16(payload: Payload, out: Values) -> None:
    out[:] = payload.take(np.float16, out.size)


def _pack_bf16(values: Values, _: BF16) -> Parts:
    return [to_bfloat16(values)]


def _unpack_bf16(payload: Payload, out: Values) -> None:
    out[:] = from_bfloat16(payload.take(uint16, out.size))


def _pack_int8(values: Values, how: Int8) -> Parts:
    work = np.abs(values)
    # Sizes order as their bits do, and integers' maxima are the faster to find.
    tops = np.maximum.reduceat(work.view(uint32), np.arange(0, values.size, how.group))
    scales = np.maximum(tops.view(float32) / 127, np.finfo(float32).tiny)
    np.divide(values, scales.repeat(how.group)[: values.size], out=work)
    return [np.array(how.group, uint32), scales, np.rint(work, out=work).astype(np.int8)]


def _unpack_int8(payload: Payload, out: Values) -> None:
    scales = payload.scales(out.size)
    out[:] = payload.take(np.int8, out.size)
    out *= scales


def _pack_one_bit(values: Values, how: OneBit) -> Parts:
    starts = np.arange(0, values.size, how.group)
    means = np.add.reduceat(np.abs(values), starts) / np.diff(starts, append=values.size)
    return [np.array(how.group, uint32), means.astype(float32), np.packbits(values >= 0)]


def _unpack_one_bit(payload: Payload, out: Values) -> None:
    scales = payload.scales(out.size)
    out[:] = 2 * payload.bits(out.size) - 1
    out *= scales


def _pack_two_bit(values: Values, how: TwoBit) -> Parts:
    threshold = np.array(how.threshold, float32)
    return [threshold, np.packbits(values >= threshold), np.packbits(values <= -threshold)]


def _unpack_two_bit(payload: Payload, out: Values) -> None:
    threshold = payload.take(float32, 1)[0]
    out[:] = payload.bits(out.size) - payload.bits(out.size)
    out *= threshold


def _pack_top(values: Values, how: TopK) -> Parts:
    most = max((values.size - 1) // 2, 1)  # or a full block would outgrow its frame
    count, sizes = min(math.ceil(how.fraction * values.size), most), np.abs(values)
    # Selecting values is several times faster than selecting their positions.
    least = np.partition(sizes, -count)[-count]
    places = np.flatnonzero(sizes > least)
    if least:
        places = np.append(places, np.flatnonzero(sizes == least)[: count - places.size])
    return [np.array(places.size, uint32), places.astype(uint32), values[places]]


def _unpack_top(payload: Payload, out: Values) -> None:
    places = payload.take(uint32, int(payload.take(uint32, 1)[0]))
    out[:] = 0
    out[places] = payload.take(float32, places.size)


class Form(NamedTuple):
    number: int  # in a frame's header
    pack: Callable[[Values, Any], Parts]
    unpack: Callable[[Payload, Values], None]


FORMS: dict[type[Compression], Form] = {
    FP16: Form(1, _pack_fp16, _unpack_fp16),
    BF16: Form(2, _pack_bf16, _unpack_bf16),
    Int8: Form(3, _pack_int8, _unpack_int8),
    TwoBit: Form(4, _pack_two_bit, _unpack_two_bit),
    OneBit: Form(5, _pack_one_bit, _unpack_one_bit),
    TopK: Form(6, _pack_top, _unpack_top),
}
NUMBERED = {form.number: form for form in FORMS.values()}


def pack(values: Values, how: Compression) -> bytes:
    return b"".join(part.data for part in FORMS[type(how)].pack(values, how))


def unpack(form: int, data: bytes, out: Values) -> None:
    """Fill `out`. The values may be anything, so they need the same check as any others."""
    try:
        with np.errstate(all="ignore"):
            NUMBERED[form].unpack(payload := Payload(data), out)
        if payload.left:
            raise ValueError(f"it has {payload.left} bytes too many")
    except (ValueError, LookupError) as error:
        raise ProtocolError(f"a compressed block is malformed: {error}") from None
