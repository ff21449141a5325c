"""A client's data connection to one server. It routes each frame to its table's transfer."""

from collections.abc import Callable
from typing import Protocol

from aps.base.access import Access
from aps.base.address import Place
from aps.base.errors import ApsError, ProtocolError
from aps.coq import CoQueue, Signal
from aps.protocol.frames import ACK, DATA, OPEN, PING, Header, pack
from aps.protocol.messages import Hello, Message, Refusal, Refused
from aps.transport.lasting import Lasting
from aps.transport.stream import Stream


class Route(Protocol):
    """One table's traffic on a link."""

    answered: int  # the last exchange that needs no more replies

    def on_ack(self, sequence: int, block: int, credit: int, staleness: int) -> None: ...
    def on_refused(self, refused: Refused) -> None: ...
    def landing(self, ticket: int, block: int, length: int) -> list[memoryview]: ...
    def on_data(self, version: int) -> None: ...
    def on_new_stream(self) -> None: ...


class DataLink(Lasting):
    """Carries the blocks of all a session's tables to and from one server.

    `Session` opens and closes it, and each table's `Transfer` adds itself as a route. Every route
    is told of a new stream before any frame arrives on it.
    """

    def __init__(
        self,
        place: Place,
        access: Access,
        hello: Hello,
        timeout: float,
        queue: CoQueue,
        on_failure: Callable[[ApsError], None],
    ) -> None:
        super().__init__(place, access, hello, timeout, on_failure)
        self.writable = Signal(queue)  # there is a stream, with room in it
        self._arriving: Route | None = None  # whose block is part of the way in
        self._queue = queue
        self._routes: dict[int, Route] = {}
        self._removed: set[int] = set()  # the answers to their OPENs may still be on the way

    @property
    def tables(self) -> list[int]:
        return list(self._routes)

    def add(self, table: int, route: Route) -> None:
        self._routes[table] = route
        if self.stream:
            self.stream.write(pack(OPEN, 0, table, 0, 0, 0, 0))
            self.stream.flush()

    def say_answered(self, table: int) -> None:
        if self.stream and table in self._routes:
            self.stream.write(pack(OPEN, 0, table, self._routes[table].answered, 0, 0, 0))

    def remove(self, table: int) -> None:
        """For a table that is about to be dropped, and has no work left."""
        del self._routes[table]
        self._removed.add(table)

    def discard_arriving(self, route: Route) -> None:
        """If a block for this route is part of the way in, let no more of it land."""
        if self._arriving is route and self.stream:
            self.stream.parser.discard()

    def landing(self, header: Header) -> list[memoryview]:
        kind, _, table, ticket, block, length, _ = header
        if kind != DATA:
            return super().landing(header)
        self._arriving = self._route(table)
        return self._arriving.landing(ticket, block, length)

    def on_frame(self, header: Header) -> None:
        kind, credit, table, sequence, block, _, value = header
        if kind == DATA and (route := self._arriving):
            self._arriving = None
            route.on_data(value)
        elif kind == ACK:
            if table not in self._removed:
                self._route(table).on_ack(sequence, block, credit, value)
        elif kind != PING:
            super().on_frame(header)

    def on_message(self, number: int, body: Message) -> None:
        if isinstance(body, Refused) and body.sequence:
            self._route(body.table).on_refused(body)
        elif isinstance(body, Refused):
            if body.table not in self._removed:
                self.on_refusal(body.refusal.error(self.address))
        elif isinstance(body, Refusal):
            self.on_refusal(body.error(self.address))
        else:
            super().on_message(number, body)

    def offer_room(self) -> None:
        """Wake the most urgent transfer that waits to send. It calls this in its turn."""
        if self.stream and not self.stream.blocked:
            self.writable.fire_one()

    def on_turn(self) -> None:
        self.offer_room()
        self._queue.run()

    def _resume(self, stream: Stream) -> None:
        self._arriving = None
        for table, route in self._routes.items():
            route.on_new_stream()
            stream.write(pack(OPEN, 0, table, route.answered, 0, 0, 0))
        self.on_turn()

    def _beat(self, stream: Stream) -> None:
        if not stream.blocked:
            stream.ping()

    def _route(self, table: int) -> Route:
        if table not in self._routes:
            raise ProtocolError(f"table number {table} was not opened")
        return self._routes[table]
