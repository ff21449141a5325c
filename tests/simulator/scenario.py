"""What a seed decides before its run begins."""

from dataclasses import dataclass

import aps

NETWORK = "delay", "cut", "one way", "isolate", "reset", "garbage"
WORKERS = "kill worker", "kill writer", "freeze worker", "busy worker"
SERVERS = "kill server", "power cut", "freeze server", "lose shard"
SIGNALS = "sigterm", "sigterm all", "rolling restart", "preemption"
DISK = "full disk", "slow disk", "torn write", "damaged file"
ETCD = "etcd stalls", "etcd empty", "etcd old"
MOVES = "drain", "mid-move"
MODES = aps.Async(), aps.Async(), aps.Bounded(0), aps.Bounded(2), aps.Sync("sum"), aps.Sync("sum")

# What more must hold, by the only faults that such a seed gets
PROMISES = {
    "no errors": ["kill server", "garbage", "busy worker"],
    "quick cuts": ["kill worker", "kill writer", "garbage"],
    "clean exits": ["sigterm all", "preemption", "garbage"],
}


@dataclass(frozen=True)
class Scenario:
    shards: int
    etcd: bool
    backups: int
    spares: int
    folder: str | None  # "shared", or "own" for one per server
    mode: object
    rows: bool
    workers: int
    barriers: bool
    controller: bool
    publisher: bool
    reads_ahead: bool  # of the controller's orders, as a loader does
    adapter: bool
    lent: int  # servers that come and go
    latency: float
    window: int  # bytes that a socket takes before it blocks
    evict_after: float
    faults: tuple[str, ...]
    promise: str | None  # one of `PROMISES`

    @classmethod
    def drawn(cls, random):
        """Each seed has only some kinds of fault, since all at once would hide one another."""
        promise = random.choices([None, *PROMISES], [16, 2, 2, 1])[0]
        backups = int(promise == "no errors" or random.random() < 0.55)
        etcd = bool(backups) or random.random() < 0.3
        saves = random.random() < 0.6 or not backups or promise == "clean exits"
        folder = "shared" if saves else None
        folder = "own" if not etcd and random.random() < 0.3 else folder
        kinds = NETWORK + WORKERS + SERVERS + SIGNALS + DISK * bool(folder) + ETCD * etcd
        faults = PROMISES.get(promise) or [kind for kind in kinds if random.random() < 0.4]
        rows = random.random() < 0.2
        lent = random.choice([0, 0, 0, 1, 2])
        faults = [*faults, *(MOVES[: 1 if promise else 2] if lent else ())]
        return cls(
            shards=random.choice([1, 2, 2] if backups else [1, 2, 3]),
            etcd=etcd,
            backups=backups,
            spares=random.choice([0, 1]) if etcd else 0,
            folder=folder,
            mode=aps.Async() if rows else random.choice(MODES),
            rows=rows,
            workers=random.choice([1, 2, 2, 3]),
            barriers=random.random() < 0.3,
            controller=not rows and random.random() < 0.25,
            publisher=random.random() < 0.35,
            latency=random.choice([0.0002, 0.002, 0.01]),
            window=random.choice([2000, 8000, 1_000_000]),
            evict_after=30.0 if promise else random.choice([3.0, 10.0]),
            faults=(*faults, "jitter"),
            promise=promise,
            reads_ahead=random.random() < 0.5,
            adapter=random.random() < 0.25,
            lent=lent,
        )
