"""The lead and the stores under seeded random schedules, with no sockets.

Each actor is a generator that yields wherever the network could delay it. Shards apply the lead's
events late, and workers die anywhere. A worker's gradient is one unit in a digit of its own, so
any block's value says how many of each worker's pushes it holds.
"""

import functools
import itertools
import random

import numpy as np
import pytest

import aps
from aps.clientside.control_link import latest_rounds
from aps.control.lead import Lead
from aps.kernels.cpu import CpuBackend
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, GRAD
from aps.spec.layout import Layout
from aps.spec.placement import Placement
from aps.store.cut import ShardCuts
from aps.store.rulebook import Rulebook
from aps.store.store import Store

WORKERS, FIRST, SERVERS, BLOCKS, BASE = 6, 3, 2, 3, 64
TABLE = m.Declaration("t", Layout("int64", ("t",), ((SERVERS * BLOCKS,),)), {"*": aps.Add().spec()})
backend = functools.cache(CpuBackend)


def pushes(value, worker):
    return int(value) // BASE**worker % BASE


class World:
    def __init__(self, mode, seed):
        self.mode, self.random = mode, random.Random(seed)
        self.lead, self.events, self.answers = Lead(Placement(SERVERS)), [], {}
        self.stores = [Store(backend(), Rulebook(), 2**20) for _ in range(SERVERS)]
        for index, store in enumerate(self.stores):
            store.index, store.placement, store.applied = index, Placement(SERVERS), 0
            store.cuts = ShardCuts(store)
        self.requests = itertools.count(1)
        self.pushed = dict.fromkeys(range(1, WORKERS + 1), 0)
        self.steady = set()  # first workers, until they come to a barrier or go
        self.dead, self.rounds, self.snapshots = set(), {}, 0

    def run(self):
        actors = {worker: self.worker(worker) for worker in self.pushed} | {0: self.reader()}
        shards = [self.shard(store) for store in self.stores]
        for _ in range(200_000):
            if not actors:
                return
            name = self.random.choice(list(actors))
            if name in self.lead.members and self.pushed.get(name) and self.random.random() < 0.003:
                self.dead.add(name)
                self.steady.discard(name)
                self.lead.end(name, "it died")
                del actors[name]
            elif next(actors[name], "finished"):
                del actors[name]
            next(self.random.choice(shards))
        pytest.fail(f"{list(actors)} could not go on")

    def shard(self, store):
        while True:
            self.lead.tick(0.0002)
            events, answers = self.lead.take()
            self.events += events
            self.answers |= {number: body for _, number, body in answers}
            if store.applied < len(self.events) and self.random.random() < 0.3:
                store.apply(self.events[store.applied])
                store.cuts.apply(self.events[store.applied])
                store.applied += 1
            elif self.random.random() < 0.3:
                cuts = store.cuts.snapshot.report(), store.cuts.checkpoint.report()
                self.lead.hear(m.Following(store.index, 0, [], store.round_index.hold_ups(), *cuts))
            yield

    def ask(self, session, request):
        self.lead.request(session, number := next(self.requests), request)
        while number not in self.answers:
            yield
        answer = self.answers.pop(number)
        assert not isinstance(answer, m.Refusal), answer
        while any(store.applied < getattr(answer, "event", 0) for store in self.stores):
            yield
        return answer

    def fall_in(self, session):
        places = []
        for store in self.stores:
            places.append(store.rounds_passed(session))
            yield
        for store in self.stores:
            store.skip_rounds(session, latest_rounds(places, mid_step=False))
            yield

    def together(self, lanes):
        lanes = list(lanes)
        while lanes:
            if next(lane := self.random.choice(lanes), "finished"):
                lanes.remove(lane)
            yield

    def write(self, store, session, kind, value):
        table = store.table(self.table)
        cursor = store.cursor(session, table)
        for block in range(BLOCKS):
            while not table.admits(cursor, kind, block):
                yield
            (slot := backend().take()).array(np.dtype("int64"))[0] = value
            table.write(cursor, kind, slot, 0)
            assert not cursor.refused
            yield

    def read(self, store, session, found, marked=False):
        table = store.table(self.table)

        def deliver(block, version, payload):
            found[store.index, block] = version, int(np.frombuffer(payload, np.int64)[0])

        for block in range(BLOCKS):
            while not table.readable(session, block):
                yield
            table.shard.fetch(
                block, deliver, store.cuts.snapshot.marks.get(table) if marked else None
            )
            if isinstance(self.mode, aps.Bounded) and session in self.steady:
                least = self.pushed[session] - self.mode.staleness
                assert all(pushes(found[store.index, block][1], w) >= least for w in self.steady)
            yield

    def worker(self, session):
        while session > FIRST and not any(self.pushed.values()):
            yield
        yield from itertools.repeat(None, self.random.randrange(150) * (session > FIRST))
        join = m.Join(f"w{session}", "t", False, FIRST * (session <= FIRST), None, 0, self.mode)
        self.steady |= {session} if session <= FIRST else set()
        barriers = (yield from self.ask(session, join)).barriers
        yield from self.fall_in(session)
        attached = yield from self.ask(session, m.Attach(TABLE))
        self.table = attached.table
        if attached.initialise:
            yield from self.together(self.write(s, session, ASSIGN, 0) for s in self.stores)
            yield from self.ask(session, m.Initialised(self.table))
        for _ in range(self.random.randrange(1, 12)):
            if self.random.random() < 0.15:
                self.steady.clear()
                yield from self.ask(session, m.Barrier(barriers := barriers + 1))
                yield from self.fall_in(session)
            unit = BASE**session
            yield from self.together(self.write(s, session, GRAD, unit) for s in self.stores)
            self.pushed[session] += 1
            if self.random.random() < 0.8:
                found = {}
                yield from self.together(self.read(s, session, found) for s in self.stores)
                self.check_pull(session, found)
        self.steady.discard(session)
        yield from self.ask(session, m.Leave())

    def check_pull(self, session, found):
        assert {pushes(value, session) for _, value in found.values()} == {self.pushed[session]}
        if isinstance(self.mode, aps.Sync):
            [version] = {version for version, _ in found.values()}
            assert self.rounds.setdefault(version, found) == found

    def reader(self):
        session = WORKERS + 1
        yield from self.ask(session, m.Join("reader", "t", True, 0, None))
        self.table = (yield from self.ask(session, m.Attach(TABLE))).table
        while self.snapshots < 6:
            taken, found = (yield from self.ask(session, m.TakeSnapshot(self.table))), {}
            yield from self.together(self.read(s, session, found, True) for s in self.stores)
            if (yield from self.ask(session, m.Release(taken.cut))).kept:
                self.snapshots += 1
                assert min(version for version, _ in found.values()) == taken.version
                for worker in self.pushed.keys() - self.dead:
                    assert len({pushes(value, worker) for _, value in found.values()}) == 1


@pytest.mark.parametrize(
    "mode", [aps.Async(), aps.Bounded(0), aps.Bounded(2), aps.Sync("sum")], ids=repr
)
@pytest.mark.long
def test_the_guarantees_hold_and_everyone_finishes(monkeypatch, mode):
    monkeypatch.setattr("aps.base.limits.BLOCK_BYTES", 8)
    deaths = 0
    for seed in range(150):
        print("seed", seed)
        world = World(mode, seed)
        world.run()
        world.events += world.lead.take()[0]
        for store in world.stores:
            for event in world.events[store.applied :]:
                store.apply(event)
            for block in range(BLOCKS):
                store.table(1).shard.settle(block)
            for value, worker in itertools.product(store.table(1).shard.values, world.pushed):
                extra = pushes(value, worker) - world.pushed[worker]
                assert extra in ((0, 1) if worker in world.dead else (0,))
        deaths += len(world.dead)
    assert deaths > 50
