"""Buffers, such as BatchNorm's statistics, change in the forward pass and have no gradient.

Where workers go in step, all take those of the lowest rank, as under DistributedDataParallel.
Otherwise each keeps its own, and the job has the latest that any has sent.
"""

import logging

from aps.clientside.binding import Work
from aps.clientside.models.tables import ModelTables
from aps.torch.inventory import Inventory, first_non_finite

log = logging.getLogger("aps")


def share_buffers(
    tables: ModelTables, inventory: Inventory, *, in_step: bool, copy: bool = False
) -> Work[None]:
    """Unless it is `in_step`, the work only queues them. With `copy`, they are free at once."""
    if not (table := tables.buffers):
        return _nothing
    if broken := first_non_finite(inventory.watched(table.names)):
        log.warning("buffer %r holds NaN or infinity, so the job's buffers replace ours", broken)
    if in_step:
        return table.average(0 if broken else 1)
    if broken:
        pull = table.pull()

        async def restore() -> None:
            await pull()

        return restore
    copies = {name: inventory.tensors[name].clone() for name in table.names} if copy else None
    push = table.publish(copies)

    async def publish() -> None:
        push()

    return publish


async def _nothing() -> None:
    pass
