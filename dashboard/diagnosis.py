"""A snapshot in words: what the job is doing, what is wrong with it, and what to try."""

import math
import statistics
from collections.abc import Iterator, Sequence

from aps.base.stats import quantile
from aps.dashboard.snapshot import Finding, Group, Snapshot, Worker
from aps.dashboard.words import count, duration, listed, number

HOLD_UP_SECONDS = 2.0
RECENT_SECONDS = 300.0  # for which a death stays in the headline
SLOWDOWN = 2.0  # over the other workers' median
EVIDENCE = 10  # steps, of those others
LOSS_SECONDS = 300.0
OVERLOAD = 0.9
STALENESS_PER_WORKER = 8  # evenly paced workers see about 1


def diagnosed(job: Snapshot) -> Snapshot:
    states = {server.state for server in job.servers}
    if "stopped" in states:
        job.state = "stopped"
    elif states != {"up"}:
        job.state = "down" if job.groups or job.workers or job.tables else "waiting"
    elif any(worker.live for worker in job.workers):
        job.state = "training"
    elif job.workers:
        job.state = "finished"
    checks = (
        _servers, _overflows, _losses, _unsaved, _hold_ups, _deaths, _refusals, _divergence,
        _stragglers, _overload, _staleness, _exposure,
    )  # fmt: skip
    chosen = {
        "training": checks,
        "down": [_servers, _overflows],
        "finished": [_overflows, _unsaved, _deaths],
    }.get(job.state, [_overflows])
    job.findings = [finding for check in chosen for finding in check(job)]
    job.activity = " ".join([_activity(job), *_plans(job), *_saved(job)])
    job.summary = job.findings[0].text if job.findings else job.activity
    calm = job.state == "training"
    job.level = job.findings[0].level if job.findings else "ok" if calm else "idle"
    return job


def _activity(job: Snapshot) -> str:
    updates = count(sum(group.updates for group in job.groups), "update")
    if job.state == "training":
        workers = count(sum(worker.live for worker in job.workers), "worker")
        if job.rates.updates:
            return f"Training with {workers}, at {number(job.rates.updates)} updates per second."
        return f"The job has {workers}, and has had {updates}."
    if job.state == "waiting":
        if job.etcd and not job.servers:
            return f"The job hasn't started: {job.etcd.error}."
        if refusal := next((s.error for s in job.servers if s.state == "refused"), None):
            return f"The job can't be watched: {refusal}."
        absent = [server.address for server in job.servers if server.state != "up"]
        if absent:
            return f"The job hasn't started: nothing answers at {listed(absent)}."
        return "The servers are up, and no worker has joined."
    return {
        "finished": f"No workers remain, after {updates}.",
        "stopped": f"The job was stopped after {updates}.",
        "down": f"The job had had {updates}." if job.groups else "Its progress is unknown.",
    }[job.state]


def _plans(job: Snapshot) -> Iterator[str]:
    for group in job.groups:
        if (plan := group.plan) and plan.epoch < plan.epochs:
            left = f", about {duration(plan.seconds_left)} left" if plan.seconds_left else ""
            yield f"Epoch {plan.epoch + 1:,} of {plan.epochs:,}{_of(job, group.name)}{left}."


def _servers(job: Snapshot) -> Iterator[Finding]:
    spare = " If no backup takes over, a new `aps serve --join` restores the last checkpoint."
    spare = spare if job.etcd else ""
    for state, one, many, advice in (
        ("unreachable", "is unreachable", "are unreachable", "Check its process and the network. "
         f"Workers wait for their timeout, and then fail.{spare}"),
        ("restarted", "has restarted empty", "have restarted empty", "The workers' next calls "
         "restore the last checkpoint." if job.checkpoint and job.checkpoint.number else
         "Its shards are gone. Restart the other servers too, and start the job again."),
        ("refused", "refuses the dashboard", "refuse the dashboard", "Check APS_TOKEN and TLS."),
    ):  # fmt: skip
        if found := [server.address for server in job.servers if server.state == state]:
            text = f"Servers {listed(found)} {many}." if found[1:] else f"Server {found[0]} {one}."
            yield Finding(state, "error", text, advice)


def _saved(job: Snapshot) -> Iterator[str]:
    if (last := job.checkpoint) and last.time:
        yield f"Checkpoint {last.number:,} is {duration(max(job.time - last.time, 0))} old."


def _overflows(job: Snapshot) -> Iterator[Finding]:
    if names := [f"“{each.tensor}”" for each in job.overflows]:
        what = f"Tensors {listed(names)} have" if names[1:] else f"Tensor {names[0]} has"
        advice = "Lower the learning rate, and start the job again."
        if job.checkpoint:
            advice += " The last sound checkpoint is kept."
        text = f"{what} overflowed on the servers, to NaN or infinity."
        yield Finding("overflow", "error", text, advice)


def _losses(job: Snapshot) -> Iterator[Finding]:
    losses = [e for e in job.events if e.kind == "loss" and job.time - e.time < LOSS_SECONDS]
    for event in losses[-1:]:
        advice = f"{event.text}. To lose less, lower --checkpoint-every, or use backups."
        yield Finding("loss", "warning", "The job has gone back to a checkpoint.", advice)


def _unsaved(job: Snapshot) -> Iterator[Finding]:
    if job.checkpoint and (error := job.checkpoint.error):
        advice = "Mend that, and run `aps checkpoint`. A failed save deletes nothing."
        yield Finding("unsaved", "error", f"{error[0].upper()}{error[1:]}.", advice)


def _exposure(job: Snapshot) -> Iterator[Finding]:
    if job.etcd and job.etcd.error:
        yield Finding("etcd", "warning", "No server can fail over for now.", job.etcd.error)
    bare = [s.address for s in job.servers if not s.backup or s.backup_progress != 1]
    if job.etcd and job.etcd.backups and bare:
        text = f"Servers {listed(bare)} have" if bare[1:] else f"Server {bare[0]} has"
        advice = (
            "A spare is catching up." if job.etcd.spares else "Start another `aps serve --join`."
        )
        yield Finding("no-backup", "warning", f"{text} no backup.", advice)


def _hold_ups(job: Snapshot) -> Iterator[Finding]:
    for group in job.groups:
        if not (held := group.hold_up) or held.seconds < HOLD_UP_SECONDS:
            continue
        late = [w for w in job.workers if w.group == group.name and w.rank in held.ranks]
        awaited = [_ranks(late)] if late else []
        advice = f"Check {listed([worker.name for worker in late])}." if late else ""
        if group.missing:
            awaited.append(f"{count(group.missing, 'worker')} to join")
            advice = "Start the rest, or lower workers=."
        elif held.kind == "round":
            advice += " If it is only slow, Async() lets the others go on without it."
        what = f"Round {held.number:,}" if held.kind == "round" else "A barrier"
        text = f"{what}{_of(job, group.name)} is waiting for {listed(awaited)}"
        yield Finding("hold-up", "warning", f"{text} ({duration(held.seconds)}).", advice)


def _deaths(job: Snapshot) -> Iterator[Finding]:
    patience = RECENT_SECONDS if job.state == "training" else math.inf
    recent = [w for w in job.workers if job.time - w.last_heartbeat < patience]
    if dead := [worker for worker in recent if worker.state in ("lost", "dead", "failed")]:
        ago = duration(job.time - max(worker.last_heartbeat for worker in dead))
        advice = (
            f"Read the output of {listed([worker.name for worker in dead])}. A worker that starts "
            "again receives the trained values, and `aps run --max-restarts` does that for you."
        )
        yield Finding("death", "error", f"{_who(job, dead)} died (last heard {ago} ago).", advice)
    if silent := [worker for worker in job.workers if worker.state == "silent"]:
        quiet = duration(job.time - max(worker.last_heartbeat for worker in silent))
        advice = (
            f"{listed([worker.name for worker in silent])} may be frozen or cut off, and will be "
            "evicted after the servers' --evict-after."
        )
        yield Finding("silence", "warning", f"{_who(job, silent)} fell silent {quiet} ago.", advice)


def _refusals(job: Snapshot) -> Iterator[Finding]:
    times = [event.time for event in job.events if event.kind == "refusal"]
    if times and job.time - max(times) < RECENT_SECONDS:
        senders = [worker for worker in job.workers if worker.refused]
        source = f" from {_ranks(senders)}" if senders else ""
        text = f"Refused {count(job.refused, 'gradient')}{source}, for NaN or infinity."
        advice = "Lower the learning rate, clip the gradients, or check the data."
        yield Finding("refusals", "warning", text, advice)


def _divergence(job: Snapshot) -> Iterator[Finding]:
    if names := [name for name, mean in job.metrics.items() if not math.isfinite(mean or 0)]:
        text = f"Workers report NaN or infinity for {listed(names)}."
        yield Finding("divergence", "warning", text, "Lower the learning rate, or check the data.")


def _stragglers(job: Snapshot) -> Iterator[Finding]:
    for group in job.groups:
        timed = [w for w in job.workers if w.group == group.name and w.live and w.step_seconds]
        if len(timed) < 2:
            continue
        slowest, *others = sorted(timed, key=lambda worker: -(worker.step_seconds or 0))
        usual = statistics.median_low(worker.step_seconds or 0 for worker in others)
        ratio = (slowest.step_seconds or 0) / usual
        if ratio >= SLOWDOWN and statistics.median(w.steps for w in others) >= EVIDENCE:
            text = (
                f"{_who(job, [slowest])} takes {number(ratio)} times as long per step as the rest."
            )
            yield Finding("straggler", "warning", text, _cure(slowest, group))


def _cure(worker: Worker, group: Group) -> str:
    if worker.time and worker.time.transferring > worker.time.computing:
        return f"{worker.name} mostly transfers. Check its link, or use compression= or DiLoCo."
    if group.consistency == "Async":
        return f"{worker.name} mostly computes. Give it less work, as a controller would."
    return f"{worker.name} sets everyone's pace. Give it smaller batches, or use Async()."


def _overload(job: Snapshot) -> Iterator[Finding]:
    if busy := [server for server in job.servers if (server.load or 0) >= OVERLOAD]:
        names = listed([server.address for server in busy])
        text = f"Servers {names} are overloaded." if busy[1:] else f"Server {names} is overloaded."
        advice = "A server uses one core. Add servers, or meet them less often with Downpour."
        yield Finding("overload", "warning", text, advice)


def _staleness(job: Snapshot) -> Iterator[Finding]:
    for group in job.groups:
        high = quantile(group.staleness, 0.95) or 0
        runaway = group.workers and high > STALENESS_PER_WORKER * group.workers
        if runaway and group.consistency == "Async":
            text = (
                f"Staleness{_of(job, group.name)} has run away: one push in twenty is {high:,} "
                "or more updates old."
            )
            advice = "Pull after every push, lower the learning rate, or cap it with Bounded(s)."
            yield Finding("staleness", "warning", text, advice)


def _ranks(workers: Sequence[Worker]) -> str:
    ranks = listed([str(rank) for rank in sorted(worker.rank for worker in workers)])
    return f"workers {ranks}" if workers[1:] else f"worker {ranks}"


def _who(job: Snapshot, workers: Sequence[Worker]) -> str:
    groups = {worker.group for worker in workers}
    if len(groups) > 1:
        return count(len(workers), "worker")
    return _ranks(workers).capitalize() + _of(job, workers[0].group)


def _of(job: Snapshot, group: str) -> str:
    return f" of “{group}”" if len(job.groups) > 1 else ""
