from aps.control.group import Member
from aps.control.lead import Lead
from aps.protocol import messages as m
from aps.serverside.journal import Journal
from aps.spec.placement import Placement


def test_a_session_that_joins_twice_gives_way_to_the_next_in_its_rank():
    journal, first = Journal(), Member(1, "first", "params", 1, rank=0)
    for news in "joined", "evicted", "joined", "evicted":
        journal.on_news(news, first, "")
    for session in 2, 3:
        journal.on_news("joined", Member(session, f"w{session}", "params", 1, session - 2), "")
    shown = journal.read(Lead(Placement()), m.Survey())
    assert [(each.name, each.state) for each in shown.clients] == [
        ("w2", "present"),
        ("w3", "present"),
    ]
