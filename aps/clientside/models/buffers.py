"""Buffers, such as BatchNorm's statistics, change in the forward pass and have no gradient.

Where workers go in step, all take those of the lowest rank, as under DistributedDataParallel, and
`Averaging` averages the statistics among them. Otherwise each worker keeps its own, and the job
has the latest that any has sent.
"""

import logging
from functools import partial

from aps.base.loops import everyone
from aps.clientside.binding import Work
from aps.clientside.models.model import Model
from aps.clientside.models.table import ModelTable
from aps.clientside.models.tables import ModelTables

log = logging.getLogger("aps")


def share_buffers(
    tables: ModelTables, *, in_step: bool, weight: int = 1, copy: bool = False
) -> list[Work[None]]:
    """Unless they are `in_step`, the work only queues them. With `copy`, they are free at once."""
    return [_share(table, tables.model, in_step, weight, copy) for table in tables.buffers]


async def together(works: list[Work[None]]) -> None:
    if len(works) == 1:
        await works[0]()
    elif works:
        await everyone(work() for work in works)


def _share(table: ModelTable, model: Model, in_step: bool, weight: int, copy: bool) -> Work[None]:
    if broken := model.spoilt(table.names):
        log.warning("buffer %r holds NaN or infinity, so the job's buffers replace ours", broken)
        return partial(_restore, table, table.average(0) if in_step else None)
    if in_step:
        return table.average(weight)
    push = table.publish(model.copies(table.names) if copy else None)

    async def publish() -> None:
        push()

    return publish


async def _restore(table: ModelTable, meet: Work[None] | None) -> None:
    await table.pull()()
    if meet:
        await meet()
