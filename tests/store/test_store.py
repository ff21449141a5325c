"""The store and the lead, driven without sockets through seeded random histories."""

import functools

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import aps
from aps import shards
from aps.control.lead import GRACE_SECONDS, Lead
from aps.kernels.cpu import CpuBackend
from aps.protocol import messages as m
from aps.protocol.frames import ASSIGN, GRAD, SKIP
from aps.spec.layout import Layout
from aps.spec.placement import Placement
from aps.store.rulebook import Rulebook
from aps.store.store import Store
from tests.support.jobs import BLOCK

LAYOUT = Layout("float32", ("a", "b"), ((BLOCK // 2,), (2 * BLOCK,)))
TABLE = m.Declaration("t", LAYOUT, {"*": aps.Add().spec()})
backend = functools.cache(CpuBackend)


class Job(RuleBasedStateMachine):
    """Sessions come and go and write block by block. NumPy keeps what the table should hold."""

    @initialize(servers=st.integers(1, 3))
    def begin(self, servers):
        self.lead = Lead(Placement(servers))
        self.stores = [Store(backend(), Rulebook(), 2**30) for _ in range(servers)]
        for index, store in enumerate(self.stores):
            store.index, store.placement = index, Placement(servers)
        self.parts = shards.split(LAYOUT.size, servers)
        self.want, self.table = None, None
        self.joined = 0
        self.attaching, self.meeting, self.writers = set(), set(), set()
        self.initialiser = None
        self.barriers = {}  # passed, by session

    def settle(self):
        events, answers = self.lead.take()
        for event in events:
            for store in self.stores:
                store.apply(event)
            if isinstance(event, m.Ended):
                for sessions in self.attaching, self.meeting, self.writers:
                    sessions.discard(event.session)
                if self.initialiser == event.session:
                    self.initialiser = self.want = None
        for session, _, answer in answers:
            assert not isinstance(answer, m.Refusal), answer
            if isinstance(answer, m.Joined):
                self.barriers[session] = answer.barriers
            elif isinstance(answer, m.Attached):
                self.attached(session, answer)
            elif isinstance(answer, m.Done) and session in self.meeting:
                self.meeting.remove(session)
                self.barriers[session] += 1

    def attached(self, session, answer):
        self.attaching.remove(session)
        self.table = answer.table
        if answer.initialise:
            assert self.want is None, "a second initialiser was elected"
            self.initialiser, self.want = session, np.zeros(LAYOUT.size, np.float32)
        else:
            assert self.want is not None
            assert not self.initialiser
            self.writers.add(session)

    def ask(self, session, request):
        self.lead.request(session, 1, request)
        self.settle()

    def write(self, session, server, kind, value):
        table = self.stores[server].table(self.table)
        cursor = self.stores[server].cursor(session, table)
        start, stop = table.shard.blocks[cursor.block]
        slot = None if kind == SKIP else backend().take()
        if slot:
            slot.array(np.dtype("float32"))[:] = value
        table.write(cursor, kind, slot, 0)
        if slot and np.isfinite(value):
            block = self.want[self.parts[server].offset :][start:stop]
            block[:] = value + block * (kind == GRAD)
        elif slot:
            assert cursor.refused.refusal.kind == "NonFiniteError"
        return cursor

    @rule()
    def join(self):
        self.joined += 1
        self.ask(self.joined, m.Join(f"w{self.joined}", "t", False, 1, None))
        self.attaching.add(self.joined)
        self.ask(self.joined, m.Attach(TABLE))

    @precondition(lambda self: self.initialiser)
    @rule()
    def initialise(self):
        session = self.initialiser
        for server in range(len(self.stores)):
            while self.write(session, server, ASSIGN, session).block:
                pass
        self.initialiser = None
        self.writers.add(session)
        self.ask(session, m.Initialised(self.table))

    @precondition(lambda self: self.writers - self.meeting)
    @rule(
        data=st.data(),
        kind=st.sampled_from([GRAD, GRAD, ASSIGN, SKIP]),
        value=st.sampled_from([1, 2, -3, np.nan, np.inf]),
    )
    def write_a_block(self, data, kind, value):
        session = data.draw(st.sampled_from(sorted(self.writers - self.meeting)))
        self.write(session, data.draw(st.integers(0, len(self.stores) - 1)), kind, value)

    @precondition(lambda self: self.writers - self.meeting)
    @rule(data=st.data())
    def meet(self, data):
        session = data.draw(st.sampled_from(sorted(self.writers - self.meeting)))
        self.meeting.add(session)
        self.ask(session, m.Barrier(self.barriers[session] + 1))

    @precondition(lambda self: self.lead.members)
    @rule(data=st.data(), quietly=st.booleans())
    def die(self, data, quietly):
        session = data.draw(st.sampled_from(sorted(self.lead.members)))
        if not quietly:
            self.lead.disconnected(session)
            self.lead.tick(2 * GRACE_SECONDS)
            self.settle()
        self.lead.end(session, "it died")
        self.settle()

    @invariant()
    def values_are_those_of_whole_finite_blocks(self):
        if self.writers:
            values = [store.table(self.table).shard.values for store in self.stores]
            np.testing.assert_array_equal(np.concatenate(values), self.want)

    @invariant()
    def only_initialised_values_are_served(self):
        for store in self.stores:
            served = [table.id for table in store.tables.values() if not table.initialiser]
            assert served == ([] if self.initialiser or self.want is None else [self.table])

    @invariant()
    def versions_differ_only_by_writes_under_way(self):
        for store in self.stores:
            for table in store.tables.values():
                shard, cursors = table.shard, table.cursors.values()
                ahead = [sum(c.block > b for c in cursors) for b in range(len(shard.blocks))]
                assert len(set(np.subtract(shard.versions, ahead))) == 1

    @invariant()
    def someone_can_go_on_and_ranks_are_distinct(self):
        members = self.lead.members
        assert not members or set(members) - self.attaching - self.meeting
        assert len({member.rank for member in members.values()}) == len(members)
        assert all(set(store.sessions) == set(members) for store in self.stores)


TestJob = Job.TestCase
TestJob.settings = settings(max_examples=60, stateful_step_count=40)
