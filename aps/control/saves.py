"""Checkpoints, one at a time: cut every table, have each shard write its file, and then commit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from aps.base.errors import CheckpointError
from aps.control.cuts import ALL, Asker, Cuts
from aps.protocol import messages as m

SAVER = 0  # in the place of a session, for the cut's asker
STALL_SECONDS = 120.0  # without progress; one fsync of a large file may take that long
ABSENT_SECONDS = 5.0  # without a shard's report, which is longer than a failover takes


@dataclass
class Attempt:
    askers: set[Asker] = field(default_factory=set)
    wishes: dict[m.Wish, int] = field(default_factory=dict)  # with the server that is to exit
    number: int = 0
    stage: str = "cutting"  # then writing, and committing
    reports: dict[int, m.SaveReport] = field(default_factory=dict)  # by server
    idle: float = 0.0
    tables: int = 0

    @property
    def final(self) -> bool:
        return bool(self.wishes)


class Saves:
    """The lead's end of saving: it takes each checkpoint through its stages, and answers askers.

    The `Lead` passes on requests, the shards' reports and the time. At most one attempt is under
    way, and whoever asks meanwhile shares the next. A checkpoint is reported saved only once every
    shard has committed it. `any_tables()` says whether there is anything to save.
    """

    def __init__(
        self,
        cuts: Cuts,
        decide: Callable[[m.Event], int],
        answer: Callable[[int, int, m.Message], None],
        any_tables: Callable[[], bool],
        every: float,
    ) -> None:
        self.made = 0
        self.tables = 0  # in the last checkpoint that this lead has saved
        self._every = every  # seconds, or 0 for no timer
        self.attempt: Attempt | None = None
        self._cuts, self._any_tables = cuts, any_tables
        self._decide, self._answer = decide, answer
        self._next: Attempt | None = None  # for those who asked after this one's cut had begun
        self._sealed: m.Saved | None = None
        self._wished: set[m.Wish] = set()
        self._silence: dict[int, float] = {}  # by server
        self._waited, self._unsaved = 0.0, False

    def ask(self, asker: Asker | None = None, wishes: dict[m.Wish, int] | None = None) -> None:
        if self.attempt and asker in self.attempt.askers:
            return
        self._next = self._next or Attempt()
        self._next.askers |= {asker} if asker else set()
        self._next.wishes |= wishes or {}
        self._begin()

    def keeping_exit(self) -> float:
        """For how long a cut has been sought that a final checkpoint is waiting for."""
        if not (attempt := self.attempt) or attempt.stage != "cutting":
            return 0.0
        return attempt.idle if attempt.final or (self._next and self._next.final) else 0.0

    def hold(self, cut: int, tables: Sequence[int], plans: Sequence[m.PlanState]) -> m.Hold:
        assert self.attempt
        self.attempt.tables = len(tables)
        return m.Hold(cut, tuple(tables), self.attempt.number, self.attempt.final, tuple(plans))

    def taken(self) -> None:
        assert self.attempt
        self.attempt.stage, self.attempt.idle = "writing", 0.0
        self._decide(m.WriteFile(self.attempt.number))

    def hear(self, following: m.Following) -> None:
        self._silence[following.instance] = 0.0
        if following.wish and following.wish not in self._wished:
            self._wished.add(following.wish)
            self.ask(wishes={following.wish: following.instance})
        attempt, report = self.attempt, following.save
        if not (attempt and report and report.number == attempt.number):
            return
        if report != attempt.reports.get(following.instance):
            attempt.reports[following.instance], attempt.idle = report, 0.0
        reports = attempt.reports.values()
        files = sorted((r.file for r in reports if r.file), key=lambda file: file.index)
        if report.error:
            self._finish(attempt, report.error)
        elif attempt.stage == "writing" and len(files) == self._cuts.servers:
            attempt.stage = "committing"
            self._commit(attempt, files)
        elif attempt.stage == "committing" and all(each.committed for each in reports):
            self._finish(attempt, None)

    def forget_wishes(self, server: int) -> None:
        """Its successor isn't exiting, and a final checkpoint would stop the job for good."""
        for attempt in filter(None, (self.attempt, self._next)):
            attempt.wishes = {wish: s for wish, s in attempt.wishes.items() if s != server}

    def forget_servers(self) -> None:
        """The job has moved, so some of them will never report again."""
        self._silence = {}

    def interrupt(self) -> None:
        """A shard has failed over, and its cut has been abandoned."""
        self._sealed = None
        if (attempt := self.attempt) and attempt.stage != "cutting":
            self.attempt, self._next = None, self._next or Attempt()
            self._next.askers |= attempt.askers
            self._next.wishes |= attempt.wishes
            self._begin()

    def tick(self, seconds: float, *, training: bool) -> None:
        self._silence = {server: quiet + seconds for server, quiet in self._silence.items()}
        self._waited += seconds
        self._unsaved |= training
        if attempt := self.attempt:
            attempt.idle += seconds
            unheard = len(self._silence) < self._cuts.servers and attempt.idle > ABSENT_SECONDS
            if unheard or max(self._silence.values(), default=0) > ABSENT_SECONDS:
                self._finish(attempt, "one of the job's servers doesn't answer the lead")
            elif attempt.idle > STALL_SECONDS:
                obstacle = self._cuts.waiting(SAVER) or "a disk that has stalled"
                self._finish(attempt, f"it waited {STALL_SECONDS:g} s for {obstacle}")
        elif self._every and self._waited >= self._every and self._unsaved and self._any_tables():
            self.ask()

    def _begin(self) -> None:
        if self.attempt or not (attempt := self._next):
            return
        self._next = None
        if self._sealed or not self._any_tables():
            self._tell(attempt, self._sealed.checkpoint if self._sealed else 0, None)
        else:
            self.attempt, self._unsaved = attempt, False
            attempt.number = self.made = self.made + 1
            self._cuts.ask(SAVER, attempt.number, ALL)

    def _commit(self, attempt: Attempt, files: Sequence[m.ShardFile]) -> None:
        cut = self._cuts.current
        assert cut
        flaws: dict[int, tuple[m.Flaw, ...]] = {}
        for found in cut.torn, *(report.flaws for report in attempt.reports.values()):
            for table, flaw in found.items():
                flaws[table] = tuple(sorted({*flaws.get(table, ()), flaw}))
        self._decide(m.Commit(attempt.number, cut.versions, tuple(files), flaws, cut.steps))

    def _finish(self, attempt: Attempt, error: str | None) -> None:
        self.attempt, self._waited = None, 0.0
        self.tables = self.tables if error else attempt.tables
        self._unsaved |= bool(error)
        saved = self._tell(attempt, attempt.number, error)
        if saved.final:
            self._sealed = saved  # its cut stays, so that no write is acknowledged and then lost
        else:
            self._cuts.release(SAVER)
        self._begin()

    def _tell(self, attempt: Attempt, number: int, error: str | None) -> m.Saved:
        final = bool(self._sealed or (attempt.final and number and not error))
        error = error and f"checkpoint {number} was not saved: {error}"
        self._decide(saved := m.Saved(number, error, final, tuple(w.id for w in attempt.wishes)))
        refusal = m.Refusal.of(CheckpointError(error or "the job has no tables to save yet"))
        for asker in attempt.askers:
            self._answer(*asker, saved if number and not error else refusal)
        return saved
