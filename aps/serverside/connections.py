"""A server's connections. Blocks go to a `Peer`, requests to the `Desk`, a feed to a `Standby`."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial

from aps.base import limits, runtime
from aps.base.errors import AuthError, CheckpointError, LimitError, ProtocolError, _SharingError
from aps.base.spin import Spinner
from aps.protocol import frames
from aps.protocol import messages as m
from aps.protocol.job import evicted
from aps.serverside.backup.feed import Feed
from aps.serverside.backup.ops import Standing
from aps.serverside.backup.standby import Standby
from aps.serverside.data_link import Peer
from aps.serverside.handshake import Caller
from aps.serverside.requests import Desk
from aps.serverside.settings import Settings
from aps.store.store import Store
from aps.transport.stream import Opener, Stream

log = logging.getLogger("aps")

DISK_SECONDS = 0.5

Reply = Callable[[m.Message], None]


class Switchboard:
    """`on_stop(request, reply)` hears that the job is to end."""

    def __init__(
        self, store: Store, settings: Settings, on_stop: Callable[[m.Stop, Reply | None], None]
    ) -> None:
        self.serving = False  # as a primary
        self.standby: Standby | None = None
        self.feed = Feed(store, lambda: self.desk.standing())
        self._store, self._settings, self._on_stop = store, settings, on_stop
        self._callers: set[Caller] = set()  # every connection but the peers' and the feed's
        self._controls: dict[int, Caller] = {}  # by session
        self._peers: dict[int, Peer] = {}
        self._spinner = Spinner()
        self.desk = self._new_desk(Standing(0))
        store.backend.on_ready = self.feed.on_ready = self._release

    @property
    def full(self) -> bool:
        """Does it hold anything that could be lost?"""
        return bool(self._store.tables)

    @property
    def saves(self) -> bool:
        return bool(self._settings.folder)

    async def behind_folder(self, began: float) -> bool:
        """Has the run that `began` then saved a checkpoint since the last this server heard of?"""
        begun = self.standby.standing.begun if self.standby else self.desk.saver.begun
        if self.full and (folder := self._settings.folder):
            with contextlib.suppress(TimeoutError, CheckpointError):  # no disk holds up a failover
                async with asyncio.timeout(DISK_SECONDS):
                    if (highest := await folder.run(folder.highest)) > begun:
                        return (await folder.run(partial(folder.read, highest)))[1].time > began
        return False

    @property
    def replicated(self) -> bool:
        return self._settings.replicated

    def serve(self, epoch: int = 0, standing: Standing | None = None) -> None:
        """Become a primary: where another left off, or else with nothing."""
        self._hang_up()
        if not (standing and standing.job):
            self._store.clear()
        standing = standing or Standing(runtime.current().random_id())
        standing.epoch = epoch
        self.serving, self.desk = True, self._new_desk(standing)
        self.desk.resume(standing)

    def stand_down(self) -> None:
        """Become a spare. What was waiting at the gate goes with its connections."""
        self._hang_up()
        self._store.clear()
        self.feed.drop()
        self.serving, self.desk = False, self._new_desk(Standing(0))

    def displace(self) -> None:
        """Go on serving whoever finds it, but leave the backup and the folder to another."""
        self.feed.drop()
        if folder := self._settings.folder:
            folder.step_aside(self.desk.job[0].instance)

    def close(self, *, for_good: bool) -> None:
        """Unless it is `for_good`, clients will find the backup."""
        if self.standby:
            self.standby.resign()
        if for_good:
            self.feed.drop()
            for caller in self._controls.values():
                caller.stream.send(m.Stopped())
        self.stand_down()

    def accept(self, opener: Opener, origin: str) -> None:
        token = self._settings.access.token
        self._callers.add(Caller(opener, origin, token, self._greet, self._hear, self._drop_caller))

    def tick(self, seconds: float) -> None:
        self.desk.tick(seconds)
        self.feed.tick(seconds)
        if self.standby:
            self.standby.tick(seconds)
        for caller in list(self._callers):
            caller.tick(seconds, self._settings.evict_after)

    def _new_desk(self, standing: Standing) -> Desk:
        return Desk(self._store, self._settings, self.feed, standing, self._send, self._on_event)

    def _hang_up(self) -> None:
        for caller in self._callers:
            caller.stream.close()
        for session in list(self._peers):
            self._drop_peer(session)
        if self.standby:
            self.standby.close()
        self._callers, self._controls, self.standby = set(), {}, None
        self.desk.close()

    def _greet(self, caller: Caller, hello: m.Hello) -> None:
        stream, session, desk, settings = caller.stream, hello.session, self.desk, self._settings
        welcome = m.Welcome(
            desk.instance, self._store.backend.name, settings.evict_after, settings.address,
            desk.job, desk.founding.identity, settings.label, bool(settings.folder), desk.epoch,
            not self.serving, caller.proof, self.full, self.feed.node if self.feed.listed else 0,
            hello.role == "replica" and desk.trained,
        )  # fmt: skip
        stream.write(frames.message(welcome))
        if len(self._callers) + len(self._peers) > limits.CONNECTIONS:
            raise LimitError(
                f"it has its limit of {limits.CONNECTIONS:,} connections; use fewer clients"
            )
        stream.hand_to(caller)
        if hello.role == "feed":
            return self._stand_by(caller, session)
        if hello.role == "data" and self.serving and session not in self._store.sessions:
            raise evicted()
        stream.gate = self.feed.gate if settings.replicated else None
        if hello.role == "control" and self.serving:
            if old := self._controls.get(session):
                old.stream.fail(ConnectionResetError())
            self._controls[session] = caller
            desk.connection(session, up=True)
        elif hello.role == "data" and self.serving:
            self._connect_peer(caller, session)
        return None

    def _connect_peer(self, caller: Caller, session: int) -> None:
        self._drop_peer(session)
        self._callers.remove(caller)
        lost = partial(self._drop_peer, session, caller.origin)
        gauges, spinner = self.desk.gauges, self._spinner
        peer = Peer(caller.stream, session, self._store, self.feed, gauges, spinner, lost)
        self._peers[session] = peer
        caller.stream.hand_to(peer)

    def _stand_by(self, caller: Caller, node: int) -> None:
        meant = node == self._settings.node  # and not an earlier process at this address
        if self.serving or self.standby or not (meant and self._settings.replicated):
            raise LimitError("it is no spare")
        self._callers.remove(caller)
        self.standby = Standby(caller.stream, self._store, lambda: self.feed.on_change())
        caller.stream.hand_to(self.standby)

    def _hear(self, caller: Caller, hello: m.Hello, number: int, body: m.Message) -> None:
        if isinstance(body, m.Following):
            if self.desk.events:  # or that shard was bound first, and will report again
                self.desk.events.hear(caller.stream, body)
        elif hello.role != "control" or not self.serving:
            raise ProtocolError(f"a {type(body).__name__} message has no place here")
        elif isinstance(body, m.Heartbeat):
            caller.stream.send(self.desk.heartbeat(hello.session, body))
            if peer := self._peers.get(hello.session):
                peer.ping()
        elif isinstance(body, m.Stop):
            self._on_stop(body, partial(self._send, hello.session, number))
        elif isinstance(body, m.Reset):
            self._reset(body.job, caller.stream, number)
        else:
            self.desk.request(hello.session, number, body)

    def _reset(self, job: tuple[m.ServerId, ...], asker: Stream, number: int) -> None:
        if not job or job != self.desk.job:
            asker.send(m.Done(), number)
            return
        log.warning("another server has restarted, so this one goes back to a checkpoint too")
        for session in self._store.sessions:
            self._send(session, 0, m.Ended(session, "it went back to its last checkpoint"))
        self.serve(self.desk.epoch, Standing(self.desk.instance))  # the asker will ask again
        self.feed.restart()

    def _drop_caller(self, caller: Caller, error: Exception) -> None:
        _note_breach(caller.origin, error)
        self._callers.discard(caller)
        if caller.hello and self._controls.get(caller.hello.session) is caller:
            del self._controls[caller.hello.session]
            self.desk.connection(caller.hello.session, up=False)

    def _drop_peer(self, session: int, origin: str = "", error: Exception | None = None) -> None:
        _note_breach(origin, error)
        if peer := self._peers.pop(session, None):
            peer.close()

    def _send(self, session: int, number: int, body: m.Message) -> None:
        # With no connection, the answer is dropped: the client will ask again.
        if caller := self._controls.get(session):
            caller.stream.send(body, number)

    def _on_event(self, event: m.Event) -> None:
        if isinstance(event, m.Ended):
            self._drop_peer(event.session)
            self._send(event.session, 0, event)
        elif isinstance(event, m.Stopped):
            self._on_stop(m.Stop(), None)

    def _release(self) -> None:
        for peer in list(self._peers.values()):
            peer.release()


def _note_breach(origin: str, error: Exception | None) -> None:
    if isinstance(error, ProtocolError | AuthError) and not isinstance(error, _SharingError):
        log.warning("closed the connection from %s: %s", origin, error)
