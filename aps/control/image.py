"""The lead as plain data, for its backup. Its catalog is left out, since any store has that."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from aps.control import controller
from aps.control.catalog import CatalogEntry
from aps.control.controller import Dispatcher
from aps.control.group import Group, Member
from aps.control.lead import Lead
from aps.protocol import messages as m
from aps.spec.consistency import Consistency

RETURN_SECONDS = 5.0  # for clients to find a new lead, before they count as lost


class GroupImage(Struct, frozen=True):
    name: str
    consistency: Consistency | None
    paced: bool
    published: m.Roster | None
    barriers: int
    seen: dict[int, int]
    members: list[Member]
    controllers: list[controller.DispatcherImage]


class LeadImage(Struct, frozen=True):
    groups: list[GroupImage] = []
    decided: int = 0
    tables: int = 0  # made so far, as are the next two
    cuts: tuple[int, int] = (0, 0)  # for snapshots, and for checkpoints
    checkpoints: int = 0
    returning: list[tuple[tuple[str, int], float]] = []


def image_of(lead: Lead) -> LeadImage:
    groups = [
        GroupImage(
            g.name, g.consistency, g.paced, g.published, g.barriers, g.seen,
            list(g.members.values()),
            [each.image(g.name) for each in g.controllers],
        )
        for g in lead.groups.values()
    ]  # fmt: skip
    made = lead.catalog.made, (lead.cuts.made, lead.save_cuts.made), lead.saves.made
    return LeadImage(groups, lead.decided, *made, list(lead.returning.items()))


def restored(
    tables: Iterable[m.Declaration], plans: Iterable[m.PlanState], checkpoints: int
) -> LeadImage:
    """A lead with no members, for a job that begins from a checkpoint or from nothing."""
    groups: dict[str, GroupImage] = {}
    for table in sorted(tables, key=lambda table: not table.loose):
        groups[table.group] = GroupImage(table.group, table.consistency, False, None, 0, {}, [], [])
    for plan in plans:
        if plan.group in groups:
            groups[plan.group].controllers.append(controller.DispatcherImage(plan))
    return LeadImage(list(groups.values()), checkpoints=checkpoints)


def impose(lead: Lead, image: LeadImage, tables: Iterable[CatalogEntry]) -> None:
    lead.decided, lead.catalog.made = image.decided, image.tables
    (lead.cuts.made, lead.save_cuts.made), lead.saves.made = image.cuts, image.checkpoints
    lead.returning = dict(image.returning)
    for entry in tables:
        lead.catalog.adopt(entry)
    for each in image.groups:
        group = lead.groups[each.name] = Group(each.name)
        group.consistency, group.paced = each.consistency, each.paced
        group.published, group.barriers, group.seen = each.published, each.barriers, each.seen
        group.controllers = list(map(Dispatcher.of, each.controllers))
        for known in each.members:
            member = replace(known, disconnected=-RETURN_SECONDS)
            group.members[member.session] = lead.members[member.session] = member
        group.announced = m.Status(workers=group.size, gathered=not group.missing)
