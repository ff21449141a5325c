"""Whom each session is waiting for: in words for its log, and as stalls for a dashboard."""

from collections.abc import Mapping, Sequence

from aps.control.group import Group, Member
from aps.protocol.messages import HoldUp
from aps.protocol.reports import Stall

NAMED = 5


class Waits:
    def __init__(self, members: Mapping[int, Member], groups: Mapping[str, Group]) -> None:
        self._members, self._groups = members, groups
        self._hold_ups: dict[int, dict[int, HoldUp]] = {}  # by server, then session

    def hear(self, server: int, hold_ups: Sequence[HoldUp]) -> None:
        self._hold_ups[server] = {session: each for each in hold_ups for session in each.waiting}

    def of(self, member: Member) -> str | None:
        group = self._groups[member.group]
        if member.barrier > group.barriers:
            return f"at a barrier for {_listed(group, [late.name for late in group.laggards()])}"
        if group.awaits_order(member.session):
            assignees = group.controllers[-1].assignees
            busy = [
                self._members[s].name
                for s, assignee in assignees.items()
                if assignee.request is None
            ]
            return f"for an order, until the work of {_listed(None, busy)} is done"
        for hold_ups in self._hold_ups.values():
            if held := hold_ups.get(member.session):
                names = [self._members[s].name for s in held.laggards if s in self._members]
                if names or group.missing:
                    return f"in round {held.round} of {held.table!r} for {_listed(group, names)}"
        return None

    def stalls(self) -> list[Stall]:
        found = {
            Stall(g.name, "barrier", g.barriers + 1, tuple(late.session for late in g.laggards()))
            for g in self._groups.values()
            if g.waiting
        }
        for hold_ups in self._hold_ups.values():
            for session, held in hold_ups.items():
                late = tuple(s for s in held.laggards if s in self._members)
                if (member := self._members.get(session)) and (
                    late or self._groups[member.group].missing
                ):
                    found.add(Stall(member.group, "round", held.round, late))
        return list(found)


def _listed(group: Group | None, names: list[str]) -> str:
    names = [*names[:NAMED], "others"] if len(names) > NAMED else names.copy()
    if group and group.missing:
        names.append(f"{group.missing} of {group.expected} workers that have yet to join")
    return ", ".join(names)
