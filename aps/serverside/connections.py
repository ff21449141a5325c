"""A primary's connections: one for control and one for data per client, and the other shards'."""

from collections.abc import Callable
from functools import partial

from aps.base import limits
from aps.base.spin import Spinner
from aps.protocol import messages as m
from aps.serverside.backup.feed import Feed
from aps.serverside.data_connection import DataConnection
from aps.serverside.handshake import note_breach
from aps.serverside.metrics import Metrics
from aps.serverside.replica import Replica
from aps.transport.stream import Handler, Stream

OnMessage = Callable[["ControlConnection", int, m.Message], None]


class ControlConnection(Handler):
    """It carries messages, and no blocks. It has no `session` if it is from another server."""

    def __init__(
        self,
        stream: Stream,
        session: int | None,
        on_message: OnMessage,
        on_lost: Callable[["ControlConnection", Exception], None],
    ) -> None:
        self.stream, self.session = stream, session
        self._on_message, self._on_lost = on_message, on_lost
        stream.hand_to(self)

    def on_message(self, number: int, body: m.Message) -> None:
        self._on_message(self, number, body)

    def on_lost(self, error: Exception) -> None:
        self._on_lost(self, error)


class Connections:
    """The `Primary` gives it each connection that it admits, and answers clients through it.

    A session has at most one connection of each kind, and a new one closes the old.
    `on_presence(session, up)` hears when a session's control connection comes or goes.
    """

    def __init__(
        self, evict_after: float, on_message: OnMessage, on_presence: Callable[[int, bool], None]
    ) -> None:
        self.data: dict[int, DataConnection] = {}  # by session
        self._control: dict[int, ControlConnection] = {}  # by session
        self._origins: dict[ControlConnection, str] = {}  # of those, and of other servers' too
        self._patience = limits.GREETING_SECONDS + evict_after
        self._on_message, self._on_presence = on_message, on_presence
        self._spinner = Spinner()

    def __len__(self) -> int:
        return len(self._origins) + len(self.data)

    def add_control(self, stream: Stream, session: int | None, origin: str) -> None:
        connection = ControlConnection(stream, session, self._on_message, self._lose_control)
        self._origins[connection] = origin
        if session is not None:
            if old := self._control.get(session):
                old.stream.fail(ConnectionResetError())
            self._control[session] = connection
            self._on_presence(session, True)

    def add_data(
        self,
        stream: Stream,
        session: int,
        origin: str,
        shard: tuple[Replica, Feed, Metrics],
    ) -> None:
        self._close_data(session)
        lost = partial(self._lose_data, session, origin)
        self.data[session] = DataConnection(stream, session, *shard, self._spinner, lost)

    def send(self, session: int, number: int, body: m.Message) -> None:
        """With no connection, the answer is dropped: the client will ask again."""
        if connection := self._control.get(session):
            connection.stream.send(body, number)

    def send_all(self, notice: m.Message) -> None:
        for session in self._control:
            self.send(session, 0, notice)

    def send_to_servers(self, notice: m.Message) -> None:
        for connection in self._origins:
            if connection.session is None:
                connection.stream.send(notice)

    def end(self, ended: m.Ended) -> None:
        self._close_data(ended.session)
        self.send(ended.session, 0, ended)

    def ping(self, session: int) -> None:
        if connection := self.data.get(session):
            connection.ping()

    def release(self) -> None:
        """Give back the credit of writes that were held for a busy device or backup."""
        for connection in list(self.data.values()):
            connection.release()

    def tick(self, seconds: float) -> None:
        for connection in list(self._origins):
            connection.stream.count_silence(seconds, self._patience)

    def close(self) -> None:
        """What was waiting at the gate goes with its connection."""
        for connection in self._origins:
            connection.stream.close()
        self.close_data()
        self._origins, self._control = {}, {}

    def close_data(self) -> None:
        for session in list(self.data):
            self._close_data(session)

    def _lose_control(self, connection: ControlConnection, error: Exception) -> None:
        note_breach(self._origins.pop(connection), error)
        if (session := connection.session) is not None:
            del self._control[session]
            self._on_presence(session, False)

    def _lose_data(self, session: int, origin: str, error: Exception) -> None:
        note_breach(origin, error)
        self._close_data(session)

    def _close_data(self, session: int) -> None:
        if connection := self.data.pop(session, None):
            connection.close()
