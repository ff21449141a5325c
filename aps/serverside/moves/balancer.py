"""The lead's task that gives shares to the servers that join, and takes them from those that go."""

import logging
from collections import Counter, deque
from collections.abc import Callable

from msgspec.structs import replace
from rich.filesize import decimal

from aps.base import runtime
from aps.base.errors import ApsError, CheckpointError, LimitError, UnavailableError
from aps.base.loops import everyone, ticks
from aps.control.lead import Lead
from aps.protocol import messages as m
from aps.protocol.job import index_of
from aps.protocol.reports import MoveReport
from aps.serverside.journal import Journal
from aps.serverside.moves.contacts import Contacts, place_of
from aps.serverside.moves.mover import Mover, Outcome
from aps.serverside.moves.plans import Proposal, propose
from aps.serverside.moves.pool import Candidate, Pool
from aps.serverside.replica import Replica
from aps.serverside.settings import Settings

log = logging.getLogger("aps")

PERIOD = 0.1
WORKER_SECONDS = 30.0  # for the workers that a server came with to show that they fit the job
RETRY_SECONDS = 0.5, 30.0  # after a move that failed: the first pause, and the longest
SAVE_SECONDS = 1.0, 30.0  # for new tables to stop coming; and before trying again
LEAST_FIT = 0.3
MOVES_SHOWN = 100

UNPROTECTED = (
    "a lent server may vanish, and the job has nothing to go back to; start the job with "
    "--checkpoint-dir, or have a spare that can back this server up"
)
UNREACHABLE = (
    "the job's servers can't dial it ({error}). If it is behind NAT or a firewall, open a port and "
    "give --port and --advertise; this machine's workers train all the same"
)


class Balancer:
    """The `Leader` runs it from when a server first offers itself, or asks to be drained.

    At most one move is under way. A lent server that has no backup gets a share only once every
    table is in a checkpoint, and a table that is made later is soon saved too.
    """

    def __init__(
        self,
        lead: Lead,
        pool: Pool,
        replica: Replica,
        settings: Settings,
        journal: Journal,
        contacts: Callable[[], Contacts],
        carry_out: Callable[[], None],
    ) -> None:
        self._lead, self._pool, self._replica, self._settings = lead, pool, replica, settings
        self._journal, self._contacts, self._carry_out = journal, contacts, carry_out
        self._moves: deque[tuple[float, str, Outcome]] = deque(maxlen=MOVES_SHOWN)
        self._next_try, self._pause = 0.0, RETRY_SECONDS[0]
        self._tables, self._next_save = 0, 0.0

    def report(self) -> list[MoveReport]:
        return [MoveReport(runtime.now() - t, cause, *outcome) for t, cause, outcome in self._moves]

    async def run(self) -> None:
        async for _ in ticks(PERIOD):
            self._save_new_tables()
            await everyone(map(self._dial, list(self._pool.outsiders())))
            if not self._is_draining():
                await self._measure()
            if runtime.now() >= self._next_try and (proposal := self._propose()):
                await self._move(proposal)

    def _is_draining(self) -> bool:
        return any(member and member.leaving for member in self._pool.members())

    async def _dial(self, outsider: Candidate) -> None:
        if outsider.present and not outsider.dialled and runtime.now() >= outsider.unfit_until:
            try:
                with self._contacts() as contacts:
                    await contacts.greet(outsider.server)
                outsider.dialled, outsider.why = True, ""
            except ApsError as error:
                outsider.set_aside(UNREACHABLE.format(error=_gist(error)))

    async def _measure(self) -> None:
        """One at a time, so that each has the others' links to itself."""
        job, members = self._replica.standing.job, self._pool.members()
        outsiders = [e for e in self._pool.outsiders() if e.dialled and self._is_protected(e)]
        known = [*zip(job, members, strict=True), *((each.server, each) for each in outsiders)]
        present = [(server, each) for server, each in known if each and each.present]
        if not any(server.kind == "lent" for server, _ in present):
            return
        for server, candidate in reversed(present):
            link, machine = candidate.vitals.link, candidate.vitals.machine
            peers = tuple(peer for peer, each in present if each.vitals.machine != machine)
            due = (link.doubtful or not link.rate) and runtime.now() >= candidate.unfit_until
            if peers and due and not self._is_draining():
                try:
                    with self._contacts() as contacts:
                        measured = await contacts.ask(server, m.Measure(peers), m.Measured)
                    candidate.vitals = replace(candidate.vitals, link=measured.link)
                except ApsError as error:
                    candidate.set_aside(f"its link can't be measured: {error}")

    def _propose(self) -> Proposal | None:
        members = [member for member in self._pool.members() if member and member.present]
        job, placement = self._replica.standing.job, self._replica.store.placement
        if len(members) < len(job) or self._settings.leaving():
            return None
        outsiders = list(filter(self._is_eligible, self._pool.outsiders()))
        if _lacks_a_link([*members, *outsiders]) and not self._is_draining():
            return None
        workers = Counter(
            e.machine for e in self._lead.members.values() if e.rank is not None and e.present
        )
        try:
            return propose(job, placement, members, outsiders, workers)
        except LimitError as error:
            self._refuse_drains(str(error))
            return None

    def _is_eligible(self, outsider: Candidate) -> bool:
        if not (outsider.present and outsider.dialled) or outsider.vitals.leaving:
            return False
        if not self._is_protected(outsider):
            outsider.why = UNPROTECTED
            return False
        ranks = outsider.vitals.ranks
        fitted = any(e.attached and e.rank in ranks for e in self._lead.members.values())
        patient = ranks and outsider.new and runtime.now() < outsider.arrived + WORKER_SECONDS
        return outsider.server.kind != "founder" and (fitted or not patient)

    def _is_protected(self, each: Candidate) -> bool:
        return each.server.kind != "lent" or each.vitals.backed_up or bool(self._settings.folder)

    def _is_exposed(self, job: tuple[m.ServerId, ...]) -> bool:
        """Would the loss of one of its lent servers take tables that no checkpoint has?"""
        known = (self._pool.candidates.get(s.instance) for s in job if s.kind == "lent")
        unsaved = (
            self._settings.folder and self._lead.saves.tables < self._lead.catalog.count_ready()
        )
        return bool(unsaved and any(each and not each.vitals.backed_up for each in known))

    def _save_new_tables(self) -> None:
        now, tables = runtime.now(), self._lead.catalog.count_ready()
        if tables != self._tables:
            self._tables, self._next_save = tables, now + SAVE_SECONDS[0]
        elif now >= self._next_save and self._is_exposed(self._replica.standing.job):
            self._next_save = now + SAVE_SECONDS[1]
            self._ask_to_save()

    def _ask_to_save(self) -> None:
        if not self._lead.saves.attempt:
            self._lead.saves.ask()
            self._carry_out()

    async def _save_first(self) -> None:
        self._ask_to_save()
        async for _ in ticks(0.01):
            if not self._lead.saves.attempt:
                break
        if error := self._replica.standing.saving.error:
            raise CheckpointError(error)

    async def _move(self, proposal: Proposal) -> None:
        replica, pool = self._replica, self._pool
        old = replica.standing.job, replica.store.placement
        move = m.Move(runtime.current().random_id() | 1, *old, proposal.job, proposal.placement)
        coming = [e for e in pool.outsiders() if index_of(move.new_job, e.server.instance)]
        try:
            if coming and self._is_exposed(proposal.job):
                await self._save_first()
            pool.move = move.id
            with self._contacts() as contacts:
                outcome = await Mover(
                    move, self._lead.moves, replica, contacts, self._carry_out
                ).run()
        except ApsError as error:
            if not self._plan_less_for(error, proposal):
                self._note_failure(error, coming)
        else:
            self._note_success(proposal.cause, outcome, coming)
        finally:
            pool.move = 0

    def _plan_less_for(self, error: ApsError, proposal: Proposal) -> bool:
        """Did a server lack memory for its share, and is a smaller one worth trying?"""
        named = (s for s in proposal.job if str(place_of(s, self._settings).now[0]) == error.server)
        short = isinstance(error, LimitError) and next(named, None)
        if not (
            short and (each := self._pool.candidates.get(short.instance)) and each.fit > LEAST_FIT
        ):
            return False
        each.fit, self._next_try = each.fit * 0.8, runtime.now() + RETRY_SECONDS[0]
        return True

    def _note_success(self, cause: str, outcome: Outcome, coming: list[Candidate]) -> None:
        for each in coming:
            each.new, each.why, each.failures = False, "", 0
        self._pause, self._next_try = RETRY_SECONDS[0], runtime.now() + PERIOD
        self._moves.append((runtime.now(), cause, outcome))
        text = f"moved {decimal(outcome.bytes)} in {outcome.seconds:.2f} s, since {cause}"
        log.warning("%s", text)
        self._journal.note("move", text[0].upper() + text[1:])

    def _note_failure(self, error: ApsError, coming: list[Candidate]) -> None:
        log.warning("a move was given up, and the job goes on as it was: %s", error)
        self._journal.note("unmoved", f"A move was given up: {error}")
        self._next_try = runtime.now() + self._pause
        self._pause = min(2 * self._pause, RETRY_SECONDS[1])
        blamed = [each for each in coming if each.server.address == error.server]
        for each in blamed or (coming if isinstance(error, CheckpointError) else ()):
            each.set_aside(f"the move to it failed: {error}")
        if not blamed and not isinstance(error, UnavailableError | CheckpointError):
            self._refuse_drains(str(error))

    def _refuse_drains(self, why: str) -> None:
        for member in self._pool.members():
            if member and member.leaving:
                member.refused, member.why = member.vitals.leaving, why


def _lacks_a_link(candidates: list[Candidate]) -> bool:
    """Links count only where a server is lent, and the servers are on several machines."""
    lent = any(each.server.kind == "lent" for each in candidates)
    apart = len({each.vitals.machine for each in candidates}) > 1
    return lent and apart and not all(each.vitals.link.rate for each in candidates)


def _gist(error: ApsError) -> str:
    """Without its advice, which is for a client."""
    return str(error).partition(";")[0]
