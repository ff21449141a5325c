"""A snapshot in Prometheus's text format."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from prometheus_client import Metric, generate_latest

from aps.base.stats import quantile
from aps.dashboard.snapshot import Group, Server, Snapshot, Table, Worker

T = TypeVar("T")
# By name: its help, and how to read it. A name that ends in "_total" is a counter.
Readers = dict[str, tuple[str, Callable[[T], float | None]]]

JOB: Readers[Snapshot] = {
    "snapshot_timestamp_seconds": ("When the servers were last surveyed", lambda j: j.time),
    "refused_writes_total": ("Writes that held NaN or infinity", lambda j: j.refused),
    "latency_median_seconds": ("Of the last second's calls", lambda j: j.rates.latency_median),
    "latency_p99_seconds": ("Of the last second's calls", lambda j: j.rates.latency_p99),
    "readers": ("Clients that only read", lambda j: len(j.readers)),
    "checkpoint_timestamp_seconds": (
        "Of the last",
        lambda j: j.checkpoint.time if j.checkpoint else None,
    ),
    "spares": ("Servers that wait for a place", lambda j: len(j.etcd.spares) if j.etcd else None),
    "tables": ("Tables in the job", lambda j: j.table_count),
}
GROUP: Readers[Group] = {
    "updates_total": ("Updates, of which a round is one", lambda g: g.updates),
    "workers": ("Live workers", lambda g: g.workers),
    "workers_missing": ("Workers that have yet to join", lambda g: g.missing),
    "learning_rate": ("Of the first tensor", lambda g: g.lr),
    "staleness_median": ("Of recent writes", lambda g: quantile(g.staleness, 0.5)),
    "staleness_p99": ("Of recent writes", lambda g: quantile(g.staleness, 0.99)),
    "hold_up_seconds": ("Of a round or barrier", lambda g: g.hold_up.seconds if g.hold_up else 0),
    "epochs_done": ("Of the plan", lambda g: g.plan.epoch if g.plan else None),
    "plan_left_seconds": ("At the rate so far", lambda g: g.plan.seconds_left if g.plan else None),
}
WORKER: Readers[Worker] = {
    "worker_up": ("1 if it is in the job", lambda w: w.live),
    "worker_steps_total": ("Since it started", lambda w: w.steps),
    "worker_step_seconds": ("Without its waits for others", lambda w: w.step_seconds),
    "worker_lag_updates": ("Since its last pull", lambda w: w.lag),
    "worker_heartbeat_timestamp_seconds": ("When it was last heard", lambda w: w.last_heartbeat),
    "worker_computing_ratio": ("Of its time", lambda w: w.time.computing if w.time else None),
    "worker_transferring_ratio": ("Of its time", lambda w: w.time.transferring if w.time else None),
    "worker_blocked_ratio": ("Of its time", lambda w: w.time.blocked if w.time else None),
}
SERVER: Readers[Server] = {
    "server_up": ("1 if it answers, and has its shards", lambda s: s.state == "up"),
    "server_backed_up": ("1 if a backup can take over", lambda s: bool(s.backup)),
    "server_memory_bytes": ("Of shards and their state", lambda s: s.memory),
    "server_max_memory_bytes": ("The most that those may take", lambda s: s.max_memory),
    "server_share_ratio": ("Of the model", lambda s: s.share),
    "server_link_bytes_per_second": ("That its link carries each way", lambda s: s.link),
    "server_load_ratio": ("Of one core", lambda s: s.load),
    "server_received_bytes_total": ("Of blocks", lambda s: s.received),
    "server_sent_bytes_total": ("Of blocks", lambda s: s.sent),
}
TABLE: Readers[Table] = {
    "table_updates_total": ("Its version", lambda t: t.version),
    "table_memory_bytes": ("On all servers, with its state", lambda t: sum(t.memory)),
}

Sample = tuple[dict[str, str], float | None]


def exposition(job: Snapshot) -> bytes:
    return generate_latest(_Collector(job))


@dataclass
class _Collector:
    job: Snapshot

    def collect(self) -> Iterator[Metric]:
        job = self.job
        # A rank's new worker and its old one would be the same series. The live one comes last.
        workers = {(w.group, w.rank): w for w in sorted(job.workers, key=lambda w: w.live)}
        yield from _read(JOB, [job], lambda job: {})
        yield from _read(GROUP, job.groups, lambda g: {"group": g.name})
        yield from _read(
            WORKER, list(workers.values()), lambda w: {"group": w.group, "rank": str(w.rank)}
        )
        yield from _read(SERVER, job.servers, lambda s: {"server": s.address})
        yield from _read(TABLE, job.tables, lambda t: {"table": t.name})
        yield _family("job_state", "1 for the job's state", [({"state": job.state}, 1)])
        kinds = sorted({finding.kind for finding in job.findings})
        yield _family("finding", "1 while the page says so", [({"kind": k}, 1) for k in kinds])
        reported = [({"metric": name}, value) for name, value in job.metrics.items()]
        yield _family("reported", "The mean of what the workers report", reported)
        norms = [
            ({"table": table.name, "tensor": tensor}, norm)
            for table in job.tables
            for tensor, norm in table.gradient_norms.items()
        ]
        yield _family("gradient_norm", "Of a sampled gradient", norms)


def _read(
    readers: Readers[T], items: list[T], labels: Callable[[T], dict[str, str]]
) -> Iterator[Metric]:
    for name, (text, read) in readers.items():
        yield _family(name, text, [(labels(item), read(item)) for item in items])


def _family(name: str, text: str, samples: Iterable[Sample]) -> Metric:
    stem = name.removesuffix("_total")
    family = Metric(f"aps_{stem}", text, "gauge" if stem == name else "counter")
    for labels, value in samples:
        if value is not None:
            family.add_sample(f"aps_{name}", labels, value)
    return family
