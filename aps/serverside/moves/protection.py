"""Making sure that a job has something to go back to, if a lent server vanishes."""

from collections.abc import Callable

from aps.base import runtime
from aps.base.errors import CheckpointError
from aps.base.loops import ticks
from aps.control.lead import Lead
from aps.protocol import messages as m
from aps.serverside.backup.ops import Standing
from aps.serverside.moves.pool import Candidate, Pool

SETTLE_SECONDS = 1.0  # for new tables to stop coming, before they are saved
RETRY_SECONDS = 30.0

UNPROTECTED = (
    "a lent server may vanish, and the job has nothing to go back to; start the job with "
    "--checkpoint-dir, or have a spare that can back this server up"
)


class Protection:
    """In a job with a folder, a new server that has no backup gets a share only once every table is
    in a checkpoint, and a table that is made later is soon saved too. The `Balancer` calls it.
    """

    def __init__(
        self, lead: Lead, pool: Pool, standing: Standing, carry_out: Callable[[], None], saves: bool
    ) -> None:
        self._lead, self._pool, self._standing = lead, pool, standing
        self._carry_out, self._saves = carry_out, saves
        self._tables, self._due = 0, 0.0

    def covers(self, each: Candidate) -> bool:
        return each.server.kind != "lent" or each.vitals.backed_up or self._saves

    def save_new_tables(self) -> None:
        now, tables = runtime.now(), self._lead.catalog.count_ready()
        if tables != self._tables:
            self._tables, self._due = tables, now + SETTLE_SECONDS
        elif now >= self._due and self._is_exposed(self._standing.job):
            self._due = now + RETRY_SECONDS
            self._ask_to_save()

    async def save_before(self, job: m.Servers) -> None:
        """Raises if that job would need a checkpoint, and none can be saved."""
        if self._is_exposed(job):
            self._ask_to_save()
            async for _ in ticks(0.01):
                if not self._lead.saves.attempt:
                    break
            if error := self._standing.saving.error:
                raise CheckpointError(error)

    def _is_exposed(self, job: m.Servers) -> bool:
        """Would the loss of one of its later servers take tables that no checkpoint has?"""
        late = (self._pool.candidates.get(each.instance) for each in job if each.kind != "founder")
        unsaved = self._saves and self._lead.saves.tables < self._lead.catalog.count_ready()
        return unsaved and any(each and not each.vitals.backed_up for each in late)

    def _ask_to_save(self) -> None:
        if not self._lead.saves.attempt:
            self._lead.saves.ask()
            self._carry_out()
