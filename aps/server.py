"""A shard server: one process, one loop, no locks.

This is its life, from listening to its last checkpoint. `switchboard.py` has its connections.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from aps.base import limits, runtime
from aps.base.access import Access
from aps.base.address import Address, Etcd, is_loopback, parse_host
from aps.base.errors import ApsError, CheckpointError, UsageError
from aps.base.loops import ticks
from aps.base.tasks import Tasks
from aps.discovery.records import Ending, Node
from aps.kernels.devices import open_device
from aps.protocol import messages as m
from aps.serverside.advertising import public_address
from aps.serverside.checkpoint.folder import Folder
from aps.serverside.checkpoint.manifest import Manifest
from aps.serverside.connections import Reply, Switchboard
from aps.serverside.departure import Departure
from aps.serverside.requests import Desk
from aps.serverside.settings import Settings
from aps.spec.rules import Rule
from aps.store.rulebook import Rulebook
from aps.store.store import Store
from aps.transport.listener import Listener, listen

if TYPE_CHECKING:
    from aps.serverside.election.member import Election

log = logging.getLogger("aps")

TICK = 0.1
FAREWELL_SECONDS = 2.0  # for the other shards to hear the lead's last events
FAULT_SECONDS = 300.0  # to save in, when whatever would time that out may be what has failed
OPEN = Access()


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
        access: Access = OPEN,
        certificate: ssl.SSLContext | None = None,
        checkpoint_dir: Path | None = None,
        checkpoint_every: float = limits.CHECKPOINT_SECONDS,
        join: Etcd | None = None,
        shards: int = 1,
        backups: int = 0,
    ) -> None:
        self._where, self._advertise, self._insecure = (parse_host(host), port), advertise, insecure
        self._certificate, self._join, self._shape = certificate, join, (shards, backups)
        self._election: Election | None = None
        self._stopping = asyncio.Event()
        self._failure: Exception | None = None
        self._fault: ApsError | None = None  # which, unlike a failure, leaves the shard readable
        self._over = False  # the whole job is ending, and not just this server
        self._tasks = Tasks(self._on_fault)
        rulebook, backend = Rulebook(rules), open_device(device, self.stop)
        self.store = Store(backend, rulebook, max_memory or backend.capacity)
        folder = Folder(checkpoint_dir, join.job if join else None) if checkpoint_dir else None
        replicated = bool(join and backups)
        self._settings = Settings(
            access,
            evict_after,
            exit_when_done,
            folder,
            checkpoint_every,
            replicated,
            self._on_fault,
        )
        self.board = Switchboard(self.store, self._settings, self._end_job)
        self._departure = Departure(
            self.board, lambda: self._election.tenure if self._election else None
        )

    @property
    def desk(self) -> Desk:
        return self.board.desk

    async def __aenter__(self) -> "Server":
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.store.backend.close)
            if folder := self._settings.folder:
                stack.callback(folder.close)
            stack.push_async_callback(asyncio.sleep, 0)  # for cancelled tasks to tidy up
            self._place(sock := stack.enter_context(listen(*self._where)))
            found = await folder.run(folder.open) if folder else None
            stack.push_async_callback(Listener(sock, self._certificate, self.board.accept).close)
            stack.callback(self._tasks.start(self._tick()).cancel)
            stack.callback(self.board.stand_down)
            if self._join:
                await self._stand_for_election(self._join, found, stack)
            else:
                self.board.serve()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        async with self._stack:
            self._tasks.cancel()
            if self._election:
                await self._election.resign()
            self.board.close(for_good=self._over or not self.board.feed.listed)

    def stop(self, failure: Exception | None = None) -> None:
        self._failure = self._failure or failure
        self._stopping.set()

    def hurry(self) -> None:
        """Stop without waiting for a backup to catch up."""
        self._departure.hurried = True
        self.stop()

    async def wait(self) -> None:
        """Until the server is told to stop, and has saved its shard or handed it over.

        Raises if it could do neither, or if it stops because something in it has failed.
        """
        await self._stopping.wait()
        if self._failure:
            raise self._failure
        if not self._over:
            await self._depart()
        deadline = runtime.now() + FAREWELL_SECONDS
        while self.desk.owes_farewell and runtime.now() < deadline:
            await asyncio.sleep(0.01)
        if failure := self._failure or self._fault:
            raise failure

    async def _depart(self) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FAULT_SECONDS if self._fault else None):
                    await self._departure.run()
        except ApsError:
            if not self._over:  # or the job has been stopped meanwhile, on purpose
                raise

    def _on_fault(self, fault: ApsError) -> None:
        self._fault = self._fault or fault
        self.stop()

    def _place(self, sock: socket.socket) -> None:
        self.address, settings = Address(*sock.getsockname()[:2]), self._settings
        if not (is_loopback(self.address.host) or settings.access.token or self._insecure):
            raise UsageError(
                f"anyone who can reach {self.address} could read and change the model; "
                "set APS_TOKEN to a secret, or pass --insecure if you trust this network"
            )
        public = public_address(self._where[0], self.address, self._advertise, self._join)
        settings.address = str(public) if public else None
        settings.label = (
            self._join.job if self._join else f"{runtime.current().hostname()}:{self.address.port}"
        )

    def _holds(self, folder: Folder, found: Manifest) -> tuple[int, ...]:
        """The shards that it could restore."""
        present, shards = folder.present(found), self._shape[0]
        if len(present) == len(found.files):
            return tuple(range(shards))
        return tuple(file.index for file in present if len(found.files) == shards)

    async def _stand_for_election(
        self, join: Etcd, found: Manifest | None, stack: contextlib.AsyncExitStack
    ) -> None:
        from aps.serverside.election.member import Election

        def ended(how: Ending) -> None:
            self._over |= how.force or not self.board.full  # or it may still have to save
            self.stop()

        folder, address = self._settings.folder, self._settings.address or ""
        disk = (self._holds(folder, found), found.number) if folder and found else ((), 0)
        node = Node(f"{runtime.current().random_id():x}", address, *self._shape, *disk)
        access = self._settings.access
        self._election = Election(join, node, self.board, access, ended, self._on_fault)
        self._settings.lead, self._settings.node = self._election.lead, node.number
        self._settings.may_be_alive = self._election.may_be_alive
        await stack.enter_async_context(self._election)

    def _end_job(self, request: m.Stop, reply: Reply | None) -> None:
        async def end() -> None:
            try:
                if not request.force:
                    await self._departure.save()
            except CheckpointError as error:
                if reply:
                    text = f"{error}; it is still running, and `aps stop --force` stops it unsaved"
                    return reply(m.Refusal.of(CheckpointError(text)))
                return self._on_fault(error)  # and any backup lives on with the unsaved shard
            self._over = self._departure.hurried = True
            if self._election:
                await self.board.feed.hand_over(saved=True)  # or meant to be lost
                await self._election.end_job(force=request.force)
            if reply:
                reply(m.Done())
            return self.stop()

        self._tasks.start(end())

    async def _tick(self) -> None:
        async for passed in ticks(TICK):
            self.board.tick(passed)
