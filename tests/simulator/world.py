"""One run: a job starts, suffers its faults, must then go on, and is audited."""

import asyncio
import itertools
import random
import re
import shutil
from collections import Counter

from aps.base import runtime
from tests.simulator import workloads
from tests.simulator.etcd import HOST, Etcd
from tests.simulator.faults import FAULTS
from tests.simulator.ledger import Ledger, Violation
from tests.simulator.loop import Scheduler
from tests.simulator.network import Network
from tests.simulator.process import Process
from tests.simulator.scenario import Scenario
from tests.simulator.servers import PORT, Host

FAULTS_PER_RUN = 100
RECOVERY_SECONDS = 150.0
ALONE = re.compile("goes on alone|took over shard|keeps its own values")


class World:
    """It starts the servers and programs, strikes them, and decides when a loss is excused.

    A loss needs both a cause, such as the death of a shard's only copy, and a server that says so.
    """

    def __init__(self, seed, folder, on_line):
        self.random, self.folder, self._on_line = random.Random(seed), folder, on_line
        self.scenario = scenario = Scenario.drawn(self.random)
        self.scheduler, self.processes = Scheduler(), []
        self.network = Network(self.scheduler, self.random, scenario.latency, scenario.window)
        self.etcd = Etcd(self.scheduler, self.network) if scenario.etcd else None
        self.disk_full, self.disk_seconds = 0, 0.002
        servers = scenario.shards * (1 + scenario.backups) + scenario.spares
        self.hosts = [Host(self, f"server{number}") for number in range(servers)]
        listed = ",".join(f"{host.name}:{PORT}" for host in self.hosts)
        self.hosts += [Host(self, f"lent{number}", lent=True) for number in range(scenario.lent)]
        self.address = f"etcd://{HOST}/job" if scenario.etcd else listed
        worker = workloads.RowWorker if scenario.rows else workloads.Worker
        self.workers = [worker(self, f"worker{rank}") for rank in range(scenario.workers)]
        self.programs = [*self.workers, workloads.Reader(self, "reader")]
        if scenario.publisher:
            self.programs += (
                workloads.Publisher(self, "learner"),
                workloads.Subscriber(self, "actor"),
            )
        if scenario.adapter:
            self.programs.append(workloads.Adapter(self, "adapter"))
        first = 0 if scenario.rows else workloads.FIRST
        self.ledger = Ledger(workloads.BLOCKS, first, gathered=scenario.mode.gathers)
        self.batches = set()  # that workers have trained on
        self.etcd_copies = []
        self.violation, self.faults = None, Counter()
        self.moves = 0
        self.calm = False  # the faults are over
        self.damaged = self.etcd_forgot = self.revived = self.forked = self._was_split = False
        self._excused_from = None  # the write, while a loss has yet to be seen through
        self._tasks, self._pending = {}, 0

    @property
    def all_joined(self):
        return all(worker.joined for worker in self.workers)

    def run(self):
        for name, value in vars(self.scenario).items():
            self.trace(f"{name}: {value}")
        Process(self, "world").run(self._story()).add_done_callback(self.on_task_done)
        self.scheduler.run()

    def retire(self):
        """Nothing that the garbage collector wakes can then do any harm."""
        for process in self.processes:
            process.alive = False
            for loop in process.loops:
                loop.dead = True

    def trace(self, text):
        self._on_line(self.scheduler.now, text.replace(f"{self.folder}/", ""))

    def later(self, seconds, call):
        def due():
            self._pending -= 1
            call()

        self._pending += 1
        self.scheduler.after(seconds, due)

    def start(self, program):
        self.trace(f"starts {program.name}")
        program.process = Process(self, program.name)
        self._tasks[program] = program.process.run(program.run())
        self._tasks[program].add_done_callback(self.on_task_done)

    def note_fault(self, kind, what):
        self.faults[kind] += 1
        self.trace(f"FAULT {kind}: {what}")

    def fail(self, error):
        self.violation, self.scheduler.halted = self.violation or error, True

    def on_task_done(self, task):
        if error := task.exception():
            self.fail(error)

    def on_error(self, context):
        self.fail(context.get("exception") or Violation(context["message"]))

    def on_log(self, text):
        """The ledger learns that a job has gone back only if a server says so."""
        self.trace(text)
        if "bug in aps" in text:
            self.fail(Violation(text))
        if "has been silent for" in text and "so the job goes back" in text:
            self.excuse_loss("the lead has given a silent server up")
        if "has lost a server, so this one goes back" in text and self.etcd_forgot:
            self._note_forgotten_lead()
        self.moves += text.startswith("moved ")
        if "This server keeps its own values" in text:
            if not (self.etcd_forgot or self.revived):
                self.fail(Violation("a server was displaced, though etcd had lost nothing"))
            self._stop_displaced(next(h for h in self.hosts if h.process is runtime.current()))
        if "has no checkpoint to go back to" in text and self._is_excused():
            self._restart_everything()
        if self.etcd_forgot and ALONE.search(text) and self._has_twin_primaries():
            self.forked = self._was_split = True
            self._lose()
        restored = text.startswith("restored checkpoint") or "starts afresh" in text
        if "has the only copy and takes over" in text:
            self.revived = True
            self.ledger.excuse_tears()
        elif not restored:
            return
        if restored and self._is_second_job():
            self.forked = self._was_split = True
        if self.forked or self.damaged or self._is_excused():
            self._lose()
        self.ledger.go_back(losing=False)

    def on_client_error(self, name, error):
        self.trace(f"gets {error!r}")
        if self.scenario.promise == "no errors":
            raise Violation(f"{name} got an error, though no fault was its own or lost a shard")
        if "its shards are gone" in str(error) and self._is_excused():
            self._restart_everything()
        if "no longer fits the job's other servers" in str(error) and self.revived:
            for host in self.hosts:  # as the error tells the user to
                self.later(0, host.kill)

    def on_failed_restore(self, error):
        """A file may have been damaged just now. Displaced files go back, as the manual says."""
        self.trace(f"gets {error!r}")
        displaced = sorted(self.folder.glob("job/displaced-*/checkpoint-*/shard-*"))
        if not (self.damaged or displaced):
            raise error
        for file in displaced:
            home = self.folder / "job" / file.parent.name / file.name
            if home.parent.exists() and not home.exists():
                shutil.copy(file, home)

    def observe(self, read, values, **how):
        if self._was_split:
            self._lose()
            self._was_split = self._is_split()
        self.ledger.observe(read, values, **how)

    def excuse_loss(self, reason):
        self.trace(f"writes may now be lost: {reason}")
        if self.scenario.promise == "clean exits":
            self.fail(Violation(f"guarantee 8: {reason}, though the only faults were SIGTERMs"))
        self._excused_from = self.ledger.begun
        if self.etcd_forgot:
            self.forget_etcd()

    def forget_etcd(self):
        """An old record may list a backup that has missed writes, and then nobody can say so."""
        self.etcd_forgot = True
        if self._is_excused():
            self._lose()

    def is_backed_up(self):
        founders = [h for h in self.hosts if h.primary and h.primary.standing().kind == "founder"]
        return sum(host.server.election.backed_up for host in founders) == self.scenario.shards

    def require_plan_done(self, plan):
        if len(self.batches) < plan.epochs * plan.batches_per_epoch:
            raise Violation(f"the controller has finished after only {len(self.batches)} batches")

    def _lose(self):
        self._excused_from = self.ledger.begun
        self.ledger.go_back(losing=True, saved_too=self.damaged or self.forked)

    def _is_excused(self):
        """Until a write that began after the loss has returned."""
        return (
            self._excused_from is not None and not self.ledger.returned[self._excused_from :].any()
        )

    def _is_second_job(self):
        """A new server and a new client can't know of a job that etcd has forgotten."""
        backups = any(host.backup and host.roles.full for host in self.hosts)
        trained = any(h.primary and h.primary.has_share and h.primary.trained for h in self.hosts)
        return self.etcd_forgot and (backups or trained or self._is_split())

    def _note_forgotten_lead(self):
        """A shard can't know of a copy of the lead's that has been silent since etcd forgot it."""
        if any(h.roles and h.roles.full and not h.server.store.index for h in self.hosts):
            self.forked = self._was_split = True
            self._lose()

    def _is_split(self):
        """Are two jobs running? Each has writes that the other lacks."""
        roles = (host.primary or host.backup for host in self.hosts)
        runs = {role.standing().founding.run for role in roles if role} - {0}
        return len(runs) > 1 or self._has_twin_primaries()

    def _has_twin_primaries(self):
        """Can an old primary answer without its successor? Only an etcd that forgets allows it."""
        return any(
            old.primary.instance == new.primary.instance
            and old.primary.epoch <= new.primary.epoch
            and not (old.primary.feed.listed and old.fed() is new)
            for old, new in itertools.permutations((h for h in self.hosts if h.primary), 2)
        )

    def _stop_displaced(self, host):
        """As its message tells the user to."""
        process = host.process
        self.scheduler.after(2, lambda: process.alive and host.kill())

    def _restart_everything(self):
        """As the error tells the user to, where there is no checkpoint to go back to."""
        held = {
            (host.primary or host.backup).standing().instance
            for host in self.hosts
            if host.primary or host.backup
        }
        for host in self.hosts:
            job = host.primary.job if host.primary and host.primary.has_share else ()
            if any(server.instance not in held for server in job):
                self.later(0, host.kill)

    async def _story(self):
        for host in self.hosts:
            host.start()
        for program in self.programs:
            self.start(program)
        await self._until("the job's start", lambda: self.all_joined)
        if self.random.random() < 0.7:
            await self._progress()
        await self._suffer()
        await self._until("the faults' end", lambda: not self._pending)
        self.calm = True
        self.trace("the faults are over")
        await self._progress()
        await self._audit()
        self.scheduler.halted = True

    async def _suffer(self):
        kinds, pace = self.scenario.faults, self.random.choice([0.05, 0.1, 0.2])
        weights = [FAULTS[kind][1] for kind in kinds]
        while self.faults.total() < FAULTS_PER_RUN:
            if self.etcd and (not self.etcd_copies or self.random.random() < 0.1):
                self.etcd_copies.append(self.etcd.save())
            await asyncio.sleep(self.random.expovariate(1 / pace))
            [kind] = self.random.choices(kinds, weights)
            if done := FAULTS[kind][0](self):
                self.note_fault(kind, done)
            self._require_bounded()

    async def _progress(self):
        goals = {program: program.steps + 2 for program in self.programs}
        await self._until("progress", lambda: all(p.steps >= goal for p, goal in goals.items()))

    async def _audit(self):
        for program in reversed(self.programs):
            program.finished = True
            if program not in self.workers:  # a snapshot may wait for ever, once the writers go
                program.process.kill()
        await self._until(
            "the workers' exit", lambda: all(self._tasks[w].done() for w in self.workers)
        )
        self.start(auditor := workloads.Auditor(self, "auditor"))
        await self._until("the audit", lambda: self._tasks[auditor].done() or self._is_excused())

    async def _until(self, what, condition):
        deadline = self.scheduler.now + RECOVERY_SECONDS
        while not condition():
            if self.scheduler.now > deadline:
                raise Violation(f"guarantee 5, no silent hang: it waited in vain for {what}")
            self._require_bounded()
            await asyncio.sleep(0.1)

    def _require_bounded(self):
        """Guarantee 6, as far as a server's own counts show it."""
        for host in self.hosts:
            for table in host.server.store.tables.values() if host.roles else ():
                strays = table.cursors.keys() - host.server.store.sessions.keys()
                if strays or len(table.shard._marks) > 2:
                    raise Violation(f"guarantee 6: {host.name} keeps a mark or a cursor for nobody")
