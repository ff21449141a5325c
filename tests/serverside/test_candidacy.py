"""Whom a spare must wait for before it claims a shard, when etcd's keys are old."""

import pytest

from aps.discovery.records import Node, Record
from aps.protocol.messages import Welcome
from aps.serverside.election import actions as do
from aps.serverside.election.candidacy import Candidate, decide
from aps.serverside.election.view import Absence, Greet, View

ME = Node("a", "here:7000", 1, 1)
PRIMARY = Node("b", "there:7000", 1, 1)
BACKUP = Node("c", "yonder:7000", 1, 1)
RECORD = Record(1, PRIMARY, BACKUP, instance=5)


def welcome(node, instance=0):
    return Welcome(instance, "cpu", 30, None, (), standby=True, full=bool(instance), node=node)


def view(other, backup_says, *, forgotten):
    """The primary is dead, and `other` is the only other server with a lease."""
    return View(
        me=ME,
        records={} if forgotten else {0: RECORD},
        nodes=[ME, other],
        known={RECORD.instance: (0, RECORD)},
        forgotten={RECORD.instance} if forgotten else (),
        answers={Greet(PRIMARY): Absence.GONE, Greet(BACKUP): backup_says},
    )


@pytest.mark.parametrize(
    ("answer", "action"),
    [
        (Absence.SILENT, do.Wait),
        (welcome(BACKUP.number, RECORD.instance), do.Wait),
        (welcome(0xD), do.Claim),
        (Absence.GONE, do.Claim),
    ],
)
def test_another_key_with_the_backups_address_doesnt_prove_it_dead(answer, action):
    namesake = Node("d", BACKUP.address, 1, 1)
    assert isinstance(decide(view(namesake, answer, forgotten=False), Candidate()), action)


@pytest.mark.parametrize(
    ("instance", "action", "holder"),
    [(RECORD.instance, do.Wait, Absence.SILENT), (6, do.Claim, Absence.GONE)],
)
def test_a_forgotten_shard_waits_for_its_backup_only_while_that_has_it(instance, action, holder):
    seen = view(BACKUP, welcome(BACKUP.number, instance), forgotten=True)
    assert isinstance(decide(seen, Candidate()), action)
    assert seen.holder(RECORD) is holder
