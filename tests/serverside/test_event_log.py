"""A lead that has taken over must not go on with shards that have had events which it lacks."""

import pytest

from aps.control.image import LeadImage
from aps.kernels.cpu import CpuBackend
from aps.protocol import messages as m
from aps.serverside.backup import ops
from aps.serverside.event_log import OUT_OF_STEP, EventLog
from aps.serverside.replica import Replica
from aps.spec.placement import Placement
from aps.store.rulebook import Rulebook
from aps.store.store import Store

LEAD, OTHER = 1, 2
JOB = m.ServerId(LEAD, "lead:1", "lead"), m.ServerId(OTHER, "other:1", "other")


class Sent(list):
    def send(self, body, number=0):
        self.append(number)


class Lead:
    def __init__(self, standing):
        self.faults, self.sent = [], Sent()
        store = Store(CpuBackend(), Rulebook(), 10**6)
        self.replica = Replica(store, standing, on_event=lambda *event: self.log.append(*event))
        self.log = EventLog(self.replica, lambda report: None, self.faults.append)

    def decide(self, count):
        events = [m.Admitted(session, True) for session in range(count)]
        self.replica.apply(ops.Decided(events, LeadImage(), self.log.last_delivered))

    def hear(self, event):
        self.log.hear(self.sent, m.Following(OTHER, event))

    def successor(self):
        begin = ops.Begin(self.replica.standing, 0, Placement(2), {}, {}, {}, 0)
        return Lead(ops.decode(m.Copy(m.encode(begin))).standing)


@pytest.mark.parametrize("takeovers", [0, 1])
def test_an_old_copy_is_found_though_it_has_made_up_the_count(takeovers):
    lead = Lead(ops.Standing(LEAD, job=JOB, applied=5))
    lead.decide(4)
    for _ in range(takeovers):
        lead = lead.successor()
    lead.hear(event=7)
    assert ([str(fault) for fault in lead.faults], lead.sent) == ([OUT_OF_STEP], [])
    assert lead.successor().replica.standing.out_of_step


def test_a_successor_goes_on_with_a_shard_that_was_in_step():
    lead = Lead(ops.Standing(LEAD, job=JOB, applied=5))
    lead.hear(event=5)
    lead.decide(4)
    (lead := lead.successor()).hear(event=9)
    assert lead.faults == []
    assert lead.sent
