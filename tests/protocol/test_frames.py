import contextlib
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aps.base import limits
from aps.base.errors import ProtocolError
from aps.protocol import frames
from aps.protocol import messages as m
from aps.protocol.frames import DATA, MESSAGE, PREAMBLE, Parser, pack
from aps.spec.layout import Layout


class Recorder:
    """Lands each payload in up to three separate pieces."""

    def __init__(self):
        self.seen, self.pieces = [], []

    def on_message(self, number, body):
        self.seen.append((number, body))

    def landing(self, header):
        edges = sorted({0, header[5] // 3, header[5] // 2, header[5]})
        self.pieces = [bytearray(b - a) for a, b in itertools.pairwise(edges)]
        return list(map(memoryview, self.pieces))

    def on_frame(self, header):
        self.seen.append((header, b"".join(self.pieces) if header[5] else b""))


def feed(parser, data, reads=(2**30,)):
    """Deliver `data` as a socket would, at most `reads[i]` bytes at a time."""
    data, sizes = memoryview(data), itertools.cycle(reads)
    while data:
        chunk, count = data[: next(sizes)], 0
        for view in parser.buffers():
            assert len(view)
            part = chunk[count : count + len(view)]
            view[: len(part)] = part
            count += len(part)
        parser.advance(count)
        data = data[count:]


def parse(data, reads=(2**30,), limit=limits.MESSAGE_BYTES):
    recorder = Recorder()
    feed(Parser(recorder, limit), data, reads)
    return recorder.seen


@st.composite
def blocks(draw):
    payload = draw(st.randoms(use_true_random=True)).randbytes(draw(st.integers(0, 40_000)))
    header = (DATA, 0, draw(st.integers(0, 2**32 - 1)), 1, 2, len(payload), 2**64 - 1)
    return pack(*header) + payload, (header, payload)


@st.composite
def notices(draw):
    body, number = m.Ended(7, draw(st.text())), draw(st.integers(0, 2**64 - 1))
    return frames.message(body, number), (number, body)


@given(
    st.lists(blocks() | notices(), max_size=6),
    st.lists(st.integers(20, 70_000), min_size=1, max_size=5),
    st.integers(0, 31),
)
def test_frames_survive_any_division_into_reads(sent, reads, trailing):
    data = PREAMBLE + b"".join(encoded for encoded, _ in sent) + b"\1" * trailing
    assert parse(data, reads) == [expected for _, expected in sent]


def test_byte_by_byte():
    header = (DATA, 0, 1, 2, 3, 5, 4)
    data = PREAMBLE + frames.message(m.Leave(), 9) + pack(*header) + b"hello"
    assert parse(data, [1]) == [(9, m.Leave()), (header, b"hello")]


@given(st.binary(max_size=300), st.integers(0, 200), st.integers(1, 255))
def test_damage_is_a_protocol_error_or_nothing(junk, position, flip):
    table = m.Declaration("t", Layout("float32", ("a", "b"), ((2, 3), (4,))))
    damaged = bytearray(PREAMBLE + frames.message(m.Attach(table)) + junk)
    damaged[position % len(damaged)] ^= flip
    with contextlib.suppress(ProtocolError):
        for _, body in parse(damaged, limit=4096):
            assert isinstance(body, m.Message | bytes)


@pytest.mark.parametrize("kind", [MESSAGE, DATA])
def test_a_huge_claim_is_refused_from_the_header_alone(kind):
    with pytest.raises(ProtocolError, match="4,294,967,295 bytes"):
        parse(PREAMBLE + pack(kind, 0, 0, 0, 0, 2**32 - 1, 0))


@pytest.mark.parametrize(
    ("start", "complaint"), [(b"H", "doesn't speak aps"), (b"aps 0042\r\n\r\n", "version 42")]
)
def test_a_stranger_is_told_apart_at_once(start, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        parse(start)


def test_a_discarded_block_leaves_its_destination_alone_and_keeps_the_framing():
    recorder = Recorder()
    parser = Parser(recorder, 100)
    feed(parser, PREAMBLE + pack(DATA, 0, 0, 0, 0, 6, 0) + b"ab")
    parser.discard()
    feed(parser, b"cdef" + frames.message(m.Leave()))
    assert [payload for _, payload in recorder.seen] == [b"ab\0\0\0\0", m.Leave()]
