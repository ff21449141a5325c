"""Who is in the job, and what happens next.

Requests, lost connections and the passing of time go in. Out come events, which every shard
must apply in order, and answers, which may be to requests made long before.
"""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from aps.base import limits
from aps.base.errors import ApsError, ProtocolError
from aps.control.catalog import Catalog
from aps.control.cuts import ALL, MOVE, UNEVEN, Cuts
from aps.control.group import Group, Member
from aps.control.moves import MOVER, Moves
from aps.control.saves import SAVER, Saves
from aps.control.waits import Waits
from aps.protocol import messages as m
from aps.protocol.job import evicted
from aps.protocol.reports import Stall
from aps.spec.consistency import Async
from aps.spec.placement import Placement

GRACE_SECONDS = 0.5  # for a lost connection to come back, before the others go on without it
LAST_CALL_SECONDS = 3.0  # for writes to end before a final checkpoint, or lose their sessions

Answer = tuple[int, int, m.Message]  # session, request (0 for a notice), body


class Lead:
    """The job's one decision maker. A server's `Leader` feeds it, and carries out the result.

    With `exit_when_done`, a worker that was evicted for a lost connection has `patience` seconds to
    join again, before the job counts as done without it.
    """

    def __init__(
        self,
        placement: Placement,
        *,
        exit_when_done: bool = False,
        patience: float = 0,
        save_every: float = 0,
        on_news: Callable[[str, Member, str], None] = lambda news, member, reason: None,
    ) -> None:
        self.members: dict[int, Member] = {}
        self.groups: dict[str, Group] = {}
        self._on_news = on_news
        self._events: list[m.Event] = []
        self._answers: list[Answer] = []
        self.decided = 0
        self.catalog = Catalog(placement, self._decide)
        cuts = partial(
            Cuts, placement.servers, self._decide, self._send, self._settling, self._hold
        )
        self.cuts, self.save_cuts = cuts(checkpoints=False), cuts(checkpoints=True)
        any_tables = self.catalog.any_ready
        self.saves = Saves(self.save_cuts, self._decide, self._send, any_tables, save_every)
        self.moves = Moves(self.catalog, self.cuts, self.save_cuts, self.saves, self._decide)
        self.returning: dict[tuple[str, int], float] = {}  # seconds left, by group and rank
        self._epochs: dict[int, int] = {}  # by server
        self._waits = Waits(self.members, self.groups)
        self._attaching: dict[tuple[int, int], m.Attach | m.Find] = {}  # by (session, request)
        self._exit_when_done, self._patience = exit_when_done, patience

    def take(self) -> tuple[list[m.Event], list[Answer]]:
        """What has been decided and answered since the last call."""
        taken = self._events, self._answers
        self._events, self._answers = [], []
        return taken

    def take_over(self) -> None:
        """Go on from where another lead stopped. Clients ask again whatever it hadn't answered."""
        self._decide(m.Thawed())
        self._decide(m.Uncut())
        self._decide(m.Uncut(checkpoint=True))

    def request(self, session: int, number: int, body: m.Message) -> None:
        try:
            answer = self._answer(session, number, body)
        except ApsError as error:
            answer = m.Refusal.of(error)
        if answer:
            self._answers.append((session, number, answer))

    def heartbeat(self, session: int) -> m.Status:
        if not (member := self.members.get(session)):
            return m.Status(member=False)
        return replace(self.groups[member.group].announced, waiting=self.waiting(member))

    def waiting(self, member: Member) -> str | None:
        """What `member` is waiting for, in words."""
        for (session, _), body in self._attaching.items():
            if session == member.session:
                name = body.name if isinstance(body, m.Find) else body.table.name
                entry = self.catalog.entries.get(name)
                initialiser = self.members.get(entry.initialiser or 0) if entry else None
                who = initialiser.name if initialiser else "a worker"
                first = None if entry else next(iter(self.catalog.entries), None)
                hint = f" (the job's first is {first!r})" if first else ""
                return f"for {who} to initialise table {name!r}{hint}"
        if obstacle := self.cuts.waiting(member.session):
            return f"to take a snapshot, for {obstacle}"
        return self._waits.of(member)

    def stalls(self) -> list[Stall]:
        return self._waits.stalls()

    def has_failed_over(self, report: m.Following) -> bool:
        """Is this the first report from a shard's new primary?"""
        return report.epoch > self._epochs.setdefault(report.instance, report.epoch)

    def hear(self, report: m.Following) -> None:
        """Take a shard's news, the lead's own included."""
        if self.has_failed_over(report):
            self._epochs[report.instance] = report.epoch
            self.saves.forget_wishes(report.instance)
            self.cuts.abandon()
            self.save_cuts.abandon()
            self.saves.interrupt()
        self._waits.hear(report.instance, report.hold_ups)
        if report.snapshot_cut:
            self.cuts.hear(report.instance, report.snapshot_cut)
        if report.checkpoint_cut:
            self.save_cuts.hear(report.instance, report.checkpoint_cut)
        self._clear_way_for_cuts()
        self.saves.hear(report)

    def connected(self, session: int) -> None:
        if member := self.members.get(session):
            member.disconnected = None
            if not member.present:
                member.present = True
                self._on_news("returned", member, "")
                self._regroup(self.groups[member.group])

    def disconnected(self, session: int) -> None:
        if member := self.members.get(session):
            member.disconnected = 0.0

    def tick(self, seconds: float) -> None:
        self.cuts.tick(seconds)
        self.save_cuts.tick(seconds)
        self.saves.tick(seconds, training=any(group.workers for group in self.groups.values()))
        for group in self.groups.values():
            for controller in group.controllers:
                controller.tick(seconds)
        for member in list(self.members.values()):
            if member.present and member.disconnected is not None:
                member.disconnected += seconds
                if member.disconnected > GRACE_SECONDS:
                    self._go_on_without(member)
        self._clear_way_for_cuts()
        if self.returning:
            self.returning = {who: t - seconds for who, t in self.returning.items() if t > seconds}
            self._exit_if_done()

    def end(self, session: int, reason: str, leave: m.Leave | None = None) -> None:
        """Evict the session, unless it has asked to `leave`."""
        if not (member := self.members.pop(session, None)):
            return
        if leave:
            self._on_news("failed" if leave.failure else "left", member, leave.failure or "")
        else:
            self._on_news("evicted", member, reason)
        refused = bool(leave and leave.refused)
        group = self.groups[member.group]
        group.remove(member, refused=refused)
        self._publish(group)  # first, or a cut that awaits it would be of a half-closed round
        self._decide(m.Ended(session, reason))
        self._attaching = {key: t for key, t in self._attaching.items() if key[0] != session}
        self.catalog.forget(session)
        self.cuts.release(session)
        self.save_cuts.release(session)
        self._retry_attaching()
        self._regroup(group)
        if not (group.members or group.missing or self.catalog.has_tables(group.name)):
            del self.groups[group.name]
        if member.rank is not None and not refused:
            self._exit_if_done()

    def _answer(self, session: int, number: int, body: m.Message) -> m.Message | None:
        """The answer to a request, or None if it has to wait."""
        member = self.members.get(session)
        match body:
            case m.Join():
                return self._joined(member or self._admit(session, body))
            case m.Save():
                self.saves.ask((session, number))
                return None
            case m.Leave():
                self.end(session, "it left", body)
                return m.Done(self.decided)
            case _ if not member:
                raise evicted()
            case m.Attach() | m.Find():
                return self._attach(member, number, body)
            case m.TakeSnapshot():
                if self.catalog.entry(body.table).initialiser:
                    raise ProtocolError(f"table number {body.table} has no values yet")
                self.cuts.ask(session, number, body.table)
                return None
            case m.Release():
                return m.Released(self.cuts.release(session, body.cut))
            case _ if member.rank is None:
                raise ProtocolError(f"a reader can't send {type(body).__name__}")
        return self._answer_worker(member, number, body)

    def _answer_worker(self, member: Member, number: int, body: m.Message) -> m.Message | None:
        session, group = member.session, self.groups[member.group]
        match body:
            case m.Initialised():
                event = self.catalog.initialised(session, body)
                self._retry_attaching()
                return m.Done(event)
            case m.Configure() | m.Default() | m.Equip() | m.ClearState():
                if number > member.configured:  # a repeat must not undo a later change
                    member.configured = number
                    self._change(group, body)
                return m.Done(self.decided)
            case m.Barrier() if body.number <= group.barriers:
                return m.Done(self._roster_event(group))
            case m.Barrier():
                member.barrier = group.barriers + 1
                group.waiting.add((session, number))
                self._regroup(group)
                return None
            case m.Consult():
                told = group.controller(body.plan).consult(session, number, body)
                self._regroup(group)
                if told and body.wish == "next":  # a repeat, from a worker that may have rested
                    return replace(told, event=self._roster_event(group))
                return told
        raise ProtocolError(f"{type(body).__name__} is no request")

    def _admit(self, session: int, join: m.Join) -> Member:
        limits.at_most(len(self.members) + 1, limits.SESSIONS, "clients", "use fewer")
        group = self.groups.setdefault(join.group, Group(join.group))
        group.require(join.consistency)
        member = Member(session, join.name, group.name, 0, machine=join.machine)
        for old in group.members.values():
            # A restart can be quicker than the grace that a lost connection has.
            restarted = old.disconnected is not None and old.rank == join.rank is not None
            if old.session == join.replaces or (restarted and not join.readonly):
                old.present = False  # frees its rank
        group.members[session] = self.members[session] = member
        member.admitted = self._decide(m.Admitted(session, join.readonly))
        if not join.readonly:
            group.add_worker(member, join.rank, join.workers)
            group.adopt(join.consistency)
            self.returning.pop((group.name, member.rank or 0), None)
        # Only now, so that neither the group nor the job looks finished in between.
        self.end(join.replaces, "it joined again")
        for other in list(group.members.values()):
            if other.rank == member.rank is not None and not other.present:
                self.end(other.session, "its connection was lost, and another took its rank")
        self._on_news("joined", member, "")
        self._regroup(group)
        return member

    def _joined(self, member: Member) -> m.Joined:
        group = self.groups[member.group]
        return m.Joined(
            event=max(member.admitted, self._roster_event(group)),
            rank=member.rank,
            workers=group.size,
            barriers=member.barrier,
            consistency=group.consistency,
            paced=group.paced,
            gathered=not group.missing,
        )

    def _roster_event(self, group: Group) -> int:
        """What a worker must see on every shard before its next round, if it has rounds."""
        return self.decided if group.paced else 0

    def _attach(self, member: Member, number: int, body: m.Attach | m.Find) -> m.Message | None:
        group, reader = self.groups[member.group], member.rank is None
        if isinstance(body, m.Find):
            answer = self.catalog.find(body)
        else:
            if not reader:
                group.adopt(Async())
            table = body.table.within(group.name, group.consistency)
            answer = self.catalog.attach(member.session, table, readonly=reader)
        if not answer:
            self._attaching[member.session, number] = body
        member.attached |= isinstance(answer, m.Attached)
        return answer

    def _change(self, group: Group, change: m.Change) -> None:
        if not isinstance(change, m.Default):
            self.catalog.entry(change.table)
        if isinstance(change, m.Equip) and change.use == "average":
            group.paced = True
            self._publish(group)
        self._decide(change)

    def _go_on_without(self, member: Member) -> None:
        if self.catalog.unfinished(member.session):
            self._evict_lost(member, "while it initialised a table")
        elif self.groups[member.group].paced and member.rank is not None:
            self._evict_lost(member, "and the rounds went on without it")
        else:
            member.present = False
            self._on_news("lost", member, "")
            self.groups[member.group].dismiss(member)
            self.cuts.release(member.session)
            self._regroup(self.groups[member.group])

    def _evict_lost(self, member: Member, circumstance: str) -> None:
        if self._exit_when_done and member.rank is not None:
            self.returning[member.group, member.rank] = self._patience
        self.end(member.session, f"its connection was lost, {circumstance}")

    def _clear_way_for_cuts(self) -> None:
        """Evict those whose half-made writes would keep a snapshot or a checkpoint waiting."""
        for cuts in self.cuts, self.save_cuts:
            for session in sorted(cuts.current.awaited) if cuts.current else ():
                if (member := self.members.get(session)) and not member.present:
                    self._evict_lost(member, "and its write held up a snapshot or a checkpoint")
        retry = self.save_cuts.retries.get(ALL)
        if retry and self.saves.keeping_exit() > LAST_CALL_SECONDS:
            for session in sorted(self.members if retry.obstacle == UNEVEN else retry.stalled):
                self.end(session, "the job is stopping, and a write held up its checkpoint")

    def _retry_attaching(self) -> None:
        attaching, self._attaching = self._attaching, {}
        for (session, number), body in attaching.items():
            self.request(session, number, body)

    def _regroup(self, group: Group) -> None:
        """Tell members and shards what has changed, and let go whoever need wait no longer."""
        standing = m.Status(workers=group.size, gathered=not group.missing)
        if standing != group.announced:
            group.announced = standing
            self._answers += [(session, 0, standing) for session in group.members]
        working = set(group.published.working if group.published else group.members)
        orders = group.orders()
        self._publish(group)  # with everyone at the barrier, this closes their last round
        released = group.release()
        self._publish(group)
        event = self._roster_event(group)
        self._answers += [(session, number, m.Done(event)) for session, number in sorted(released)]
        for session, number, told in orders:
            self._send(session, number, told if session in working else replace(told, event=event))

    def _publish(self, group: Group) -> None:
        if group.paced and (roster := group.roster) != group.published:
            group.published = roster
            self._decide(roster)

    def _hold(self, cut: int, table: int) -> m.Hold:
        if table == MOVE:
            return self.moves.hold(cut)
        if table != ALL:
            return m.Hold(cut, (table,))
        plans = [c.saved(group.name) for group in self.groups.values() for c in group.controllers]
        return self.saves.hold(cut, self.catalog.ready, plans)

    def _settling(self, table: int) -> bool:
        group = self.groups.get(self.catalog.entry(table).table.group)
        return bool(group and group.published and group.published.working)

    def _exit_if_done(self) -> None:
        workers = self.returning or any(each.rank is not None for each in self.members.values())
        missing = any(group.missing for group in self.groups.values())
        if self._exit_when_done and not workers and not missing:
            self._decide(m.Stopped())

    def _send(self, session: int, number: int, body: m.Message) -> None:
        if session == SAVER and isinstance(body, m.Taken):
            self.saves.taken()
        elif session != MOVER:
            self._answers.append((session, number, body))

    def _decide(self, event: m.Event) -> int:
        self._events.append(event)
        self.decided += 1
        return self.decided
