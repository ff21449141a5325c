"""Who is in the job, and what happens next.

Requests, lost connections and the passing of time go in. Out come events, which every shard
must apply in order, and answers, which may be to requests made long before.
"""

from aps import limits
from aps.control.catalog import Catalog
from aps.control.group import Group, Member
from aps.errors import ApsError, ProtocolError
from aps.protocol import messages as m
from aps.protocol.job import evicted

GRACE_SECONDS = 0.5  # for a lost connection to come back, before the others go on without it

Answer = tuple[int, int, m.Message]  # session, request (0 for a notice), body


class Lead:
    def __init__(self, *, exit_when_done: bool = False) -> None:
        self.members: dict[int, Member] = {}
        self._events: list[m.Event] = []
        self._answers: list[Answer] = []
        self._decided = 0
        self._groups: dict[str, Group] = {}
        self._catalog = Catalog(self._decide)
        self._attaching: dict[tuple[int, int], m.Table] = {}  # by (session, request)
        self._exit_when_done = exit_when_done

    def take(self) -> tuple[list[m.Event], list[Answer]]:
        """What has been decided and answered since the last call."""
        taken = self._events, self._answers
        self._events, self._answers = [], []
        return taken

    def request(self, session: int, number: int, body: m.Message) -> None:
        try:
            answer = self._answer(session, number, body)
        except ApsError as error:
            answer = m.Refusal.of(error)
        if answer:
            self._answers.append((session, number, answer))

    def heartbeat(self, session: int, metrics: dict[str, float]) -> m.Standing:
        if not (member := self.members.get(session)):
            return m.Standing(member=False)
        if len(member.metrics.keys() | metrics.keys()) <= limits.METRICS:
            member.metrics |= metrics
        return self._standing(member)

    def connected(self, session: int) -> None:
        if member := self.members.get(session):
            member.disconnected = None
            if not member.present:
                member.present = True
                self._regroup(member.group)

    def disconnected(self, session: int) -> None:
        if member := self.members.get(session):
            member.disconnected = 0.0

    def tick(self, seconds: float) -> None:
        for member in list(self.members.values()):
            if member.present and member.disconnected is not None:
                member.disconnected += seconds
                if member.disconnected > GRACE_SECONDS:
                    self._go_on_without(member)

    def end(self, session: int, reason: str) -> None:
        if not (member := self.members.pop(session, None)):
            return
        self._decide(m.Ended(session, reason))
        self._attaching = {key: t for key, t in self._attaching.items() if key[0] != session}
        self._catalog.forget(session)
        self._retry_attaching()
        group = member.group
        group.remove(member)
        self._regroup(group)
        if not group.members and not group.missing:
            del self._groups[group.name]
        if self._exit_when_done and member.rank is not None and self._done():
            self._decide(m.Stopped())

    def _answer(self, session: int, number: int, body: m.Message) -> m.Message | None:
        """The answer to a request, or None if it has to wait."""
        member = self.members.get(session)
        match body:
            case m.Join():
                member = member or self._admit(session, body)
                return m.Joined(member.admitted, member.rank, member.group.size, member.barrier)
            case m.Describe():
                return self._describe()
            case m.Leave():
                self.end(session, "it left")
                return m.Done(self._decided)
            case _ if not member:
                raise evicted()
            case m.Attach():
                attached = self._catalog.attach(session, body.table, readonly=member.rank is None)
                if not attached:
                    self._attaching[session, number] = body.table
                return attached
            case _ if member.rank is None:
                raise ProtocolError(f"a reader can't send {type(body).__name__}")
            case m.Initialised():
                event = self._catalog.initialised(session, body.table)
                self._retry_attaching()
                return m.Done(event)
            case m.Configure():
                if number > member.configured:  # a repeat must not undo a later change
                    self._catalog.entry(body.table)
                    member.configured = number
                    self._decide(body)
                return m.Done(self._decided)
            case m.Barrier() if body.number <= member.group.barriers:
                return m.Done()
            case m.Barrier():
                member.barrier = member.group.barriers + 1
                member.group.waiting.add((session, number))
                self._release(member.group)
                return None
        raise ProtocolError(f"{type(body).__name__} is no request")

    def _admit(self, session: int, join: m.Join) -> Member:
        limits.at_most(len(self.members) + 1, limits.SESSIONS, "clients", "use fewer")
        group = self._groups.setdefault(join.group, Group(join.group))
        member = Member(session, join.name, group, 0)
        if old := self.members.get(join.replaces):
            old.present = False  # frees its rank
        group.members[session] = self.members[session] = member
        if not join.readonly:
            group.add_worker(member, join.rank, join.workers)
        # Only now, so that neither the group nor the job looks finished in between.
        self.end(join.replaces, "it joined again")
        member.admitted = self._decide(m.Admitted(session, join.readonly))
        self._regroup(group)
        return member

    def _go_on_without(self, member: Member) -> None:
        if self._catalog.unfinished(member.session):
            self.end(member.session, "its connection was lost while it initialised a table")
        else:
            member.present = False
            self._regroup(member.group)

    def _retry_attaching(self) -> None:
        attaching, self._attaching = self._attaching, {}
        for (session, number), table in attaching.items():
            self.request(session, number, m.Attach(table))

    def _regroup(self, group: Group) -> None:
        if group.size != group.announced:
            group.announced = size = group.size
            self._answers += [(session, 0, m.Standing(workers=size)) for session in group.members]
        self._release(group)

    def _release(self, group: Group) -> None:
        self._answers += [
            (session, number, m.Done()) for session, number in sorted(group.release())
        ]

    def _done(self) -> bool:
        workers = any(member.rank is not None for member in self.members.values())
        return not workers and not any(group.missing for group in self._groups.values())

    def _standing(self, member: Member) -> m.Standing:
        return m.Standing(workers=member.group.announced, waiting=self._waiting(member))

    def _waiting(self, member: Member) -> str | None:
        """What `member` is waiting for, in words."""
        if member.barrier > member.group.barriers:
            laggards = member.group.laggards()
            more = f" and {len(laggards) - 5} more" if len(laggards) > 5 else ""
            return f"at a barrier for {', '.join(laggards[:5])}{more}"
        for (session, _), table in self._attaching.items():
            if session == member.session:
                entry = self._catalog.entries.get(table.name)
                initialiser = self.members.get(entry.initialiser or 0) if entry else None
                who = initialiser.name if initialiser else "a worker"
                return f"for {who} to initialise table {table.name!r}"
        return None

    def _describe(self) -> m.Description:
        members = [
            m.Member(x.name, x.group.name, x.rank, x.present, self._waiting(x), x.metrics)
            for x in self.members.values()
        ]
        return m.Description(members, list(self._catalog.entries))

    def _decide(self, event: m.Event) -> int:
        self._events.append(event)
        self._decided += 1
        return self._decided
