"""A table as plain data, apart from its arrays.

A `Description` is the same on every shard, and is all that a checkpoint needs. A `TableImage` adds
where each write and round has got to on one shard, which a backup needs too.
"""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from aps.base.errors import MismatchError
from aps.protocol import messages as m
from aps.spec.rules import RuleSpec
from aps.store import accumulator
from aps.store.accumulator import Tally
from aps.store.cursor import Cursor
from aps.store.dense import DenseShard, state_places
from aps.store.fence import Assignments
from aps.store.rounds import RoundsState
from aps.store.store import Needs, Store, footprint
from aps.store.table import Table, copied


class Description(Struct, frozen=True):
    table: m.Declaration
    home: m.Count | None
    rules: list[RuleSpec]
    groups: list[m.Count]  # which of those each tensor takes
    own_rules: bool
    version: Annotated[int, Meta(ge=0, le=2**62)] = 0
    flaws: tuple[m.Flaw, ...] = ()
    steps: m.StepCounts | None = None

    def __post_init__(self) -> None:
        tensors = len(self.table.layout.names) if self.rules else 0
        if len(self.groups) != tensors or max(self.groups, default=-1) >= len(self.rules):
            raise MismatchError(
                f"table {self.table.name!r} lacks a rule for some tensor", table=self.table.name
            )


class TableImage(Struct, frozen=True, tag=True):
    id: int
    description: Description
    initialiser: int | None
    equipment: list[m.Equip]
    arrays: list[int]
    versions: list[int]
    steps: list[tuple[int, int, int]]
    cursors: list[Cursor]
    rounds: RoundsState | None
    tallies: dict[int, Tally]
    assignments: Assignments
    leading: Tally | None = None


def describe(table: Table) -> Description:
    places = {rule: place for place, rule in enumerate(dict.fromkeys(table.shard.rules))}
    specs, groups = [rule.spec() for rule in places], [places[r] for r in table.shard.rules]
    steps = copied(table.step_counts)
    return Description(table.declaration, table.home, specs, groups, table.own_rules, steps=steps)


def needs_of(store: Store, description: Description, size: int) -> Needs:
    """What `revive` would take, for a shard of that many elements."""
    layout, needs = description.table.layout, Needs()
    rules, gathers = store.rulebook.build(description.rules), description.table.mode.gathers
    needs.add(layout, rules, footprint(layout, size, 1 + len(state_places(rules)) + gathers))
    needs.variants.update(accumulator.variants(layout) if gathers else ())
    return needs


def revive(
    store: Store, number: int, description: Description, shard: DenseShard | None = None
) -> Table:
    """Add the table, ready to serve. Without a `shard`, its arrays are zeros."""
    declared = m.Declared(number, replace(description.table, first_round=0), 0, description.home)
    table = store.build(declared, shard)
    rules = store.rulebook.build(description.rules)
    table.shard.set_rules([rules[group] for group in description.groups])
    table.shard.versions = [description.version] * len(table.shard.versions)
    table.initialiser, table.own_rules = None, description.own_rules
    table.step_counts = copied(description.steps) or m.StepCounts()
    table.assignments.pushed = "torn, and trained since" in description.flaws
    table.assignments.torn = table.assignments.pushed or "torn" in description.flaws
    store.add(table)
    return table


def image_of(table: Table) -> TableImage:
    """It shares the table's own objects, so encode it at once."""
    return TableImage(
        id=table.id,
        description=describe(table),
        initialiser=table.initialiser,
        equipment=table.equipment,
        arrays=list(table.shard.arrays),
        versions=table.shard.versions,
        steps=table.shard.steps(),
        cursors=list(table.cursors.values()),
        rounds=table.rounds.at if table.rounds else None,
        tallies=table.accumulator.tallies if table.accumulator else {},
        assignments=table.assignments,
        leading=table.accumulator.leading if table.accumulator else None,
    )


def impose(store: Store, table: Table, image: TableImage) -> None:
    """Bring a revived table, once it is equipped, to where the image's was."""
    shard = table.shard
    for number in image.arrays:
        shard.array(number)
    shard.set_steps(image.steps)
    table.initialiser, shard.versions = image.initialiser, image.versions
    table.cursors = {cursor.session: cursor for cursor in image.cursors}
    table.assignments = image.assignments
    if table.rounds and image.rounds:
        table.rounds.at = image.rounds
    if table.accumulator:
        table.accumulator.tallies, table.accumulator.leading = image.tallies, image.leading
    writes: list[Cursor | Tally] = [*image.cursors, *image.tallies.values()]
    for each in [*writes, image.leading] if image.leading else writes:
        if terms := each.terms:
            shard.isolate(terms.absent)
            each.updates = shard.arrange(store.rulebook.build(terms.rules), terms.groups)
    store.charge(table)
    table.changed()
