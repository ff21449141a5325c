"""A shard server: one process, one loop, no locks.

It greets each connection and hands it on: blocks to a `Peer`, requests to the `Desk`.
"""

import asyncio
import ipaddress
import logging
import socket
import time
from collections.abc import Iterable
from functools import partial

from aps import limits
from aps.address import Address, advertised
from aps.caller import Caller
from aps.desk import Desk
from aps.errors import LimitError, ProtocolError, UsageError
from aps.kernels.devices import open_device
from aps.loops import ticks
from aps.peer import Peer
from aps.protocol import frames
from aps.protocol import messages as m
from aps.protocol.job import evicted
from aps.rules import Rule
from aps.store.rulebook import Rulebook
from aps.store.store import Store
from aps.transport.tcp import Listener

log = logging.getLogger("aps")

TICK = 0.1
FAREWELL_SECONDS = 2.0  # for the other shards to hear that the job is done


class Server:
    """`async with Server() as server: await server.wait()`, as `aps serve` does."""

    address: Address

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        advertise: str | None = None,
        device: str = "cpu",
        rules: Iterable[type[Rule]] = (),
        max_memory: int | None = None,
        evict_after: float = 30.0,
        exit_when_done: bool = False,
        insecure: bool = False,
    ) -> None:
        self._where, self._advertise, self._insecure = (host, port), advertise, insecure
        self._public: str | None = None  # where other servers can find this one
        self._evict_after = evict_after
        self._done_at: float | None = None
        self._stopping = asyncio.Event()
        self._failure: Exception | None = None
        rulebook, backend = Rulebook(rules), open_device(device, self.stop)
        backend.on_ready = self._release
        self.store = Store(backend, rulebook, max_memory or backend.capacity)
        self.desk = Desk(
            self.store,
            self._send,
            self._on_event,
            evict_after=evict_after,
            exit_when_done=exit_when_done,
        )
        self._callers: set[Caller] = set()  # every connection but the peers'
        self._controls: dict[int, Caller] = {}  # by session
        self._peers: dict[int, Peer] = {}

    async def __aenter__(self) -> "Server":
        if self._advertise:
            advertised(self._advertise, 1)  # refuse a bad one before listening
        self._listener = Listener(*self._where, self._accept)
        self.address = self._listener.address
        bound = ipaddress.ip_address(self.address.host)
        if not bound.is_loopback and not self._insecure:
            await self._listener.close()
            raise UsageError(
                f"anyone who can reach {self.address} could read and change the model; "
                "pass --insecure if you trust this network"
            )
        if self._advertise:
            self._public = str(advertised(self._advertise, self.address.port))
        elif not bound.is_unspecified:
            self._public = str(self.address)
        self._ticking = asyncio.create_task(self._tick())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._ticking.cancel()
        await self._listener.close()
        for caller in self._controls.values():
            caller.stream.send(m.Stopped())
        for caller in self._callers:
            caller.stream.close()
        for session in list(self._peers):
            self._drop_peer(session)
        await self.desk.close()
        self.store.backend.close()

    def stop(self, failure: Exception | None = None) -> None:
        self._failure = self._failure or failure
        self._stopping.set()

    async def wait(self) -> None:
        """Until the server is told to stop. Raises if its device has failed."""
        await self._stopping.wait()
        if self._failure:
            raise self._failure

    def _accept(self, sock: socket.socket, origin: str) -> None:
        self._callers.add(Caller(sock, origin, self._greet, self._hear, self._drop_caller))

    def _greet(self, caller: Caller, hello: m.Hello) -> None:
        stream, session = caller.stream, hello.session
        desk, device = self.desk, self.store.backend.name
        welcome = m.Welcome(desk.instance, device, self._evict_after, self._public, desk.job)
        stream.write(frames.message(welcome))
        if len(self._callers) + len(self._peers) > limits.CONNECTIONS:
            text = f"server {self.address} has its limit of {limits.CONNECTIONS:,} connections"
            raise LimitError(f"{text}; use fewer clients")
        stream.hand_to(caller)
        if hello.role == "control":
            if old := self._controls.get(session):
                old.stream.fail(ConnectionResetError())
            self._controls[session] = caller
            desk.connection(session, up=True)
        elif hello.role == "data":
            if session not in self.store.sessions:
                raise evicted()
            self._drop_peer(session)
            self._callers.remove(caller)
            lost = partial(self._drop_peer, session, caller.origin)
            self._peers[session] = Peer(stream, session, self.store, desk.gauges, lost)
            stream.hand_to(self._peers[session])

    def _hear(self, caller: Caller, hello: m.Hello, number: int, body: m.Message) -> None:
        if isinstance(body, m.Following):
            if self.desk.events:  # or that shard was bound first, and will report again
                self.desk.events.hear(caller.stream, body)
        elif hello.role != "control":
            raise ProtocolError(f"a {type(body).__name__} message has no place here")
        elif isinstance(body, m.Heartbeat):
            caller.stream.send(self.desk.heartbeat(hello.session, body))
            if peer := self._peers.get(hello.session):
                peer.ping()
        elif isinstance(body, m.Stop):
            caller.stream.send(m.Done(), number)
            self.stop()
        else:
            self.desk.request(hello.session, number, body)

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
            self._done_at = time.monotonic()

    def _release(self) -> None:
        for peer in list(self._peers.values()):
            peer.release()

    async def _tick(self) -> None:
        async for passed in ticks(TICK):
            self.desk.tick(passed)
            for caller in list(self._callers):
                caller.tick(passed, self._evict_after)
            if self._done_at:
                heard = not self.desk.events or self.desk.events.delivered
                if heard or time.monotonic() > self._done_at + FAREWELL_SECONDS:
                    self.stop()


def _note_breach(origin: str, error: Exception | None) -> None:
    if isinstance(error, ProtocolError):
        log.warning("closed the connection from %s: %s", origin, error)
