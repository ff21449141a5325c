"""How a model lies in a job's tables. With `table="params"`, they are:

params, params/1, …   the trained parameters. There is one table per dtype, and one more whenever
                      parameters are unfrozen.
params/frozen         the other parameters, as bytes. No step moves them, and they have no state.
params/buffers        the persistent buffers, as bytes.

Where nothing is trained, `params` holds everything as bytes, so that one snapshot covers it all.
The first worker decides, and the others look. Of two tables with one tensor, the later counts.
"""

import itertools
from collections.abc import Collection, Iterator

import torch
from msgspec.structs import replace

from aps.clientside.binding import Work
from aps.clientside.membership import Membership
from aps.clientside.session import Session
from aps.protocol import messages as m
from aps.spec.rules import Optimizer, patterns
from aps.torch.inventory import Inventory, dtype_of
from aps.torch.part import Part


class Tables:
    """The coroutines run on the client's loop, while the caller's thread waits for them."""

    def __init__(
        self, member: Membership, inventory: Inventory, rule: Optimizer | None, check_finite: bool
    ) -> None:
        self.member, self.inventory, self.check_finite = member, inventory, check_finite
        self.parts: dict[str, Part] = {}  # by table, oldest first
        self.trained: list[Part] = []
        self.covered: set[str] = set()  # the tensors of those
        self._root = member.options.group
        self.use(rule)

    def use(self, rule: Optimizer | None) -> None:
        """For the trained tables that are made from now on."""
        self._rules = patterns(rule, self.member.options.workers)

    @property
    def main(self) -> Part:
        """The table whose version stands for the model's."""
        return self.trained[0] if self.trained else self.parts[self._root]

    @property
    def buffers(self) -> Part | None:
        return self.parts.get(f"{self._root}/buffers")

    def refresh(self) -> None:
        """Follow tensors that have moved. Call it on the caller's thread, before any transfer."""
        self.member.running()
        if self.inventory.moved():
            self._bind()

    def settle(self) -> None:
        """Wait for the model's GPUs, since a new table has no stream of the caller's to follow."""
        for device in {tensor.device for tensor in self.inventory.tensors.values()}:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    async def open(self, session: Session, trained: Collection[str]) -> None:
        self.parts, self.trained, self.covered = {}, [], set()
        if not await self._find(session, self._root, patient=session.options.readonly):
            # Whoever initialises the root makes the rest first, so nobody finds half a model.
            root, *others = self._first_tables(trained)

            async def make_others() -> None:
                for table in others:
                    await self._open(session, table)

            await self._open(session, replace(root, aliases=self.inventory.aliases), make_others)
        await self.extend(trained, session)

    async def extend(self, trained: Collection[str] = (), session: Session | None = None) -> None:
        """Pull the tables that other workers have made, and make any that `trained` still needs."""
        session = session or self.member.live()
        await session.opened()
        await self._discover(session)
        for table in list(self._missing_tables(trained, await session.rounds_passed())):
            await self._open(session, table)

    async def _discover(self, session: Session) -> None:
        root, found = self._root, dict[str, m.Attached]()
        for name in self._unopened():
            if not (attached := await self._find(session, name)):
                break
            found[name] = attached
        for name in f"{root}/frozen", f"{root}/buffers":
            if name not in self.parts and (attached := await self._find(session, name)):
                found[name] = attached
        layouts = [part.layout for part in self.parts.values()]
        self.inventory.require(layouts + [each.layout for each in found.values()], root)
        for name in sorted(found, key=lambda name: found[name].table):
            layout = found[name].layout
            await self._open(
                session, m.Declaration(name, layout, None if layout.viewed else self._rules)
            )

    async def _find(
        self, session: Session, name: str, *, patient: bool = False
    ) -> m.Attached | None:
        answer = await session.call(session.monitor.ask(m.Find(name, patient), m.Message))
        return answer if isinstance(answer, m.Attached) else None

    def _first_tables(self, trained: Collection[str]) -> Iterator[m.Declaration]:
        inventory = self.inventory
        if not trained:
            yield m.Declaration(self._root, inventory.byte_layout(inventory.tensors), loose=True)
            return
        yield from self._missing_tables(trained, 0)
        if frozen := [n for n in inventory.tensors if n not in {*trained, *inventory.buffers}]:
            yield m.Declaration(f"{self._root}/frozen", inventory.byte_layout(frozen), loose=True)

    def _missing_tables(
        self, trained: Collection[str], first_round: int
    ) -> Iterator[m.Declaration]:
        inventory, by_dtype = self.inventory, dict[str, list[str]]()
        for name, tensor in inventory.tensors.items():
            if name in trained and name not in self.covered:
                by_dtype.setdefault(dtype_of(tensor), []).append(name)
        for names, name in zip(by_dtype.values(), self._unopened(), strict=False):
            yield m.Declaration(name, inventory.layout(names), self._rules, first_round=first_round)
        if trained and inventory.buffers and not self.buffers:
            name, layout = f"{self._root}/buffers", inventory.byte_layout(inventory.buffers)
            yield m.Declaration(name, layout, first_round=first_round, loose=True)

    def _unopened(self) -> Iterator[str]:
        numbered = (f"{self._root}/{number}" for number in itertools.count(1))
        return (name for name in itertools.chain([self._root], numbered) if name not in self.parts)

    async def _open(
        self, session: Session, table: m.Declaration, first: Work[None] | None = None
    ) -> None:
        new = Part(self.member, table, self.inventory.tensors, self.check_finite)
        await new.open(session, first)
        parts = sorted([*self.parts.values(), new], key=lambda part: part.number)
        self.parts = {part.name: part for part in parts}
        self.trained = [part for part in parts if part.trained]
        self.covered = {name for part in self.trained for name in part.layout.names}
        self._bind()

    def _bind(self) -> None:
        taken: set[str] = set()
        for part in reversed(self.parts.values()):
            part.bind(self.inventory.tensors, taken)
            taken.update(part.layout.names)
