"""The programs that run in a simulated job. Each is what a careful user would write."""

import asyncio
from functools import partial

import numpy as np

import aps
from aps.base import runtime
from aps.clientside.writes_and_reads import Write
from aps.protocol import messages as m
from aps.protocol.frames import GRAD
from tests.simulator.ledger import WRITES, Violation

BLOCKS = 6
FIRST = 100.0  # so that a table that nobody has initialised looks wrong
PLAN = aps.Plan(epochs=2, batches_per_epoch=12)
CUT_SECONDS = 8.0  # for a snapshot or a checkpoint, where only workers die
RESERVED = 60  # writes, for the check that the job goes on


class Program:
    """It calls `step` until told to stop, and joins again after whatever a user could retry."""

    pause = 0.3

    def __init__(self, world, name):
        self.world, self.name, self.scenario = world, name, world.scenario
        self.process, self.steps, self.finished = None, 0, False

    def options(self):
        return {"address": self.world.address, "name": self.name, "transport": "tcp", "timeout": 12}

    async def run(self):
        while not self.finished:
            try:
                async with self.client() as client:
                    await self.work(client)
            except aps.UnavailableError as error:
                self.note(error)
                await asyncio.sleep(0.3)
            except aps.CheckpointError as error:
                self.world.on_failed_restore(error)
                await asyncio.sleep(0.3)

    async def work(self, client):
        await self.begin(client)
        while not self.finished:
            try:
                await self.step(client)
                self.steps += 1
            except aps.UnavailableError as error:
                self.note(error)
                if "the next call" not in str(error):
                    return
            await asyncio.sleep(self.pause * 2 * self.world.random.random())

    async def begin(self, client):
        pass

    def note(self, error):
        self.world.on_client_error(self.name, error)

    async def timely(self, what, cut):
        began = runtime.now()
        result = await cut
        if self.scenario.promise == "quick cuts" and (took := runtime.now() - began) > CUT_SECONDS:
            raise Violation(f"guarantee 5: {what} took {took:.0f} s, though only workers had died")
        return result


class Worker(Program):
    pause = 0.15

    def __init__(self, world, name):
        super().__init__(world, name)
        self.joined, self.barriers, self.writes = False, 0, []

    def client(self):
        self.param = np.full(BLOCKS * WRITES, FIRST, np.float32)
        self.grad = np.zeros_like(self.param)
        return aps.Client(self.param, self.grad, consistency=self.scenario.mode, **self.options())

    def options(self):
        workers = 1 if self.world.all_joined else self.scenario.workers
        return super().options() | {
            "optimizer": aps.Add(),
            "workers": workers,
            "check_finite": False,
        }

    async def begin(self, client):
        self.joined, self.held = True, []
        self.orders = await client.controller(PLAN) if self.scenario.controller else None

    async def step(self, client):
        order = self.orders and await self.next_order()
        if self.orders and not order and await self.is_plan_over():
            self.world.require_plan_done(PLAN)
            self.orders = None
        if self.world.ledger.begun < WRITES - RESERVED or self.world.calm:
            await (self.poison if self.world.random.random() < 0.02 else self.write)(client)
        if isinstance(order, aps.Train):
            self.world.batches.update((order.epoch, batch) for batch in order.batches)
        if self.scenario.barriers and self.steps % 7 == 6:
            await self.meet(client)

    async def next_order(self):
        if not self.scenario.reads_ahead:
            return await self.orders.next()
        while len(self.held) < 2 and (order := await self.orders._take(len(self.held))):
            self.held.append(order)
        return self.held.pop(0) if self.held else None

    async def is_plan_over(self):
        """A worker that reads ahead is sent away, too, while another holds orders at a barrier."""
        return not self.scenario.reads_ahead or (await self.orders.epoch())[0] == PLAN.epochs

    async def write(self, client):
        ledger = self.world.ledger
        if ledger.begun == WRITES:
            return
        self.writes.append(write := ledger.begin())
        self.grad[:] = 0
        self.grad[write::WRITES] = 1
        push, read, pull = self.push(client), ledger.expect(), self.pull(client)
        try:
            await push
            ledger.acknowledge(write)
        finally:
            await pull  # or it would be left to land in the next step
        self.world.trace(f"wrote {write}")
        self.world.observe(read, self.param, own=write, whole=self.scenario.mode.gathers)
        self.require_no_laggard()

    def push(self, client):
        return client.send_grad()

    def pull(self, client):
        return client.recv_param()

    async def poison(self, client):
        self.writes.append(None)
        self.grad[:] = np.nan
        try:
            await self.push(client)
        except aps.NonFiniteError:
            return
        raise Violation("guarantee 4, no poison: a push of NaN was accepted")

    async def meet(self, client):
        self.barriers += 1
        if self.orders:  # or the others might wait for its batches, and it for them
            await (self.orders._keep(len(self.held)) if self.held else self.orders.done())
        await client.barrier()
        late = [w.name for w in self.world.workers if w.barriers < self.barriers and not w.finished]
        if late and self.scenario.promise == "no errors":
            raise Violation(f"{self.name} passed barrier {self.barriers} without {late}")

    def require_no_laggard(self):
        """While every worker is in every round, the pull has the others' pushes of `lag` ago."""
        scenario, lag = self.scenario, self.scenario.mode.lag
        steady = scenario.promise == "no errors" and not (scenario.barriers or scenario.controller)
        if steady and lag is not None and not self.world.calm and len(self.writes) > lag:
            for other in self.world.workers:
                due = other.writes[len(self.writes) - lag - 1 :][:1] or [WRITES - 1]
                if due[0] is not None and (self.param[due[0] :: WRITES] == FIRST).any():
                    raise Violation(f"{self.name} is over {lag} rounds ahead of {other.name}")


class RowWorker(Worker):
    """The same, where each of the ledger's blocks is a row."""

    def client(self):
        self.param, self.grad = np.zeros((2, BLOCKS * WRITES), np.float32)
        return aps.KVStore(**self.options())

    async def begin(self, client):
        await client.init_rows("rows", (BLOCKS, WRITES), aps.Add(), std=0)
        self.joined, self.orders, self.interrupted = True, None, False

    def push(self, client):
        rows = self.world.random.sample(range(BLOCKS), BLOCKS)
        return client.push("rows", self.grad.reshape(BLOCKS, WRITES), rows=rows)

    def pull(self, client):
        return client.pull("rows", self.param.reshape(BLOCKS, WRITES), rows=range(BLOCKS))

    def note(self, error):
        super().note(error)
        self.interrupted = True

    async def step(self, client):
        if self.interrupted:  # the key may be newer than the checkpoint
            await self.begin(client)
        await super().step(client)


class Reader(Program):
    """It takes snapshots, and asks for checkpoints."""

    pause = 0.6

    def client(self):
        self.param = np.zeros(BLOCKS * WRITES, np.float32)
        if self.scenario.rows:
            return aps.KVStore(readonly=True, **self.options())
        return aps.Client(self.param, readonly=True, **self.options())

    async def step(self, client):
        ledger = self.world.ledger
        if not self.scenario.rows:
            read = ledger.expect()
            await self.timely("a snapshot", client.snapshot())
            self.world.observe(read, self.param, whole=True)
        due = self.world.calm or (self.world.all_joined and self.world.random.random() < 0.4)
        if self.scenario.folder and due:
            before = ledger.before_save()
            try:
                number = await self.timely("a checkpoint", client.checkpoint())
            except aps.CheckpointError as error:
                raise aps.UnavailableError(f"{error}, until the next call") from None
            ledger.after_save(before)
            self.world.trace(f"has checkpoint {number}")


class Auditor(Reader):
    """Once every worker has left, the table has each write that returned."""

    async def step(self, client):
        read = self.world.ledger.expect(settled=True)
        if self.scenario.rows:
            await client.pull("rows", self.param.reshape(BLOCKS, WRITES), rows=range(BLOCKS))
        else:
            await client.recv_param()
        self.world.observe(read, self.param, whole=True)
        self.finished = True


class Publisher(Program):
    """It replaces every element of another table with one number, as a learner does its weights."""

    pause = 0.1

    def client(self):
        self.param = np.zeros(BLOCKS * WRITES, np.float32)
        return aps.Client(self.param, table="weights", **self.options())

    async def step(self, client):
        self.param[:] = self.world.random.randrange(1, 10**6)
        await client.send_param()


class Subscriber(Program):
    def client(self):
        self.param = np.zeros(BLOCKS * WRITES, np.float32)
        return aps.Client(self.param, table="weights", readonly=True, **self.options())

    async def step(self, client):
        await client.recv_param()  # so that the snapshot can't be skipped as unchanged
        await client.snapshot()
        if self.param.min() != self.param.max() and not self.world.revived:
            raise Violation("guarantee 2: a snapshot is a mixture of two send_params")


class Adapter(Program):
    """It makes an adapter's own kinds of write, to a table with momentum. Each adds 1 or more."""

    RULE, WILD = aps.SGD(lr=1, momentum=0.5), aps.SGD(lr=1000, momentum=0.5)

    def client(self):
        self.param, self.session = np.zeros(BLOCKS * WRITES, np.float32), None
        options = {"optimizer": self.RULE, "consistency": aps.Sync(), **self.options()}
        return aps.Client(self.param, self.param - 1, table="adapter", **options)

    async def step(self, client):
        table, chance = client._binding.live(), self.world.random.random()
        has_pushed, self.session = self.session is table.session, None
        await table.equip("push", self.RULE)
        await self.finish(table, partial(table.pull, target=client._binding.param))
        before, counted = self.param.copy(), await table.session.steps_in(table.id)
        self.require((counted.of_rank or 0) <= before.min(), "counts a step that it lacks")
        if cleared := chance < 0.3:
            await table.clear_state()
        behind = has_pushed and chance > 0.7
        terms = m.Terms(
            rules=((self.WILD if behind else self.RULE).spec(),),
            groups=(0,),
            rank=table.session.rank,
            missed=10**6 * behind,
            steps=int(before.min()) + 1,
        )
        write = Write(GRAD, client._binding.grad, True, terms)
        await self.finish(table, partial(table.write, write=write, check_finite=False))
        await self.finish(table, partial(table.pull, target=client._binding.param))
        counted, moved = await table.session.steps_in(table.id), self.param - before
        self.require(counted.of_rank == terms.steps, "has lost count of a step")
        self.require(moved.max() < 3, "took the rate of a worker that is behind")
        self.require(not cleared or np.allclose(moved, 1, atol=0.01), "kept its momentum")
        self.session = table.session

    async def finish(self, table, queue):
        queue(operation := table.begin())
        await operation

    def require(self, holds, complaint):
        """Once etcd has lost data, a shard may go back by itself."""
        if not (holds or self.world.revived or self.world.etcd_forgot):
            raise Violation(f"an adapter's table {complaint}")
