"""The lead's task that gives shares to the servers that join, and takes them from those that go."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from aps.base import runtime
from aps.base.errors import ApsError, CheckpointError, LimitError, UnavailableError
from aps.base.loops import ticks
from aps.control.lead import Lead
from aps.protocol import messages as m
from aps.protocol.job import index_of
from aps.serverside.contacts import Contacts, place_of
from aps.serverside.journal import Journal
from aps.serverside.moves import links
from aps.serverside.moves.mover import Mover
from aps.serverside.moves.plans import Proposal, propose
from aps.serverside.moves.pool import Candidate, Pool
from aps.serverside.moves.protection import UNPROTECTED, Protection
from aps.serverside.replica import Replica
from aps.serverside.settings import Settings
from aps.store.cutover import job_bytes

log = logging.getLogger("aps")

PERIOD = 0.1
WORKER_SECONDS = 30.0  # for the workers that a server came with to show that they fit the job
RETRY_SECONDS = 0.5, 30.0  # after a move that failed: the first pause, and the longest
DRAIN_SECONDS = 10.0  # for which a drain waits out an absent server, or moves that fail
SETTLE_SECONDS = 2.0  # for workers to stop coming and going, before a move that only saves time
LEAST_MARGIN = 0.3


class Host(NamedTuple):
    """What the lead's own shard does for it in a move."""

    contacts: Callable[[], Contacts]
    tell_clients: Callable[[m.Message], None]
    on_verdict: Callable[[m.Verdict], None]
    on_loss: Callable[[str], None]


class Balancer:
    """The `Leader` runs it from when a server first offers itself, or asks to be drained.

    At most one move is under way. Every wish to be drained is either met or refused.
    """

    def __init__(
        self,
        lead: Lead,
        pool: Pool,
        replica: Replica,
        settings: Settings,
        journal: Journal,
        host: Host,
        carry_out: Callable[[], None],
    ) -> None:
        self._lead, self._pool, self._replica, self._settings = lead, pool, replica, settings
        self._journal, self._host, self._carry_out = journal, host, carry_out
        self._contacts = host.contacts
        saves = bool(settings.folder)
        self._protection = Protection(lead, pool, replica.standing, carry_out, saves)
        self._next_try, self._pause = 0.0, RETRY_SECONDS[0]
        self._size = -1, 0
        self._workers, self._settled = Counter[str](), 0.0
        self._gathered = runtime.now() + SETTLE_SECONDS

    async def run(self) -> None:
        pool, protection = self._pool, self._protection
        async for _ in ticks(PERIOD):
            protection.save_new_tables()
            await links.dial_newcomers(pool, self._contacts, self._host.tell_clients)
            wanted = [each for each in pool.outsiders() if each.dialled and protection.covers(each)]
            await links.measure(pool, wanted, self._contacts)
            if runtime.now() >= self._next_try and (proposal := self._propose()):
                await self._move(proposal)

    def _propose(self) -> Proposal | None:
        members = []
        for server, member in self._pool.members():
            if not (member and member.present):
                silent = UnavailableError(f"server {server.address} doesn't answer the lead")
                self._pool.refuse_drains(silent, DRAIN_SECONDS)
                for each in self._pool.outsiders():
                    each.why = (
                        str(silent) if runtime.now() > each.arrived + DRAIN_SECONDS else each.why
                    )
                return None
            members.append(member)
        outsiders = list(filter(self._is_eligible, self._pool.outsiders()))
        everybody = [*members, *outsiders]
        unmeasured = links.links_matter(everybody) and not all(
            e.vitals.link.rate for e in everybody
        )
        early = unmeasured or self._expects_more(outsiders)
        if self._settings.leaving() or (early and not self._pool.leavers()):
            return None
        workers = Counter(w.machine for group in self._lead.groups.values() for w in group.workers)
        if workers != self._workers:
            self._workers, self._settled = workers, runtime.now() + SETTLE_SECONDS
        job, placement = self._replica.standing.job, self._replica.store.placement
        try:
            proposal = propose(job, placement, members, outsiders, workers, self._job_bytes())
        except LimitError as error:
            self._pool.refuse_drains(error)
            return None
        return (
            None if proposal and proposal.optional and runtime.now() < self._settled else proposal
        )

    def _expects_more(self, eligible: list[Candidate]) -> bool:
        """Servers that come together wait a moment for each other, and share one move."""
        if not any(each.new and not each.why for each in eligible):
            self._gathered = runtime.now() + SETTLE_SECONDS
            return False
        others = (each for each in self._pool.outsiders() if each not in eligible)
        coming = any(each.present and each.new and not each.why for each in others)
        return coming and runtime.now() < self._gathered

    def _job_bytes(self) -> int:
        """It changes only by the lead's events, and a job may have very many tables."""
        if (event := self._replica.standing.applied) != self._size[0]:
            self._size = event, job_bytes(self._replica.store)
        return self._size[1]

    def _is_eligible(self, outsider: Candidate) -> bool:
        machines = {member.machine for member in self._lead.members.values() if member.present}
        reached = outsider.present and links.is_within_reach(outsider, machines)
        if not reached or outsider.vitals.leaving:
            return False
        if not self._protection.covers(outsider):
            outsider.why = UNPROTECTED
            return False
        ranks = outsider.vitals.ranks
        attached = any(e.attached and e.rank in ranks for e in self._lead.members.values())
        patient = ranks and outsider.new and runtime.now() < outsider.arrived + WORKER_SECONDS
        return outsider.server.kind != "founder" and (attached or not patient)

    async def _move(self, proposal: Proposal) -> None:
        replica, pool = self._replica, self._pool
        old = replica.standing.job, replica.store.placement
        move = m.Move(runtime.current().random_id() | 1, *old, proposal.job, proposal.placement)
        coming = [e for e in pool.outsiders() if index_of(move.new_job, e.server.instance)]
        try:
            if coming:
                await self._protection.save_before(proposal.job)
            pool.move = move.id
            with self._contacts() as contacts:
                mover = Mover(move, self._lead.moves, replica, contacts, self._carry_out)
                outcome = await mover.run()
        except ApsError as error:
            self._on_failure(error, self._blamed(error, move), coming)
        else:
            for each in coming:
                each.new, each.why, each.failures = False, "", 0
            self._pause, self._next_try = RETRY_SECONDS[0], runtime.now() + PERIOD
            log.warning("%s", self._journal.note_move(proposal.cause, *outcome))
        finally:
            pool.move = 0

    def _blamed(self, error: ApsError, move: m.Move) -> Candidate | None:
        for server in move.new_job:
            if str(place_of(server, self._settings).now[0]) == error.server:
                return self._pool.candidates.get(server.instance)
        return None

    def _on_failure(
        self, error: ApsError, blamed: Candidate | None, coming: list[Candidate]
    ) -> None:
        if isinstance(error, LimitError) and blamed and blamed.margin > LEAST_MARGIN:
            blamed.margin *= 0.8
            self._next_try = runtime.now() + RETRY_SECONDS[0]
            return
        log.warning("a move was given up, and the job goes on as it was: %s", error)
        self._journal.note("unmoved", f"A move was given up: {error}")
        self._next_try = runtime.now() + self._pause
        self._pause = min(2 * self._pause, RETRY_SECONDS[1])
        culprits = [each for each in coming if each is blamed or isinstance(error, CheckpointError)]
        for each in culprits:
            each.set_aside(f"the move to it failed: {error}")
        if not culprits:
            passing = isinstance(error, UnavailableError)
            self._pool.refuse_drains(error, DRAIN_SECONDS if passing else 0)
