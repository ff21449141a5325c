"""Cuts, one at a time, each shared by all who had asked for that table when it began.

The lead has one series for snapshots and another for checkpoints and moves, so that no reader
holds those up.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from aps.protocol import messages as m
from aps.protocol.states import is_torn, least_steps

HOLD_SECONDS = 1.0  # without progress, while writers are held back
READ_SECONDS = 5.0  # without progress, while a snapshot is kept
PAUSES = 0.1, 4.0  # before trying again: the first, and the longest

UNEVEN = "a round that has closed on only some shards"
ALL, MOVE = 0, -1  # in the place of a table: every table, for a checkpoint or for a move

Asker = tuple[int, int]  # session, request


@dataclass
class CutProgress:
    number: int
    table: int
    askers: list[Asker]
    reports: dict[int, m.CutReport] = field(default_factory=dict)  # by server
    marking: bool = False
    versions: dict[int, int] = field(default_factory=dict)  # by table, once it is taken
    steps: dict[int, m.StepCounts] = field(default_factory=dict)  # by table
    torn: dict[int, m.Flaw] = field(default_factory=dict)  # by table
    taken: m.Taken | None = None
    idle: float = 0.0

    @property
    def awaited(self) -> set[int]:
        return {session for report in self.reports.values() for session in report.awaited}


@dataclass
class Retry:
    due: float
    pause: float
    obstacle: str
    stalled: set[int]  # the sessions whose writes were in the way


class Cuts:
    """One series of cuts, at the lead's end.

    The `Lead` and `Saves` ask for cuts, and the `Lead` passes on the shards' reports. At most one
    cut is under way. A cut that can't be taken is ended, and tried again after a pause.

    `settling(table)` says whether the table has workers, who will bring its shards to one round.
    `hold(cut, table)` gives the event that begins a cut.
    """

    def __init__(
        self,
        servers: int,
        decide: Callable[[m.Event], int],
        answer: Callable[[int, int, m.Message], None],
        settling: Callable[[int], bool],
        hold: Callable[[int, int], m.Hold],
        *,
        checkpoints: bool,
    ) -> None:
        self.servers, self._decide, self._answer = servers, decide, answer
        self.made = 0
        self._settling, self._hold, self._checkpoints = settling, hold, checkpoints
        self._asking: dict[Asker, int] = {}  # the table
        self._cut: CutProgress | None = None
        self._now = 0.0
        self.retries: dict[int, Retry] = {}  # by table

    @property
    def current(self) -> CutProgress | None:
        return self._cut

    def abandon(self, obstacle: str = "a server that has failed over") -> None:
        """A shard has lost its part of the cut."""
        if (cut := self._cut) and not cut.taken:
            self._retry(cut, obstacle)
        elif cut:
            self._end()

    def ask(self, session: int, request: int, table: int) -> None:
        if not self._cut or (session, request) not in self._cut.askers:
            self._asking[session, request] = table
            self._begin()
        elif self._cut.taken:
            self._answer(session, request, self._cut.taken)

    def release(self, session: int, number: int = 0) -> bool:
        """Forget the session's wishes. Return whether the cut of that number was still kept."""
        self._asking = {asker: t for asker, t in self._asking.items() if asker[0] != session}
        for retry in self.retries.values():
            retry.due = self._now if session in retry.stalled else retry.due
        if cut := self._cut:
            cut.askers = [asker for asker in cut.askers if asker[0] != session]
            if not cut.askers:
                self._end()
        return bool(cut and cut.number == number)

    def hear(self, server: int, report: m.CutReport) -> None:
        if not (cut := self._cut) or cut.number != report.cut:
            return
        if report != cut.reports.get(server):
            moved = server not in cut.reports or report.progress != cut.reports[server].progress
            cut.reports[server], cut.idle = report, 0.0 if moved else cut.idle
        reports = cut.reports.values()
        if not cut.marking and len(reports) == self.servers:
            cut.marking = True
            self._decide(m.MarkCut(_owed(reports), self._checkpoints))
        elif cut.marking and not cut.taken and all(report.marked for report in reports):
            states: dict[int, list[m.ShardState]] = {}
            for table, state in (pair for report in reports for pair in report.states.items()):
                states.setdefault(table, []).append(state)
            self._take(cut, states)

    def tick(self, seconds: float) -> None:
        self._now += seconds
        if cut := self._cut:
            cut.idle += seconds
            if cut.taken and not self._checkpoints and cut.idle > READ_SECONDS:
                self._end()
            elif not cut.taken and cut.idle > HOLD_SECONDS:
                self._retry(cut, "a write that has stalled part of the way")
        self._begin()

    def waiting(self, session: int) -> str | None:
        """What keeps the session from its snapshot."""
        tables = [table for asker, table in self._asking.items() if asker[0] == session]
        if (cut := self._cut) and not cut.taken and any(s == session for s, _ in cut.askers):
            tables.append(cut.table)
        for table in tables:
            return self.retries[table].obstacle if table in self.retries else "the cut before it"
        return None

    def _begin(self) -> None:
        if self._cut:
            return
        for table in self._asking.values():
            if table not in self.retries or self.retries[table].due <= self._now:
                askers = [asker for asker, wanted in self._asking.items() if wanted == table]
                self._asking = {a: t for a, t in self._asking.items() if t != table}
                self.made = self.made % 2**31 + 1
                self._cut = CutProgress(self.made, table, askers)
                self._decide(self._hold(self.made, table))
                return

    def _take(self, cut: CutProgress, states: dict[int, list[m.ShardState]]) -> None:
        uneven = [t for t, parts in states.items() if len({part.rounds for part in parts}) > 1]
        cut.torn = {
            table: "torn, and trained since" if all(part.pushed for part in parts) else "torn"
            for table, parts in states.items()
            if is_torn(parts)
        }
        # No whole send_param may ever come, so a checkpoint takes a torn table, and says so.
        if cut.torn and not self._checkpoints:
            self._retry(cut, "a whole send_param, since the last was cut short")
        elif any(map(self._settling, uneven)):
            self._retry(cut, UNEVEN)
        else:
            self.retries.pop(cut.table, None)
            cut.versions = {t: min(part.version for part in parts) for t, parts in states.items()}
            cut.steps = {t: least for t, parts in states.items() if (least := least_steps(parts))}
            versions = [part.version for parts in states.values() for part in parts]
            cut.taken, cut.idle = m.Taken(cut.number, min(versions, default=0), sum(versions)), 0.0
            for asker in cut.askers.copy():
                self._answer(*asker, cut.taken)

    def _retry(self, cut: CutProgress, obstacle: str) -> None:
        earlier = self.retries.get(cut.table)
        pause = min(2 * earlier.pause, PAUSES[1]) if earlier else PAUSES[0]
        self.retries[cut.table] = Retry(self._now + pause, pause, obstacle, cut.awaited)
        self._asking |= dict.fromkeys(cut.askers, cut.table)
        self._end()

    def _end(self) -> None:
        self._cut = None
        self._decide(m.Uncut(self._checkpoints))
        self._begin()


def _owed(reports: Collection[m.CutReport]) -> dict[int, dict[int, int]]:
    owed: dict[int, dict[int, int]] = {}
    for table, begun in (pair for report in reports for pair in report.begun.items()):
        latest = owed.setdefault(table, {})
        latest |= {session: max(latest.get(session, 0), last) for session, last in begun.items()}
    return owed
