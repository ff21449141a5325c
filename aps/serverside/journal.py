"""What the lead remembers for those who watch: heartbeats, departures and a journal.

None of it affects a decision, so it is kept out of the lead's state machine, and may read a clock.
"""

import itertools
from collections import Counter, deque
from collections.abc import Collection

from msgspec.structs import replace
from rich.filesize import decimal

from aps.base import limits, runtime
from aps.base.stats import bucket
from aps.control.group import Member
from aps.control.lead import Lead
from aps.protocol import messages as m
from aps.protocol import reports

WATCHED_SECONDS = 5.0  # since a dashboard's last survey, before its URL is forgotten
REFUSAL_SECONDS = 10.0  # between entries, so that a run of NaN leaves room for other news
EARLIER_SECONDS = 10.0
NEWS: dict[str, tuple[reports.State, str, str]] = {  # the state, the entry's kind, and its verb
    "joined": ("present", "join", "joined"),
    "returned": ("present", "join", "is back"),
    "lost": ("lost", "death", "lost its connection, and has probably died"),
    "left": ("left", "leave", "left"),
    "failed": ("failed", "death", "failed"),
    "evicted": ("dead", "death", "was evicted"),
}


class Journal:
    """The job's clients, stalls and recent news, as a survey shows them.

    The `Leader` tells it what happens, and reads it for each survey. It keeps a bounded number of
    entries and of departed workers. It is not sent to the backup, so a failover empties it.
    """

    def __init__(self) -> None:
        self._clients: dict[int, reports.SessionReport] = {}  # by session
        self._heard: dict[int, float] = {}
        self._departed: dict[int, None] = {}  # oldest first
        self._journal: deque[tuple[int, float, str, str]] = deque(maxlen=limits.EVENTS_SHOWN)
        self._numbers = itertools.count(
            runtime.current().random_id() % 2**30 << reports.JOURNAL_BITS
        )
        self._saved = 0
        self._moves: deque[tuple[float, reports.MoveReport]] = deque(maxlen=limits.MOVES_SHOWN)
        self._latencies = Counter[int]()
        self._refused, self._refusal_due = 0, 0.0
        self._stalled: dict[tuple[str, str, int], float] = {}  # since when
        self._dashboard: tuple[str | None, float] = None, 0.0

    def note(self, kind: str, text: str) -> None:
        self._journal.append((next(self._numbers), runtime.now(), kind, text))

    def enrol_all(self, lead: Lead) -> None:
        for member in lead.members.values():
            self._enrol(member).state = "present" if member.present else "lost"

    def note_move(self, cause: str, size: int, seconds: float, held: float) -> str:
        """Returns it in words."""
        self._moves.append((runtime.now(), reports.MoveReport(0, cause, size, seconds, held)))
        text = f"{decimal(size)} in {seconds:.2f} s, since {cause}"
        self.note("move", f"Moved {text}")
        return f"moved {text}"

    def note_dismissal(self, ranks: Collection[int]) -> None:
        for client in self._clients.values():
            if client.rank in ranks and client.state == "dead":
                client.state = "left"

    def note_failover(self, shard: int) -> None:
        self.note("failover", f"Shard {shard} failed over to its backup")

    def on_news(self, news: str, member: Member, reason: str) -> None:
        client = self._clients.get(member.session) or self._enrol(member)
        known_lost = client.state == "lost" and news == "evicted"
        client.state, kind, verb = NEWS[news]
        if member.rank is not None and not known_lost:
            because = f": {reason}" if reason else ""
            self.note(kind, f"Worker {member.rank} ({member.name}) {verb}{because}")
        if client.state in ("left", "failed", "dead"):
            self._depart(client)
        else:  # a request to join may come again after an eviction
            self._departed.pop(client.session, None)

    def hear(self, session: int, beat: m.Heartbeat) -> None:
        if not (client := self._clients.get(session)):
            return
        self._heard[session] = runtime.now()
        if len(client.metrics.keys() | beat.metrics.keys()) <= limits.METRICS:
            client.metrics |= beat.metrics
        if beat.effort.refused > client.effort.refused:
            self._refusal(client, beat.effort.refused - client.effort.refused)
        client.effort, (_, recent) = beat.effort, client.earlier
        if beat.effort.elapsed > recent.elapsed + EARLIER_SECONDS:
            client.earlier = recent, beat.effort
        for microseconds, count in beat.latencies.items():
            self._latencies[bucket(microseconds)] += count

    def on_event(self, event: m.Event) -> None:
        if isinstance(event, m.Configure):
            changes = ", ".join(f"{name}={value}" for name, value in event.hyper.items())
            self.note("change", f"Tensors {event.pattern!r} were configured: {changes:.200}")
        elif isinstance(event, m.ClearState):
            self.note("change", "An optimizer's state was reset")
        elif isinstance(event, m.Saved) and event.error:
            self.note("unsaved", event.error[0].upper() + event.error[1:])
        elif isinstance(event, m.Saved) and event.checkpoint > self._saved:
            self._saved = event.checkpoint
            self.note("checkpoint", f"Checkpoint {event.checkpoint} was saved")

    def tick(self, lead: Lead) -> None:
        keys, now = [(s.group, s.kind, s.number) for s in lead.stalls()], runtime.now()
        self._stalled = {key: self._stalled.get(key, now) for key in keys}

    def read(self, lead: Lead, survey: m.Survey) -> reports.JobReport:
        now = runtime.now()
        if survey.dashboard:
            self._dashboard = survey.dashboard, now
        for session, client in self._clients.items():
            member = lead.members.get(session)
            client.waiting = lead.waiting(member) if member else None
            client.silence = now - self._heard[session]
        stalls = [
            replace(s, seconds=now - self._stalled.get((s.group, s.kind, s.number), now))
            for s in lead.stalls()
        ]
        journal = [
            reports.JournalEntry(number, now - when, kind, text)
            for number, when, kind, text in self._journal
            if reports.is_after(number, survey.after)
        ]
        url, seen = self._dashboard
        return reports.JobReport(
            list(self._clients.values()),
            [group.report() for group in lead.groups.values()],
            stalls,
            journal,
            self._latencies,
            self._refused,
            url if now - seen < WATCHED_SECONDS else None,
            moves=[replace(move, age=now - when) for when, move in self._moves],
        )

    def _refusal(self, client: reports.SessionReport, count: int) -> None:
        self._refused += count
        if (now := runtime.now()) >= self._refusal_due:
            self._refusal_due = now + REFUSAL_SECONDS
            self.note(
                "refusal", f"Worker {client.rank} ({client.name}) had NaN or infinity refused"
            )

    def _enrol(self, member: Member) -> reports.SessionReport:
        client = reports.SessionReport(member.session, member.name, member.group, member.rank)
        for session in list(self._departed):
            if (self._clients[session].group, self._clients[session].rank) == _place(client):
                self._forget(session)
        self._clients[member.session], self._heard[member.session] = client, runtime.now()
        return client

    def _depart(self, client: reports.SessionReport) -> None:
        """A worker stays in view until another takes its rank."""
        self._departed[client.session] = None
        others = (each for each in self._clients.values() if each is not client)
        if client.rank is None or _place(client) in map(_place, others):
            self._forget(client.session)
        elif len(self._departed) > limits.DEPARTED_SHOWN:
            self._forget(next(iter(self._departed)))

    def _forget(self, session: int) -> None:
        del self._departed[session], self._clients[session], self._heard[session]


def _place(client: reports.SessionReport) -> tuple[str, int | None]:
    return client.group, client.rank
