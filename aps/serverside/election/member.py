"""A server's life in etcd: it joins, keeps its lease, decides at each change, and leaves."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Self

from aps.base import runtime
from aps.base.access import Access
from aps.base.address import Etcd, Place
from aps.base.errors import ApsError, MismatchError, UnavailableError
from aps.base.loops import ticks
from aps.base.tasks import OnFault, Tasks
from aps.discovery.gateway import SetupError
from aps.discovery.records import Ending, Node
from aps.discovery.registry import LEASE_SECONDS, Registry
from aps.serverside.backup.ops import Standing
from aps.serverside.connections import Switchboard
from aps.serverside.election.candidacy import Candidacy, Win
from aps.serverside.election.seat import ASK_SECONDS, PERIOD, Absence, Seat
from aps.serverside.election.tenure import Tenure

JOIN_SECONDS = 30.0
SETTLE_SECONDS = 3.0  # to become a backup, before it says that it is serving regardless


class Election:
    """`on_ended` is called if the job is stopped while etcd gives this server no shard."""

    def __init__(
        self,
        where: Etcd,
        node: Node,
        board: Switchboard,
        access: Access,
        on_ended: Callable[[Ending], None],
        on_fault: OnFault,
    ) -> None:
        self._changed = asyncio.Event()
        self._registry, self._node, self._board = Registry(where, self._changed.set), node, board
        self._seat = Seat(self._registry, node, board, access)
        self._role: Candidacy | Tenure = Candidacy(self._seat)
        self._on_ended, self._tasks = on_ended, Tasks(on_fault)
        self._lease = ""
        self._claims_from = 0.0  # after etcd has forgotten it, and so perhaps the primaries too
        self._deferred_to: set[Node] = set()
        board.feed.on_change = self._changed.set

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._registry)
            await self._join()
            stack.push_async_callback(self._leave)
            self._start()
            deadline = runtime.now() + SETTLE_SECONDS
            while not self._settled() and runtime.now() < deadline:
                await asyncio.sleep(0.01)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    def lead(self) -> Place | None:
        return self._registry.place(0) if 0 in self._registry.records else None

    async def may_be_alive(self, instance: int) -> bool:
        """Has etcd forgotten that instance of a shard, whose server isn't known to be dead?"""
        if instance not in self._registry.known or not self._registry.has_forgotten(instance):
            return False
        _, record = self._registry.known[instance]
        return await self._seat.find_holder(record, ASK_SECONDS) is not Absence.GONE

    @property
    def tenure(self) -> Tenure | None:
        return self._role if isinstance(self._role, Tenure) else None

    async def end_job(self, *, force: bool) -> None:
        with contextlib.suppress(ApsError):
            await self._registry.end(force=force)

    async def resign(self) -> None:
        """Decide nothing more. The record stays if there is a backup to take over."""
        await self._tasks.close()

    def _start(self) -> None:
        self._tasks.start(self._run())
        self._tasks.start(self._renew())

    async def _join(self) -> None:
        registry, node, waited = self._registry, self._node, 0.0
        async for passed in ticks(0.02):
            waited += passed
            others = {(n.shards, n.backups) for n in registry.nodes} - {(node.shards, node.backups)}
            trouble, began = registry.trouble, runtime.now()
            if registry.revision and not others:
                try:
                    await self._announce()
                    return
                except UnavailableError as error:  # etcd has gone down just now
                    trouble, waited = error, waited + runtime.now() - began
            if others and waited > LEASE_SECONDS + 1:  # so they are not left from an earlier run
                shards, backups = others.pop()
                raise MismatchError(
                    f"the servers in {registry.where} have --shards {shards} --backups {backups}; "
                    "give this one the same, or stop them first"
                )
            passing = isinstance(trouble, UnavailableError) and not isinstance(trouble, SetupError)
            if trouble and (waited > JOIN_SECONDS or not passing):
                raise trouble
            if trouble and waited > 2:
                self._seat.say(f"waiting for {registry.where} to answer")

    async def _announce(self) -> None:
        self._lease = await self._registry.announce(self._node)
        await self._registry.refresh()

    async def _leave(self) -> None:
        await self.resign()
        registry = self._registry
        with contextlib.suppress(ApsError):
            await registry.revoke(self._lease)
            await registry.refresh()
            while (shard := self._leftover()) is not None:
                await registry.swap(shard, registry.records[shard], None)

    def _leftover(self) -> int | None:
        """The shard whose record names this server, if no backup is to take it over."""
        over = self._registry.ending(self._node)
        ours = (pair for pair in self._registry.records.items() if pair[1].primary == self._node)
        return next((shard for shard, record in ours if over or not record.backup), None)

    def _settled(self) -> bool:
        records = self._registry.records
        listed = any(record.backup == self._node for record in records.values())
        vacancy = any(shard not in records for shard in range(self._node.shards))
        wanted = self._node in self._seat.backups().values()
        return self._board.serving or listed or not (vacancy or wanted)

    async def _renew(self) -> None:
        registry = self._registry
        async for _ in ticks(LEASE_SECONDS / 4):
            try:
                if not await registry.renew(self._lease) or not registry.has(self._node):
                    self._claims_from = runtime.now() + LEASE_SECONDS
                    await self._announce()
            except UnavailableError:  # the registry has said so
                pass
            except ApsError as error:
                self._seat.say(str(error))

    async def _run(self) -> None:
        while True:
            self._changed.clear()
            try:
                await self._decide()
            except ApsError as error:
                self._seat.say(str(error))
                await asyncio.sleep(PERIOD / 5)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PERIOD):  # 3.11's wait_for can swallow a cancellation
                    await self._changed.wait()

    async def _decide(self) -> None:
        role, registry = self._role, self._registry
        recorded = any(record.primary == self._node for record in registry.records.values())
        if (ended := registry.ending(self._node)) and not (recorded and self._board.serving):
            self._on_ended(ended)
            if ended.force or not self._board.full:
                return
        if isinstance(role, Tenure):
            try:
                await role.decide()
            finally:
                if not self._board.serving:
                    self._role = Candidacy(self._seat)
                    self._changed.set()
        else:
            sure = registry.has(self._node) and runtime.now() > self._claims_from
            if win := await role.decide(may_claim=sure and not ended):
                self._take(win)

    def _take(self, win: Win) -> None:
        standby, record = self._board.standby, win.record
        if win.predecessor and standby:
            self._seat.say(f"took over shard {win.shard} from {win.predecessor.address}")
            self._board.serve(record.epoch, standby.standing)
        else:
            self._board.serve(record.epoch, Standing(record.instance))
        self._role = Tenure(self._seat, win.shard, record, self._deferred_to)
        self._changed.set()
