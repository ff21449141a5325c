"""The one way into a shard, which a primary and its backup share."""

import asyncio
from collections.abc import Callable

from aps.base import runtime
from aps.base.errors import ApsError, LimitError
from aps.kernels.base import Slot
from aps.protocol import messages as m
from aps.protocol.job import index_of
from aps.protocol.reports import Saving
from aps.serverside.backup import ops
from aps.serverside.backup.feed import Feed
from aps.store.cursor import Cursor
from aps.store.staging import Staging
from aps.store.store import Needs, Store
from aps.store.table import Table

REFUSALS_KEPT = 1024


class Replica:
    """One copy of a shard: its store, and its standing in the job.

    Once a job is founded, `write` and `apply` are the only calls that change either. A primary's
    replica passes each call down its `feed`, and the backup makes the same call on its own replica.
    So they stay equal, refusals included. Only a lack of memory can strike one and not the other:
    a backup then gives up, and a primary has its backup catch up afresh.

    `on_event(number, event)` hears of each of the lead's events, once it has been applied.
    """

    def __init__(
        self,
        store: Store,
        standing: ops.Standing,
        feed: Feed | None = None,
        on_event: Callable[[int, m.Event], None] = lambda number, event: None,
    ) -> None:
        self.store, self.standing = store, standing
        self._feed, self._on_event = feed, on_event

    @property
    def fed(self) -> bool:
        """Is there a backup to tell?"""
        return bool(self._feed and self._feed.stream)

    def write(self, table: Table, cursor: Cursor, kind: int, slot: Slot | None, seen: int) -> None:
        """Take the block at the cursor. It is a plain call, so that it allocates nothing."""
        if (feed := self._feed) and feed.stream:
            feed.write(cursor.session, table, kind, cursor.block, slot, seen)
        table.write(cursor, kind, slot, seen)

    def apply(self, op: ops.Change) -> None:
        """An op is fed first, so that whatever it makes this server say waits for the backup."""
        match op:
            case ops.Agree():
                table = self.store.table(op.terms.table)
                self.store.agree(table, self.store.cursor(op.session, table), op.terms)
                self._pass_on(op)  # this one says nothing, and may be refused
            case ops.Skip():
                self._pass_on(op)
                self.store.skip_rounds(op.session, op.rounds)
            case ops.Decided():
                self._pass_on(op)
                self._decide(op)
            case ops.InStep():
                self._pass_on(op)
                del self.standing.unchecked[op.instance]
            case ops.OutOfStep():
                self._pass_on(op)
                self.standing.out_of_step = True
            case ops.Stage():
                self._pass_on(op)
                index = index_of(op.move.new_job, self.standing.instance)
                self.store.staging = Staging(self.store, op.move, index)
            case ops.Unstage():
                self._pass_on(op)
                self.store.unstage(op.move)
                runtime.current().collect_soon()
            case _:
                self._stage(op)
                self._pass_on(op)

    def _stage(self, op: ops.Staged) -> None:
        staging, standing = self.store.staging, self.standing
        assert staging
        if isinstance(op, ops.Outlines):
            for outline in op.outlines:
                staging.outline(outline)
        elif isinstance(op, ops.Ready):
            staging.finish(last := op.last)
            if self.store.index == m.OUTSIDE:  # so that the lead's next event is its first
                standing.applied, standing.founding = last.event, last.founding
                standing.begun, standing.founded_with = last.checkpoint, -1
        else:
            staging.put(op)

    def _pass_on(self, op: ops.Change) -> None:
        if self._feed and self._feed.stream:
            self._feed.send(op)

    def _decide(self, op: ops.Decided) -> None:
        standing, short = self.standing, False
        standing.lead, standing.kept = op.lead, [e for e in standing.kept if e[0] > op.delivered]
        for event in op.events:
            standing.applied += 1
            if op.lead:
                standing.kept.append((standing.applied, event))
            try:
                self.store.apply(event)
            except ApsError as error:  # changes are checked first, so it lost a race with another
                self._refuse(error)
            except MemoryError:
                short, refusal = True, LimitError("the server is out of memory; add servers")
                if not self._feed:
                    raise refusal from None
                self._refuse(refusal)
            self._note(event)
            self._on_event(standing.applied, event)
        if short and self._feed:
            self._feed.restart()

    def _refuse(self, error: ApsError) -> None:
        refusals = self.standing.refusals
        refusals[self.standing.applied] = m.Refusal.of(error)
        if len(refusals) > REFUSALS_KEPT:
            del refusals[min(refusals)]

    def _note(self, event: m.Event) -> None:
        standing = self.standing
        match event:
            case m.Moved():
                standing.job = event.job
                runtime.current().collect_soon()  # the old shards
            case m.Thawed():
                runtime.current().collect_soon()
            case m.Hold() if event.checkpoint:
                standing.begun = event.checkpoint
            case m.Saved() if event.error:
                standing.saving.error = event.error
            case m.Saved() if event.checkpoint > standing.saving.checkpoint:
                standing.saving = Saving(event.checkpoint, runtime.current().time())


async def compile_off_loop(needs: Needs, store: Store) -> None:
    if not store.backend.has(needs.dtypes, needs.variants):
        await asyncio.to_thread(needs.compile, store.backend)
