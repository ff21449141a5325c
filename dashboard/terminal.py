"""A snapshot as tables, for `aps status`."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from aps.dashboard.snapshot import Snapshot, Worker
from aps.dashboard.words import count, duration, link, number

COLOURS = {"ok": "green", "idle": "", "warning": "yellow", "error": "red"}


MOVES_SHOWN = 5


def rendered(job: Snapshot) -> RenderableType:
    return Group(*_parts(job))


def _parts(job: Snapshot) -> Iterator[RenderableType]:
    for finding in job.findings:
        yield _text(finding.text, f"bold {COLOURS[finding.level]}")
        yield _text(f"  {finding.advice}")
    yield _text(job.activity, "" if job.findings else f"bold {COLOURS[job.level]}")
    if job.metrics:
        yield _text(", ".join(f"{name} {value:.4g}" for name, value in job.metrics.items()))
    if job.workers:
        headings = (
            "Worker",
            "Name",
            "State",
            "Steps",
            "Per s",
            "Lag",
            "Heard",
            "Compute/net/blocked",
        )
        yield from _table(headings, (_worker(job, worker) for worker in job.workers))
    for worker in job.workers:
        if worker.waiting:
            yield _text(f"{worker.name} is waiting {worker.waiting}")
    servers = [
        (
            s.address,
            s.state,
            s.device,
            s.share is not None and f"{s.share:.0%}{' lent' * s.lent}",
            s.link and link(s.link),
            s.max_memory and decimal(s.memory),
            s.load is not None and f"{s.load:.0%}",
            s.backup,
        )
        for s in job.servers
    ]
    yield from _table(
        ("Server", "State", "Device", "Share", "Link", "Memory", "Load", "Backup"), servers
    )
    for offer in job.offers:
        state = f"has no share, since {offer.reason}" if offer.reason else "is joining"
        yield _text(f"{offer.address} {state}")
    if job.moves:
        moves = [
            (f"{duration(job.time - e.time)} ago", decimal(e.bytes), f"{e.held:.2f} s", e.cause)
            for e in job.moves[-MOVES_SHOWN:]
        ]
        yield from _table(("Move", "Moved", "Writes held", "Since"), moves)
    yield _text("")
    yield _text(f"{count(job.table_count, 'table')}, {count(len(job.readers), 'reader')}")
    if job.etcd and job.etcd.spares:
        yield _text(f"Spares: {', '.join(job.etcd.spares)}")
    if job.dashboard:
        yield _text(f"Dashboard: {job.dashboard}")


def _worker(job: Snapshot, worker: Worker) -> Sequence[str | None]:
    time, rate = worker.time, worker.steps_per_second
    shares = (time.computing, time.transferring, time.blocked) if time else ()
    return (
        f"{worker.group} {worker.rank}" if job.groups[1:] else str(worker.rank),
        worker.name,
        worker.state,
        f"{worker.steps:,}",
        None if rate is None else number(rate),
        None if worker.lag is None else f"{worker.lag:,}",
        duration(job.time - worker.last_heartbeat),
        "/".join(f"{share:.0%}" for share in shares),
    )


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[RenderableType]:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(_text(str(cell or "-")) for cell in row))
    yield _text("")
    yield table


def _text(text: str, style: str = "") -> Text:
    """Neither rich's markup nor a terminal's escapes count for anything here."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), style)
