"""The lead's end of one move. The package's docstring lists the steps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from aps.base import runtime
from aps.base.errors import UnavailableError
from aps.base.loops import everyone, ticks
from aps.control.moves import Moves
from aps.protocol import messages as m
from aps.serverside.contacts import Contacts
from aps.serverside.replica import Replica
from aps.store import cutover
from aps.store.cutover import Cutover, TableProgress, decode

LAPS = 8  # over the rows at most, before writes are held for whatever has changed since
SHORT_LAP = 0.1  # seconds
CUT_SECONDS = 30.0  # to find a cut in, before the move is given up for now

M = TypeVar("M", bound=m.Message)


class Outcome(NamedTuple):
    bytes: int  # that changed servers
    seconds: float
    held: float  # seconds for which writes waited


class Mover:
    """The `Balancer` makes one for each move. `carry_out` passes on what the lead has decided."""

    def __init__(
        self,
        move: m.Move,
        decisions: Moves,
        replica: Replica,
        contacts: Contacts,
        carry_out: Callable[[], None],
    ) -> None:
        self._move, self._decisions, self._replica = move, decisions, replica
        self._contacts, self._carry_out = contacts, carry_out

    async def run(self) -> Outcome:
        """If it raises, the job goes on in the old placement."""
        move, began, store = self._move, runtime.now(), self._replica.store
        everybody = list({s.instance: s for s in (*move.old_job, *move.new_job)}.values())
        try:
            await self._ask(everybody, m.Stage(move, m.encode(cutover.outlines(store))), m.Copied)
            await self._copy_rows()
            held = await self._freeze()
            finish = m.Finish(move.id, m.encode(await self._cutover()))
            copied = await self._ask(everybody, finish, m.Copied)
            await everyone(map(self._contacts.greet, move.new_job))  # one may have died since
        except Exception:
            self._decisions.end()
            self._carry_out()
            raise
        self._decisions.commit(move)
        self._carry_out()
        now = runtime.now()
        return Outcome(sum(each.bytes for each in copied), now - began, now - held)

    async def _copy_rows(self) -> None:
        """Each lap copies what changed during the one before, so they shorten."""
        last = float("inf")
        for _ in range(LAPS):
            began = runtime.now()
            await self._ask(self._move.new_job, m.CopyRows(self._move.id), m.Copied)
            if not SHORT_LAP < (took := runtime.now() - began) < 0.9 * last:
                return
            last = took

    async def _freeze(self) -> float:
        """Returns when it began to hold writes."""
        began, waited, pauses = runtime.now(), 0.0, ticks(0.002)
        while not self._decisions.freeze(self._move.id):
            self._carry_out()
            if (waited := waited + await anext(pauses)) > CUT_SECONDS:
                raise UnavailableError(
                    f"it waited {CUT_SECONDS:g} s for {self._decisions.obstacle}"
                )
        self._carry_out()
        return began

    async def _cutover(self) -> Cutover:
        answers = await self._ask(self._move.old_job, m.Progress(self._move.id), m.Progress)
        shards = [decode(answer.tables, dict[int, TableProgress]) for answer in answers]
        store, standing = self._replica.store, self._replica.standing
        return Cutover(
            tables=cutover.outlines(store),
            progress=cutover.merged(shards),
            sessions=store.sessions,
            rosters=store.rosters,
            defaults=store.defaults,
            event=standing.applied,
            founding=standing.founding,
            checkpoint=standing.begun,
        )

    async def _ask(
        self, servers: Sequence[m.ServerId], request: m.Message, expected: type[M]
    ) -> list[M]:
        return await everyone(self._contacts.ask(each, request, expected) for each in servers)
