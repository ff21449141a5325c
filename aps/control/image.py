"""The lead as plain data, for its backup. Its catalog is left out, since any store has that."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import asdict, replace

from aps.control.catalog import CatalogEntry
from aps.control.controller import Dispatcher, DispatcherImage
from aps.control.group import Group
from aps.control.lead import Lead
from aps.protocol import messages as m

RETURN_SECONDS = 5.0  # for clients to find a new lead, before they count as lost


class LeadImage(Struct, frozen=True, kw_only=True):
    groups: list[Group] = []
    controllers: list[DispatcherImage] = []  # each names its group
    decided: int = 0
    tables: int = 0  # made so far, as are the next three
    snapshot_cuts: int = 0
    checkpoint_cuts: int = 0
    checkpoints: int = 0
    returning: list[tuple[tuple[str, int], float]] = []


def image_of(lead: Lead) -> LeadImage:
    groups = list(lead.groups.values())
    return LeadImage(
        groups=groups,
        controllers=[each.image(group.name) for group in groups for each in group.controllers],
        decided=lead.decided,
        tables=lead.catalog.made,
        snapshot_cuts=lead.cuts.made,
        checkpoint_cuts=lead.save_cuts.made,
        checkpoints=lead.saves.made,
        returning=list(lead.returning.items()),
    )


def restored(
    tables: Iterable[m.Declaration], plans: Iterable[m.PlanState], checkpoints: int
) -> LeadImage:
    """A lead with no members, for a job that begins from a checkpoint or from nothing."""
    loose_first = sorted(tables, key=lambda table: not table.loose)
    groups = {table.group: Group(table.group, table.consistency) for table in loose_first}
    controllers = [DispatcherImage(plan) for plan in plans if plan.group in groups]
    return LeadImage(groups=list(groups.values()), controllers=controllers, checkpoints=checkpoints)


def impose(lead: Lead, image: LeadImage, tables: Iterable[CatalogEntry]) -> None:
    lead.decided, lead.catalog.made = image.decided, image.tables
    lead.cuts.made, lead.save_cuts.made = image.snapshot_cuts, image.checkpoint_cuts
    lead.saves.made, lead.returning = image.checkpoints, dict(image.returning)
    for entry in tables:
        lead.catalog.adopt(entry)
    for known in image.groups:
        group = lead.groups[known.name] = Group(**asdict(known))
        group.members = {
            session: replace(member, disconnected=-RETURN_SECONDS)
            for session, member in known.members.items()
        }
        group.announced = m.Status(workers=group.size, gathered=not group.missing)
        lead.members.update(group.members)
    for controller in image.controllers:
        lead.groups[controller.state.group].controllers.append(Dispatcher.of(controller))
