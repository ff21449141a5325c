"""What a server's decisions go by, in either role: the records, and what other servers say."""

import asyncio
import contextlib
import enum
import logging
from dataclasses import dataclass

from aps.base.access import Access
from aps.base.address import parse_one
from aps.base.errors import ApsError
from aps.discovery.placement import placement
from aps.discovery.records import Node, Record
from aps.discovery.registry import Registry
from aps.protocol.messages import Welcome
from aps.serverside.connections import Switchboard
from aps.transport.dial import greet

log = logging.getLogger("aps")

PERIOD = 0.5
ASK_SECONDS = 1.0
GLANCE_SECONDS = 0.25  # where workers are waiting, and silence changes nothing
REVIVED = (
    "the server of shard {shard} is dead, so this one has the only copy and takes over; "
    "any writes that the other took alone are lost"
)


class Absence(enum.Enum):
    GONE = "its port refuses connections, or what answers there doesn't serve that shard"
    SILENT = "it may be frozen or cut off"


@dataclass
class Seat:
    registry: Registry
    node: Node
    board: Switchboard
    access: Access
    _said: str = ""

    def say(self, text: str) -> None:
        """Log it, unless it is what was logged last."""
        if text != self._said:
            log.warning("%s", text)
        self._said = text

    def backups(self) -> dict[int, Node]:
        """None are chosen while a shard has no primary, since that needs a server more."""
        records = {s: r for s, r in self.registry.records.items() if s < self.node.shards}
        ready = self.node.backups and len(records) == self.node.shards
        return placement(records, self.registry.nodes) if ready else {}

    def betters(self, shard: int) -> set[Node]:
        """Those with no shard of their own, and a later checkpoint of this one than ours."""
        primaries = {record.primary for record in self.registry.records.values()}
        ours = self.node.checkpoint_of(shard)
        later = {node for node in self.registry.nodes if node.checkpoint_of(shard) > ours}
        return later - primaries

    async def find_holder(self, record: Record, seconds: float) -> Welcome | Absence:
        """The record's primary, if it is another server. It is GONE only if its backup is too."""
        answer: Welcome | Absence = Absence.GONE
        if record.primary != self.node:
            answer = await self.ask(record.primary, record.instance, seconds)
        heir = record.backup != self.node and record.backup in self.registry.nodes
        return Absence.SILENT if answer is Absence.GONE and heir else answer

    async def may_revive(self, instance: int) -> bool:
        """Its later holders are dead. Are this server's values now the best that there are?"""
        shard, latest = self.registry.known[instance]
        current = getattr(self.registry.records.get(shard), "instance", None) == instance
        left_in_order = not (current or self.registry.has_forgotten(instance))
        saved_since = left_in_order and self.board.saves
        return not (saved_since or await self.board.behind_folder(latest.began))

    async def is_empty(self, node: Node) -> bool:
        with contextlib.suppress(OSError, ApsError):
            async with asyncio.timeout(ASK_SECONDS):
                return not (await greet(parse_one(node.address), self.access)).full
        return False

    async def ask(self, node: Node, instance: int, seconds: float) -> Welcome | Absence:
        """What the server itself says, if it is the primary of that instance of a shard."""
        try:
            async with asyncio.timeout(seconds):
                welcome = await greet(parse_one(node.address), self.access)
        except ConnectionRefusedError:
            return Absence.GONE
        except (OSError, ApsError):
            return Absence.SILENT
        serves = not welcome.standby and welcome.instance == instance
        return welcome if serves else Absence.GONE
