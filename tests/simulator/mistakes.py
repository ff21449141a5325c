"""Mistakes to put back, one at a time, to show that the simulator finds them."""

import importlib
import inspect
import textwrap

# By name: the function, a part of its source, and what takes that part's place
MISTAKES = {
    "an empty server displaces a full one": (
        "serverside.election.tenure:_contest",
        "if record and record.primary != own.primary and (yielding := _against(view, me, record)):",
        "if record and record.primary != own.primary and (yielding := _stand_down(tenure)):",
    ),
    "SIGTERM doesn't wait for the backup": (
        "serverside.departure:Departure._as_primary",
        "await self._await_backup(primary)",
        "False",
    ),
    "a restore forgets that a table is torn": (
        "control.saves:Saves._commit",
        "for found in cut.torn, *(",
        "for found in {}, *(",
    ),
    "SIGTERM doesn't save": (
        "serverside.departure:Departure.save",
        "await self._roles.primary.save()",
        "raise CheckpointError('no')",
    ),
    "a restore says nothing": (
        "serverside.leader:Leader.begin",
        'log.warning("%s", restoration)',
        "pass",
    ),
    "a dead worker holds up cuts": (
        "control.lead:Lead._clear_way_for_cuts",
        "and not member.present:",
        "and False:",
    ),
    "a cursor takes a block out of turn": (
        "serverside.data_connection:DataConnection._write",
        "block == cursor.block and ",
        "",
    ),
    "a backup forgets how far the schedule has got": (
        "store.image:impose",
        "image.tallies, image.leading",
        "image.tallies, None",
    ),
    "a reset leaves the rule's state": (
        "store.dense:DenseShard.clear_state",
        "if self.state else ()",
        "if False else ()",
    ),
    "a pull overtakes its own write": (
        "store.cursor:Cursor.passed",
        "> (sequence, block)",
        ">= (sequence, block)",
    ),
    "a fence admits one write too many": (
        "store.fence:Fence.admits",
        "self.owed.get(cursor.session, 0)",
        "self.owed.get(cursor.session, 0) + 1",
    ),
    "a fence doesn't wait for the last write": (
        "store.fence:Fence.owing",
        "sequence <= last",
        "sequence < last",
    ),
    "a move leaves the open round's sum behind": (
        "serverside.moves.source:dense_piece",
        "if gathers and tally and tally.begun else",
        "if False else",
    ),
    "a move misses the rows that change": (
        "store.rows:Changes.note",
        "self.stamps[rows] = self._clock",
        "pass",
    ),
    "a write that was before a move is sent again": (
        "clientside.transfer:Transfer.succeed",
        "sequence - 1 if sequence else ",
        "",
    ),
    "the gate opens one position early": (
        "serverside.backup.feed:Feed.on_frame",
        "self.gate.open_to(reached)",
        "self.gate.open_to(reached + 1)",
    ),
    "the gate opens before the backup is struck": (
        "serverside.backup.feed:Feed.on_lost",
        "self._on_change()",
        "self.gate.open_to(10**9), self._on_change()",
    ),
}


def make(name):
    if name:
        function, mistaken = rewritten(name)
        function.__code__ = mistaken.__code__


def rewritten(name):
    """The function that the mistake is in, and that function with the mistake."""
    where, old, new = MISTAKES[name]
    module, _, path = where.partition(":")
    function = module = importlib.import_module(f"aps.{module}")
    for part in path.split("."):
        function = getattr(function, part)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{where} no longer has {old!r}"
    body = textwrap.indent(source.replace(old, new), "    ")
    exec(f"class Holder:\n{body}", vars(module), names := {})  # in a class, for `super()`
    return function, vars(names["Holder"])[function.__name__]
