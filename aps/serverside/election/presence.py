"""A server's presence in etcd: it joins, keeps its lease, looks at the others, and leaves."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any, Self

from aps.base import runtime
from aps.base.access import Access
from aps.base.address import Etcd, Place, parse_one
from aps.base.errors import ApsError, MismatchError, UnavailableError
from aps.base.loops import ticks
from aps.discovery.gateway import SetupError
from aps.discovery.records import Node
from aps.discovery.registry import LEASE_SECONDS, Registry
from aps.protocol.messages import Welcome
from aps.serverside.election.view import Absence, Greet, Question, Unanswered, View
from aps.transport.dial import greet

log = logging.getLogger("aps")

JOIN_SECONDS = 30.0


class Presence:
    """This server's key and lease in etcd, and its view of the job's other keys.

    The `Election` enters it and asks it for views, and a `Follower` asks it where the lead is. It
    knows nothing of the server's role. `on_change` is called when any key has changed.
    """

    def __init__(
        self, where: Etcd, node: Node, access: Access, on_change: Callable[[], None]
    ) -> None:
        self.node, self.registry = node, Registry(where, on_change)
        self._access, self._lease, self._said = access, "", ""
        self._trusted_from = 0.0

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self.registry)
            await self._join()
            stack.push_async_callback(self._leave)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    @property
    def trusts_etcd(self) -> bool:
        """Not if it has lately forgotten this server, and so perhaps the primaries too."""
        return self.registry.has(self.node) and runtime.now() > self._trusted_from

    def view(self, answers: dict[Question[Any], Any]) -> View:
        registry = self.registry
        return View(
            me=self.node,
            records=registry.records,
            nodes=registry.nodes,
            known=registry.known,
            forgotten=registry.forgotten,
            answers=answers,
        )

    def say(self, text: str) -> None:
        """Log it, unless it is what was logged last."""
        if text and text != self._said:
            log.warning("%s", text)
            self._said = text

    def place(self, slot: int) -> Place | None:
        return self.registry.place(slot) if slot in self.registry.records else None

    async def may_be_alive(self, instance: int) -> bool:
        """Has etcd forgotten that instance of a shard, whose server isn't known to be dead?"""
        answers: dict[Question[Any], Any] = {}
        while instance in (view := self.view(answers)).forgotten:
            try:
                return view.holder(view.known[instance][1]) is not Absence.GONE
            except Unanswered as open_:
                assert isinstance(open_.question, Greet)
                answers[open_.question] = await self.greet(open_.question)
        return False

    async def greet(self, question: Greet) -> Welcome | Absence:
        try:
            async with asyncio.timeout(question.seconds):
                return await greet(parse_one(question.node.address), self._access)
        except ConnectionRefusedError:
            return Absence.GONE
        except (OSError, ApsError):
            return Absence.SILENT

    async def keep_alive(self) -> None:
        registry = self.registry
        async for _ in ticks(LEASE_SECONDS / 4):
            try:
                if not await registry.renew(self._lease) or not registry.has(self.node):
                    self._trusted_from = runtime.now() + LEASE_SECONDS
                    await self._announce()
            except UnavailableError:  # the registry has said so
                pass
            except ApsError as error:
                self.say(str(error))

    async def _join(self) -> None:
        registry, node, waited = self.registry, self.node, 0.0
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
                self.say(f"waiting for {registry.where} to answer")

    async def _announce(self) -> None:
        self._lease = await self.registry.announce(self.node)
        await self.registry.refresh()

    async def _leave(self) -> None:
        registry = self.registry
        with contextlib.suppress(ApsError):
            await registry.revoke(self._lease)
            await registry.refresh()
            while (shard := self._leftover()) is not None:
                await registry.swap(shard, registry.records[shard], None)

    def _leftover(self) -> int | None:
        """The shard whose record names this server, if no backup is to take it over."""
        over = self.registry.ending(self.node)
        ours = (pair for pair in self.registry.records.items() if pair[1].primary == self.node)
        return next((shard for shard, record in ours if over or not record.backup), None)
