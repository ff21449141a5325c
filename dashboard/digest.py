"""From the servers' totals to a snapshot's rates. It has no I/O, and remembers what it needs."""

import itertools
import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence

from aps.base.errors import AuthError, StoppedError
from aps.base.stats import Histogram, quantile
from aps.dashboard import snapshot as s
from aps.dashboard.pace import Pace
from aps.dashboard.probe import Reading
from aps.protocol import reports
from aps.spec.consistency import Async, Bounded, Consistency, Sync

SILENT_SECONDS = 3.0  # without a heartbeat, of which there are two a second
LOAD_SURVEYS = 10
STALENESS_SURVEYS = 20  # in which there were writes
EVENTS = 100
ATTENTION = ("lost", "dead", "failed", "silent")  # these come first


class Digest:
    """Turns each survey's readings into a `Snapshot`, by comparing them with earlier readings.

    A `Watcher` calls `add` once for each survey. The rates start afresh with each new job.
    """

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._events: deque[s.Event] = deque(maxlen=EVENTS)
        self._states: dict[str, str] = {}  # by address
        self._job = 0
        self._forget_job()

    def add(self, readings: Sequence[Reading], now: float) -> s.Snapshot:
        self._now = now
        self._notice_new_job(readings)
        lead = next((r.report.lead for r in readings if r.report and r.report.lead), None)
        if lead and lead is not self._lead:
            self._hear_lead(lead)
        servers = [self._server(reading) for reading in readings]
        shards = [reading.report.shard if reading.report else None for reading in readings]
        known = [shard for shard in shards if shard]
        workers = self._workers(known)
        unheard = servers and servers[0].state != "up"  # only the lead hears workers
        for worker in workers if unheard else ():
            worker.state = "unknown" if worker.live else worker.state
        clients = self._lead.clients if self._lead else []
        return s.Snapshot(
            time=now,
            job=f"{self._job:016x}" if self._job else None,
            address=",".join(reading.address for reading in readings),
            metrics=_means(
                [w for w in workers if w.live] or [w for w in workers if w.state == "left"]
            ),
            rates=self._rates(readings),
            refused=self._lead.refused if self._lead else 0,
            groups=self._groups(known),
            workers=workers,
            readers=[c.name for c in clients if c.rank is None and c.state == "present"],
            servers=servers,
            offers=self._offers(readings),
            moves=self._moves(),
            table_count=max((shard.table_count for shard in known), default=0),
            tables=_tables(shards),
            overflows=_overflows(known),
            checkpoint=_checkpoint(readings),
            events=list(self._events),
            dashboard=self._lead.dashboard if self._lead else None,
        )

    def _forget_job(self) -> None:
        self._lead: reports.JobReport | None = None
        self._lead_time = 0.0  # when that arrived
        self._entry = 0  # the last of its journal
        self._latencies: Histogram = {}  # since the last snapshot
        self._shards = defaultdict[tuple[int, int], deque[reports.ShardReport]](
            lambda: deque(maxlen=LOAD_SURVEYS)
        )
        self._paces: dict[int, Pace] = {}
        self._written: dict[str, Histogram] = {}  # by group, in all
        self._staleness = defaultdict[str, deque[Histogram]](
            lambda: deque(maxlen=STALENESS_SURVEYS)
        )

    def _notice_new_job(self, readings: Sequence[Reading]) -> None:
        """Once none of a job's servers is left, others at their addresses may begin another."""
        jobs = [r.report.identity for r in readings if r.report]
        if jobs and self._job not in filter(None, jobs):
            if self._job:
                self._note("job", "The servers have restarted")
                self._forget_job()
            self._job = max(jobs)

    def _hear_lead(self, lead: reports.JobReport) -> None:
        for entry in lead.journal:
            if reports.is_after(entry.number, self._entry):
                self._entry = entry.number
                self._note(entry.kind, entry.text, entry.age)
        if self._lead:
            self._latencies = Counter(lead.latencies) - Counter(self._lead.latencies)
        self._lead, self._lead_time = lead, self._now

    def _server(self, reading: Reading) -> s.Server:
        server, report = s.Server(address=reading.address, state="up"), reading.report
        if reading.error or not report:
            server.state = "stopped" if isinstance(reading.error, StoppedError) else "unreachable"
            server.state = "refused" if isinstance(reading.error, AuthError) else server.state
            server.error = str(reading.error or "it has yet to answer")
        elif self._job and self._lead and not report.job:
            server.state = "restarted"
        if report:
            shard, recent = report.shard, self._shards[report.instance, report.epoch]
            if recent and shard.received < recent[-1].received:  # it went back to a checkpoint
                recent.clear()
            if not recent or shard is not recent[-1]:
                recent.append(shard)
            server.device, server.received, server.sent = shard.device, shard.received, shard.sent
            server.backup_progress = report.backup
            for held in self._lead.shares if self._lead and report.job else ():
                if held.instance == report.instance:
                    server.share, server.link, server.lent = held.share, held.link, held.lent
            server.memory, server.max_memory = shard.memory, shard.max_memory
            if server.state == "up" and len(recent) > 1:
                # The median, so that compiling a kernel doesn't look like overload.
                pairs = itertools.pairwise(recent)
                loads = [(b.busy - a.busy) / (b.clock - a.clock) for a, b in pairs]
                server.load = min(statistics.median_low(loads), 1.0)
            if self._states.setdefault(server.address, "up") != server.state:
                self._states[server.address] = server.state
                self._note(*_server_news(server))
        return server

    def _offers(self, readings: Sequence[Reading]) -> list[s.Offer]:
        shares = self._lead.shares if self._lead else []
        job = next((r.report.job for r in readings if r.report and r.report.lead), shares)
        return [s.Offer(each.address, each.link, each.why or None) for each in shares[len(job) :]]

    def _moves(self) -> list[s.Move]:
        return [
            s.Move(self._lead_time - move.age, move.cause, move.bytes, move.seconds, move.held)
            for move in (self._lead.moves if self._lead else ())
        ]

    def _rates(self, readings: Sequence[Reading]) -> s.Rates:
        rates, updates = s.Rates(), dict[str, float]()
        for report in (reading.report for reading in readings if not reading.error):
            if report and len(recent := self._shards[report.instance, report.epoch]) > 1:
                old, new = recent[-2], recent[-1]
                seconds = new.clock - old.clock
                rates.received = (rates.received or 0) + (new.received - old.received) / seconds
                rates.sent = (rates.sent or 0) + (new.sent - old.sent) / seconds
                for name, group in new.groups.items():
                    before = old.groups[name].version if name in old.groups else 0
                    updates[name] = max(updates.get(name, 0), (group.version - before) / seconds)
                rates.updates = sum(updates.values())
        latencies, self._latencies = self._latencies, {}
        if latencies:
            rates.latency_median = (quantile(latencies, 0.5) or 0) / 1e6
            rates.latency_p99 = (quantile(latencies, 0.99) or 0) / 1e6
        return rates

    def _workers(self, shards: Sequence[reports.ShardReport]) -> list[s.Worker]:
        workers, paces = [], {}
        for client in self._lead.clients if self._lead else ():
            if client.rank is None:
                continue
            session = client.session
            groups = [
                shard.groups[client.group] for shard in shards if client.group in shard.groups
            ]
            worker = s.Worker(
                name=client.name,
                group=client.group,
                rank=client.rank,
                state=client.state if client.state != "present" else "working",
                waiting=client.waiting,
                steps=client.effort.steps,
                lag=max((g.lags[session] for g in groups if session in g.lags), default=None),
                last_heartbeat=self._lead_time - client.silence,
                refused=client.effort.refused,
                metrics=dict(client.metrics),
            )
            if worker.live and client.silence > SILENT_SECONDS:
                worker.state = "silent"
            elif worker.live and client.waiting:
                worker.state = "waiting"
            held = max(
                (each.blocked[session] for each in shards if session in each.blocked), default=None
            )
            pace = paces[session] = self._paces.get(session) or Pace(
                client.earlier[0], client.effort, held or 0
            )
            pace.add(client.effort, held)
            pace.describe(worker)
            workers.append(worker)
        self._paces = paces
        return sorted(workers, key=_slowest_first)

    def _groups(self, shards: Sequence[reports.ShardReport]) -> list[s.Group]:
        if not (lead := self._lead):
            return []
        ranks, groups = {client.session: client.rank for client in lead.clients}, []
        for group in lead.groups:
            parts = [shard.groups[group.name] for shard in shards if group.name in shard.groups]
            stalls = [
                s.HoldUp(x.kind, x.number, sorted(ranks.get(n) or 0 for n in x.laggards), x.seconds)
                for x in lead.stalls
                if x.group == group.name
            ]
            most = max(parts, key=lambda part: part.version, default=None)
            groups.append(
                s.Group(
                    name=group.name,
                    consistency=_mode(group.consistency),
                    workers=group.workers,
                    missing=group.missing,
                    updates=most.version if most else 0,
                    lr=most.lr if most else None,
                    staleness=self._recent_staleness(group.name, parts),
                    staleness_bound=_bound(group),
                    plan=_plan(group.progress),
                    hold_up=max(stalls, key=lambda stall: stall.seconds, default=None),
                )
            )
        return groups

    def _recent_staleness(self, name: str, parts: Sequence[reports.Activity]) -> dict[int, int]:
        """One shard's, since each sees the same writes."""
        written = Counter(parts[0].staleness if parts else {})
        if fresh := written - Counter(self._written.get(name, {})):
            self._staleness[name].append(fresh)
        self._written[name] = written
        return dict(sorted(sum(map(Counter, self._staleness[name]), Counter[int]()).items()))

    def _note(self, kind: str, text: str, age: float = 0.0) -> None:
        self._events.append(s.Event(next(self._ids), self._now - age, kind, text))


def _overflows(shards: Sequence[reports.ShardReport]) -> list[s.Overflow]:
    found = (s.Overflow(each.table, each.tensor) for shard in shards for each in shard.overflows)
    return list(dict.fromkeys(found))


def _checkpoint(readings: Sequence[Reading]) -> s.Checkpoint | None:
    known = [r.report.saving for r in readings if r.report and r.report.saving]
    latest = max(known, key=lambda saving: saving.checkpoint, default=None)
    return s.Checkpoint(latest.checkpoint or None, latest.time, latest.error) if latest else None


def _server_news(server: s.Server) -> tuple[str, str]:
    kind, verb = {
        "up": ("server", "is back"),
        "unreachable": ("death", "is unreachable"),
        "restarted": ("death", "has restarted, and its shards are gone"),
        "refused": ("server", "refuses the dashboard"),
        "stopped": ("server", "was stopped"),
    }[server.state]
    return kind, f"Server {server.address} {verb}"


def _slowest_first(worker: s.Worker) -> tuple[bool, bool, float, int]:
    seconds = worker.step_seconds or 0
    return worker.state not in ATTENTION, worker.state == "left", -seconds, worker.rank


def _means(workers: Iterable[s.Worker]) -> dict[str, float | None]:
    """One worker's NaN makes the mean NaN, as it should."""
    values = defaultdict[str, list[float]](list)
    for worker in workers:
        for name, value in worker.metrics.items():
            values[name].append(math.nan if value is None else value)
    return {name: sum(each) / len(each) for name, each in values.items()}


def _tables(shards: Sequence[reports.ShardReport | None]) -> list[s.Table]:
    tables, squares = dict[str, s.Table](), defaultdict[str, Counter[str]](Counter)
    for index, shard in enumerate(shards):
        for part in shard.tables if shard else ():
            if part.name not in tables:
                tables[part.name] = s.Table(
                    name=part.name,
                    dtype=part.dtype,
                    size=part.size,
                    rows=part.rows,
                    version=0,
                    rules=part.rules,
                    memory=[0] * len(shards),
                    gradient_norms={},
                )
            table = tables[part.name]
            table.memory[index], table.version = part.memory, max(table.version, part.version)
            squares[part.name].update(part.squares)
    for name, table in tables.items():
        table.gradient_norms = {tensor: math.sqrt(x) for tensor, x in squares[name].items()}
    return list(tables.values())


def _mode(consistency: Consistency | None) -> str:
    if isinstance(consistency, Bounded):
        return f"Bounded({consistency.staleness})"
    return type(consistency or Async()).__name__


def _bound(group: reports.GroupReport) -> int | None:
    """Under Bounded(s), each other worker may go from s pushes behind to s + 1 ahead."""
    if isinstance(group.consistency, Bounded) and group.workers:
        return (2 * group.consistency.staleness + 1) * (group.workers - 1)
    return 0 if isinstance(group.consistency, Sync) else None


def _plan(progress: reports.Progress | None) -> s.Plan | None:
    if not progress:
        return None
    rate = progress.batches_per_second
    left = progress.batches_left / rate if rate and progress.workers else None
    return s.Plan(progress.epoch, progress.epochs, rate, left)
