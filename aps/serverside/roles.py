"""A server is a spare, a backup or a primary. This holds the one that it is now."""

from msgspec.structs import replace

from aps.base import limits
from aps.base.errors import LimitError
from aps.protocol import frames
from aps.protocol import messages as m
from aps.serverside.backup.backup import Backup
from aps.serverside.backup.ops import Standing
from aps.serverside.handshake import Handshake
from aps.serverside.primary import Primary
from aps.serverside.settings import Settings
from aps.store.store import Store
from aps.transport.stream import Opener


class Spare:
    """A server with nothing in its store. It waits to be fed, or to be given a shard."""

    def introduce(self, welcome: m.Welcome, hello: m.Hello) -> m.Welcome:
        return welcome

    def tick(self, seconds: float) -> None:
        """It has nothing to time."""

    def close(self) -> None:
        """It has nothing to close."""


class Roles:
    """It greets each new connection on behalf of the `current` role.

    The election, or a server that has none, calls `become_primary` and `become_spare`. A spare
    becomes a backup when a primary dials it. The store outlasts the roles, and is emptied only by
    becoming a spare, or a primary with no job.
    """

    def __init__(self, store: Store, settings: Settings) -> None:
        self.current: Spare | Backup | Primary = Spare()
        self._store, self._settings = store, settings
        self._handshakes: dict[Handshake, None] = {}  # in order

    @property
    def primary(self) -> Primary | None:
        return self.current if isinstance(self.current, Primary) else None

    @property
    def backup(self) -> Backup | None:
        return self.current if isinstance(self.current, Backup) else None

    @property
    def full(self) -> bool:
        """Does it hold anything that could be lost?"""
        return bool(self._store.tables)

    def become_primary(self, standing: Standing) -> None:
        self.current.close()
        self.current = Primary(self._store, self._settings, standing)

    def become_spare(self) -> None:
        self.current.close()
        self._store.clear()
        self.current = Spare()

    def close(self, *, job_over: bool) -> None:
        if self.backup:
            self.backup.resign()
        if primary := self.primary:
            # Without a founder, clients can only find its backup. The lead deals with any other.
            needed = primary.standing().kind == "founder" and not primary.feed.listed
            if (job_over or needed) and not (primary.shard and primary.shard.outside):
                primary.announce_stop()
        self.become_spare()
        for handshake in self._handshakes:
            handshake.stream.close()

    def accept(self, opener: Opener, origin: str) -> None:
        token = self._settings.access.token
        self._handshakes[Handshake(opener, origin, token, self._greet, self._forget)] = None

    def tick(self, seconds: float) -> None:
        self.current.tick(seconds)
        for handshake in list(self._handshakes):
            handshake.tick(seconds)

    def _greet(self, handshake: Handshake, hello: m.Hello, proof: bytes) -> None:
        stream, primary, settings = handshake.stream, self.primary, self._settings
        stream.write(frames.message(welcome := replace(self._welcome(hello), proof=proof)))
        if len(self._handshakes) + len(primary.connections if primary else ()) > limits.CONNECTIONS:
            raise LimitError(
                f"it has its limit of {limits.CONNECTIONS:,} connections; use fewer clients"
            )
        if hello.role == "feed":
            meant = hello.session == settings.node  # and not an earlier process at this address
            free = isinstance(self.current, Spare) and not settings.leaving()
            if not (free and meant and settings.replicated):
                raise LimitError("it is no spare")
            self.current = Backup(stream, self._store, settings.on_change)
            self._forget(handshake)
        elif primary and (hello.role != "data" or hello.generation == welcome.generation):
            primary.admit(stream, hello, handshake.origin)
            self._forget(handshake)

    def _welcome(self, hello: m.Hello) -> m.Welcome:
        settings = self._settings
        welcome = m.Welcome(
            instance=0,
            device=self._store.backend.name,
            evict_after=settings.evict_after,
            address=settings.address,
            job=(),
            label=settings.label,
            saves=bool(settings.folder),
            standby=True,
            full=self.full,
            node=settings.node,
        )
        return self.current.introduce(welcome, hello)

    def _forget(self, handshake: Handshake) -> None:
        self._handshakes.pop(handshake, None)
