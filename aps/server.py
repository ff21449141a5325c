"""A shard server: one process, one loop, no locks.

This is its life, from listening to its last checkpoint. `serverside/roles.py` has what it is
meanwhile.
"""

import asyncio
import contextlib
import dataclasses
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self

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
from aps.serverside.backup.ops import Standing
from aps.serverside.checkpoint.folder import Folder
from aps.serverside.checkpoint.manifest import Manifest
from aps.serverside.departure import Departure
from aps.serverside.roles import Roles
from aps.serverside.settings import Offer, Reply, Settings
from aps.spec.rules import Rule
from aps.store.rulebook import Rulebook
from aps.store.store import Store
from aps.transport.listener import Listener, listen

if TYPE_CHECKING:
    from aps.serverside.election.election import Election

TICK = 0.1
FAREWELL_SECONDS = 2.0  # for the other shards to hear the lead's last events
FAULT_SECONDS = 300.0  # to save in, when whatever would time that out may be what has failed
OPEN = Access()
NO_HEIR = (
    "it is the job's lead, and has no backup to hand over to; run the job with etcd and "
    "--backups 1, or end it with `aps stop`"
)


class Server:
    """`async with Server() as server: await server.wait()`, as `aps serve` does.

    `stop` may be called at any time. `wait` then saves the shard or hands it over, and leaving the
    block closes everything. Leaving it without `wait` is a crash, as far as the shard goes.
    """

    # From when it listens
    address: Address
    roles: Roles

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
        offer: Offer | None = None,
        launched: bool = False,
    ) -> None:
        self._host, self._port, self._advertise = parse_host(host), port, advertise
        self._insecure, self._certificate = insecure, certificate
        self._join, self._shards, self._backups = join, shards, backups
        self.election: Election | None = None
        self._stopping, self._changed = asyncio.Event(), asyncio.Event()
        self._failure: Exception | None = None
        self._fault: ApsError | None = None  # which, unlike a failure, leaves the shard readable
        self._over = False  # the whole job is ending, and not just this server
        self.drained = False  # its job goes on without it
        self._leaving = False  # so it takes on no other shard, as a backup or in a new job
        self._hurried = asyncio.Event()
        self._tasks = Tasks(self._on_fault)
        backend = open_device(device, self.stop, self._on_device_ready)
        self.store = Store(backend, Rulebook(rules), max_memory or backend.capacity)
        job = join.job if join else None
        self._folder = Folder(checkpoint_dir, job) if checkpoint_dir else None
        self._settings = Settings(
            access=access,
            evict_after=evict_after,
            exit_when_done=exit_when_done,
            folder=self._folder,
            checkpoint_every=checkpoint_every,
            on_fault=self._on_fault,
            on_stop=self._on_stop,
            on_change=self._changed.set,
            on_drain=self._on_drain,
            leaving=lambda: self._leaving,
            offer=offer,
            launched=launched,
        )

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.store.backend.close)
            if folder := self._folder:
                stack.callback(folder.close)
            stack.push_async_callback(asyncio.sleep, 0)  # for cancelled tasks to tidy up
            sock = stack.enter_context(listen(self._host, self._port))
            self.address = Address(*sock.getsockname()[:2])
            settings = self._located(self._settings)
            self._assemble(settings, await folder.run(folder.open) if folder else None)
            stack.push_async_callback(Listener(sock, self._certificate, self.roles.accept).close)
            stack.callback(self._tasks.start(self._tick()).cancel)
            stack.callback(self.roles.close, job_over=False)
            if self.election:
                await stack.enter_async_context(self.election)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._leaving = True
        async with self._stack:
            self._tasks.cancel()
            if self.election:
                await self.election.resign()
            self.roles.close(job_over=self._over)

    def stop(self, failure: Exception | None = None) -> None:
        """With a `failure`, such as its device's, nothing can be saved."""
        self._failure = self._failure or failure
        self._stopping.set()

    def hurry(self) -> None:
        """Stop without waiting for a backup to catch up."""
        self._hurried.set()
        self.stop()

    async def wait(self) -> None:
        """Until the server is told to stop, and has saved its shard or handed it over.

        Raises if it could do neither, or if it stops because something in it has failed.
        """
        await self._stopping.wait()
        self._leaving = True
        if self._failure:
            raise self._failure
        if not self._over:
            await self._depart()
        await self._retire()
        deadline = runtime.now() + FAREWELL_SECONDS
        shard = self.roles.primary and self.roles.primary.shard
        while shard and shard.owes_farewell and runtime.now() < deadline:
            await asyncio.sleep(0.01)
        if failure := self._failure or self._fault:
            raise failure

    def _located(self, settings: Settings) -> Settings:
        if not (is_loopback(self.address.host) or settings.access.token or self._insecure):
            raise UsageError(
                f"anyone who can reach {self.address} could read and change the model; "
                "set APS_TOKEN to a secret, or pass --insecure if you trust this network",
                server=self.address,
            )
        lead = settings.offer.lead if settings.offer else None
        public = public_address(self._host, self.address, self._advertise, self._join or lead)
        own = f"{runtime.current().hostname()}:{self.address.port}"
        label = self._join.job if self._join else own
        return dataclasses.replace(settings, address=public and str(public), label=label)

    def _assemble(self, settings: Settings, found: Manifest | None) -> None:
        if self._join:
            from aps.serverside.election.election import Election
            from aps.serverside.election.presence import Presence

            node = self._node(settings.address or "", found)
            presence = Presence(self._join, node, settings.access, self._changed.set)
            settings = dataclasses.replace(
                settings, peers=presence, node=node.number, replicated=bool(self._backups)
            )
            self.roles = Roles(self.store, settings)
            self.election = Election(presence, self.roles, settings, self._changed, self._on_ended)
        else:
            self.roles = Roles(self.store, settings)
            kind = settings.offer.kind if settings.offer else "founder"
            self.roles.become_primary(Standing(runtime.current().random_id(), kind=kind))
        self._departure = Departure(self.roles, settings, self.election, self._hurried)

    def _node(self, address: str, found: Manifest | None) -> Node:
        """It says which shards it could restore, so that each goes to the server that has it."""
        node = f"{runtime.current().random_id():x}", address, self._shards, self._backups
        if not (self._folder and found):
            return Node(*node, lent=bool(self._settings.offer))
        present = [file.index for file in self._folder.present(found)]
        if len(present) == len(found.files):
            present = list(range(self._shards))
        elif len(found.files) != self._shards:
            present = []
        return Node(*node, tuple(present), found.number)

    async def _tick(self) -> None:
        async for passed in ticks(TICK):
            self.roles.tick(passed)

    async def _depart(self) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FAULT_SECONDS if self._fault else None):
                    await self._departure.run()
        except ApsError as error:
            if self._over:  # the job has been stopped meanwhile, on purpose
                return
            if not self._fault:
                raise
            raise type(self._fault)(f"{self._fault}; {error}") from error

    async def _retire(self) -> None:
        """Whatever it took on from now would be lost with it."""
        if self.roles.primary:
            self.roles.primary.halt()
        if self.election:
            await self.election.resign()

    def _on_device_ready(self) -> None:
        if self.roles.primary:
            self.roles.primary.release_writes()

    def _on_fault(self, fault: ApsError) -> None:
        self._fault = self._fault or fault
        self.stop()

    def _on_ended(self, ending: Ending) -> None:
        self._over |= ending.force or not self.roles.full  # or it may still have to save
        self.stop()

    def _on_stop(self, request: m.Stop, reply: Reply | None) -> None:
        self._tasks.start(self._end_job(request, reply))

    def _on_drain(self, reply: Reply) -> None:
        self._tasks.start(self._drain(reply))

    async def _drain(self, reply: Reply) -> None:
        try:
            if not ((primary := self.roles.primary) and primary.shard):
                raise UsageError("its job has yet to begin, so it holds nothing; just stop it")
            if not primary.leads:
                await self._departure.drain(primary)
                self.drained = True
            elif not (self.election and self.election.backed_up):
                raise UsageError(NO_HEIR)
        except ApsError as error:
            return reply(m.Refusal.of(error))
        reply(m.Done())
        await primary.feed.gate.passed()
        return self.stop()

    async def _end_job(self, request: m.Stop, reply: Reply | None) -> None:
        try:
            if not request.force:
                await self._departure.save()
                if self.roles.primary:
                    self.roles.primary.keep_saved()
        except CheckpointError as error:
            if reply:
                text = f"{error}; it is still running, and `aps stop --force` stops it unsaved"
                return reply(m.Refusal.of(CheckpointError(text)))
            return self._on_fault(error)  # and any backup lives on with the unsaved shard
        self._over = True
        if self.election and self.roles.primary:
            await self.roles.primary.hand_over(saved=True)  # or meant to be lost
            await self.election.end_job(force=request.force)
        if reply:
            reply(m.Done())
        return self.hurry()
