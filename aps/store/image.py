"""A table as plain data, apart from its arrays.

A `Description` is the same on every shard, and is all that a checkpoint needs. An `TableImage` adds
where each write and round has got to on one shard, which a backup needs too.
"""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from aps.base.errors import MismatchError
from aps.protocol import messages as m
from aps.spec.consistency import Sync
from aps.spec.rules import RuleSpec
from aps.store import accumulator
from aps.store.accumulator import Tally
from aps.store.cursor import Cursor
from aps.store.dense import Update, state_places
from aps.store.rounds import State as RoundsState
from aps.store.store import Needs, Store, footprint
from aps.store.table import Table


class Description(Struct, frozen=True):
    table: m.Declaration
    home: m.Count | None
    rules: list[RuleSpec]
    groups: list[m.Count]  # which of those each tensor takes
    own_rules: bool
    version: Annotated[int, Meta(ge=0, le=2**62)] = 0
    flaws: tuple[m.Flaw, ...] = ()

    def __post_init__(self) -> None:
        tensors = len(self.table.layout.names) if self.rules else 0
        if len(self.groups) != tensors or max(self.groups, default=-1) >= len(self.rules):
            raise MismatchError(f"table {self.table.name!r} lacks a rule for some tensor")


class TableImage(Struct, frozen=True, tag=True):
    id: int
    description: Description
    initialiser: int | None
    equipment: list[m.Equip]
    arrays: list[int]
    versions: list[int]
    steps: list[tuple[int, int, int]]
    cursors: list[tuple[int, bool, bool, int, int, int, m.Terms, int, int, m.Refused | None]]
    rounds: RoundsState | None
    tallies: dict[int, tuple[bool, frozenset[int], float, int, bool, bool, int | None, m.Terms]]
    assignments: tuple[dict[int, int], bool, bool, set[int]]


def describe(table: Table) -> Description:
    places = {rule: place for place, rule in enumerate(dict.fromkeys(table.shard.rules))}
    specs, groups = [rule.spec() for rule in places], [places[r] for r in table.shard.rules]
    return Description(table.declaration, table.home, specs, groups, table.own_rules)


def needs_of(store: Store, description: Description, size: int) -> Needs:
    """What `revive` would take, for a shard of that many elements."""
    layout, needs = description.table.layout, Needs()
    rules, gathers = (
        store.rulebook.build(description.rules),
        isinstance(description.table.consistency, Sync),
    )
    needs.add(layout, rules, footprint(layout, size, 1 + len(state_places(rules)) + gathers))
    needs.variants.update(accumulator.variants(layout) if gathers else ())
    return needs


def revive(store: Store, number: int, description: Description) -> Table:
    """Add the table, ready to serve, with arrays of zeros."""
    declared = m.Declared(number, replace(description.table, first_round=0), 0, description.home)
    table = store.build(declared)
    rules = store.rulebook.build(description.rules)
    table.shard.set_rules([rules[group] for group in description.groups])
    table.shard.versions = [description.version] * len(table.shard.versions)
    table.initialiser, table.own_rules = None, description.own_rules
    table.assignments.pushed = "torn, and trained since" in description.flaws
    table.assignments.torn = table.assignments.pushed or "torn" in description.flaws
    store.add(table)
    return table


def image_of(table: Table) -> TableImage:
    shard, assignments = table.shard, table.assignments
    cursors = [
        (c.session, c.readonly, c.initial, c.sequence, c.block, c.kind, c.terms, c.staleness,
         c.pulled, c.refused)
        for c in table.cursors.values()
    ]  # fmt: skip
    tallies = {
        block: (t.averaging, t.absent, t.weight, t.staleness, t.begun, t.divided, t.rank, t.terms)
        for block, t in (table.accumulator.tallies.items() if table.accumulator else ())
    }
    return TableImage(
        table.id, describe(table), table.initialiser, table.equipment, list(shard.arrays),
        shard.versions, shard.steps(), cursors, table.rounds.state if table.rounds else None,
        tallies, (assignments.completed, assignments.torn, assignments.pushed, assignments.intact),
    )  # fmt: skip


def impose(store: Store, table: Table, image: TableImage) -> None:
    """Bring a revived table, once it is equipped, to where the image's was."""
    shard, assignments = table.shard, table.assignments

    def updates(terms: m.Terms) -> list[Update]:
        shard.isolate(terms.absent)
        return shard.arrange(store.rulebook.build(terms.rules), terms.groups)

    for number in image.arrays:
        shard.array(number)
    shard.set_steps(image.steps)
    table.initialiser, shard.versions = image.initialiser, image.versions
    table.cursors = {c[0]: Cursor(*c[:7], updates(c[6]), *c[7:]) for c in image.cursors}
    if table.rounds and image.rounds:
        table.rounds.state = image.rounds
    if table.accumulator:
        table.accumulator.tallies = {n: Tally(*t, updates(t[-1])) for n, t in image.tallies.items()}
    assignments.completed, assignments.torn, assignments.pushed, assignments.intact = (
        image.assignments
    )
    store.charge(table)
    table.changed()
