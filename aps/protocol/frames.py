"""Frames: a fixed header, then raw bytes that are received straight into their destination."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, Final, Protocol

from aps.base import limits
from aps.base.errors import ProtocolError
from aps.protocol import messages

VERSION = 4
# The blank line makes a web server answer at once, instead of waiting for more.
PREAMBLE = b"aps %04d\r\n\r\n" % VERSION

# kind, a spare byte, credit, table, sequence, block, payload length, value
HEADER = struct.Struct("<BxHIQIIQ")
Header = tuple[int, int, int, int, int, int, int]
pack: Final = HEADER.pack
unpack_from: Final = HEADER.unpack_from
HEADER_BYTES: Final = HEADER.size

# Plain integers, since an enum's lookups would show in a small step's time.
MESSAGE: Final = 1  # sequence: a request's or an event's number, or 0
OPEN: Final = 2  # asks for the table's ACK. sequence: the last exchange whose replies have come
GRAD: Final = 3  # a block for the rule. value: the version that the writer has seen
ASSIGN: Final = 4  # a block of values
SKIP: Final = 5  # moves the cursor past a block, and contributes nothing
PULL: Final = 6  # sequence: the write to follow. block: the first. credit, value: see below
ACK: Final = 7  # (sequence, block): the cursor. credit: in blocks past it. value: staleness
DATA: Final = 8  # a pulled block. sequence: its pull's ticket. value: its version
PING: Final = 9  # shows that a data connection works both ways
EXCHANGE: Final = 10  # a block of the worker's values, for the centre to answer
ROWS: Final = 11  # a pull of the rows that its payload lists. block: the answer's. value: a ticket

# A written block's credit is its form: the number of its compression, or for rows this flag.
MORE: Final = 1  # blocks follow in the same write

# From here on, frames are between two streams, which must share memory for all but the last.
CARRIER: Final = 16
NUDGE: Final = 16  # the sender's ring is full, so it asks to be told when this has been read
ROOM: Final = 17  # the answer
RINGED: Final = 18  # payload: a block's header. block: the slot that has its bytes
MAPPED: Final = 19  # payload: a block's header, and where in the client's arena its bytes are
PAD: Final = 20  # is ignored

# A pull's credit is its urgency, and its value is `ticket << 32 | source`. The source is a cut's
# number, or one of these.
LIVE: Final = 0
REPLIES: Final = 2**32 - 1
# A pull may have this payload: it wants one in every so many stripes, and whether as bfloat16.
MANNER = struct.Struct("<I?")

STAGE_BYTES = 16 * 1024


def message(body: messages.Message, number: int = 0) -> bytes:
    payload = messages.encode(body)
    limits.at_most(len(payload), limits.MESSAGE_BYTES, "bytes in a message", "use shorter names")
    return pack(MESSAGE, 0, 0, number, 0, len(payload), 0) + payload


def pull(
    table: int,
    follows: int,
    block: int,
    priority: int,
    ticket: int,
    source: int,
    manner: bytes = b"",
) -> bytes:
    value = ticket << 32 | source
    return pack(PULL, _urgency(priority), table, follows, block, len(manner), value) + manner


def pull_rows(
    table: int, follows: int, block: int, priority: int, ticket: int, length: int
) -> bytes:
    return pack(ROWS, _urgency(priority), table, follows, block, length, ticket)


def _urgency(priority: int) -> int:
    return min(max(priority + 2**15, 0), 2**16 - 1)


class Receiver(Protocol):
    """Where a parser's frames go. Each method raises ProtocolError at one that it can't take."""

    def on_message(self, number: int, body: messages.Message) -> None: ...

    def landing(self, header: Header) -> list[memoryview]:
        """Where this frame's payload belongs: flat byte views, none of them empty."""

    def on_frame(self, header: Header) -> None:
        """The frame has arrived whole."""


class Parser:
    """Read into `buffers()` in order, call `advance()` with the count, and repeat.

    The last buffer is always a small stage. It catches the header after a payload in the same
    system call, and many small frames at once.
    """

    def __init__(
        self,
        receiver: Receiver,
        message_limit: int,
        on_carrier: Callable[[Header, memoryview], None] | None = None,
    ) -> None:
        self.receiver = receiver
        self.message_limit = message_limit
        self._on_carrier = on_carrier or _unwanted
        self._stage = memoryview(bytearray(STAGE_BYTES))
        self._staged = 0
        self._greeted = False
        self._header: Header | None = None  # of the frame whose payload is arriving
        self._missing: list[memoryview] = []
        self._body: memoryview | None = None  # that payload, unless it is a block

    def buffers(self) -> list[memoryview]:
        if self._header or self._staged:
            return [*self._missing, self._stage[self._staged :]]
        return [self._stage]

    def advance(self, count: int) -> None:
        if header := self._header:
            count = consume(self._missing, count)
            if self._missing:
                return
            body, self._header, self._body = self._body, None, None
            if body:
                self._deliver(header, body)
            else:
                self.receiver.on_frame(header)
        if count:
            self._unstage(self._staged + count)

    def discard(self) -> None:
        """Stop writing to the arriving block's destination, and keep the framing."""
        if self._header and not self._body:
            self._missing = nowhere(sum(map(len, self._missing)))

    def copy_in(self, header: Header, payload: Sequence[memoryview]) -> None:
        """Land a block that has come some other way."""
        length = header[5]
        if not MESSAGE < header[0] < CARRIER or not 0 < length == sum(map(len, payload)):
            raise ProtocolError(f"shared memory holds no block of {length:,} bytes")
        _require_at_most(length, limits.LARGEST_BLOCK)
        missing = self.receiver.landing(header)
        for view in payload:
            _scatter(view, missing)

    def _unstage(self, end: int) -> None:
        stage, at = self._stage, 0
        if not self._greeted:
            self._greeted = _is_preamble(bytes(stage[: min(end, len(PREAMBLE))]))
            at = len(PREAMBLE) * self._greeted
        while (start := at + HEADER_BYTES) <= end:
            header: Header = unpack_from(stage, at)
            at = start + (length := header[5])
            if at > end:
                self._await(header, stage[start:end])
                at = end
            elif MESSAGE < header[0] < CARRIER:
                if length:
                    _scatter(stage[start:at], self.receiver.landing(header))
                self.receiver.on_frame(header)
            else:
                _require_at_most(length, self.message_limit)
                self._deliver(header, stage[start:at])
        self._staged = end - at
        if at < end:
            stage[: end - at] = stage[at:end]

    def _await(self, header: Header, start: memoryview) -> None:
        """Begin on a payload of which only the start is here."""
        if MESSAGE < header[0] < CARRIER:
            _require_at_most(header[5], limits.LARGEST_BLOCK)
            self._missing = self.receiver.landing(header)
        else:
            _require_at_most(header[5], self.message_limit)
            self._body = memoryview(bytearray(header[5]))
            self._missing = [self._body]
        self._header = header
        _scatter(start, self._missing)

    def _deliver(self, header: Header, body: memoryview) -> None:
        if header[0] == MESSAGE:
            self.receiver.on_message(header[3], messages.decode(body))
        elif header[0] != PAD:
            self._on_carrier(header, body)


def _unwanted(header: Header, body: memoryview) -> None:
    raise ProtocolError(f"a frame of kind {header[0]} has no place here")


def _require_at_most(length: int, limit: int) -> None:
    if length > limit:
        raise ProtocolError(f"a frame claims {length:,} bytes, and the limit is {limit:,}")


def _scatter(source: memoryview, views: list[memoryview]) -> None:
    """Copy `source` into the front of `views`, and drop what it has filled."""
    if len(views[0]) == len(source):
        views.pop(0)[:] = source
        return
    while source:
        if len(view := views[0]) > len(source):
            view[: len(source)], views[0] = source, view[len(source) :]
            return
        view[:], source = source[: len(view)], source[len(view) :]
        del views[0]


def consume(views: list[Any], count: int) -> int:
    """Drop `count` bytes from the front of `views`. Return how many more that asks for."""
    done = 0
    for view in views:
        if count < len(view):
            views[done] = memoryview(view)[count:]
            count = 0
            break
        count -= len(view)
        done += 1
    del views[:done]
    return count


def nowhere(length: int) -> list[memoryview]:
    """A landing for a payload that nobody wants."""
    return [memoryview(bytearray(length))]


def _is_preamble(start: bytes) -> bool:
    """Whether the whole preamble is here. Raises as soon as it is something else."""
    if not b"aps ".startswith(start[:4]):
        raise ProtocolError(f"it doesn't speak aps: it began with {start!r}")
    if len(start) == len(PREAMBLE) and start != PREAMBLE:
        theirs = start[4:8].decode(errors="replace").lstrip("0")
        raise ProtocolError(
            f"it speaks version {theirs} of the protocol, and this is version {VERSION}; "
            "install the same aps on every machine"
        )
    return start == PREAMBLE
