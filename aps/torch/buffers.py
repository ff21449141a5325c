"""Buffers, such as BatchNorm's statistics, change in the forward pass and have no gradient.

Where workers go in step, all take those of the lowest rank, as under DistributedDataParallel.
Otherwise each keeps its own, and the job has the latest that any has sent.
"""

import logging

from aps.clientside.binding import Work
from aps.protocol.frames import ASSIGN
from aps.torch.inventory import first_non_finite
from aps.torch.tables import Tables

log = logging.getLogger("aps")


def share_buffers(tables: Tables, *, in_step: bool, copy: bool = False) -> Work[None]:
    """Unless it is `in_step`, the work only queues them. With `copy`, they are free at once."""
    part, inventory = tables.buffers, tables.inventory
    if not part:
        return _nothing
    if broken := first_non_finite(inventory.watched(part.layout.names)):
        log.warning("buffer %r holds NaN or infinity, so the job's buffers replace ours", broken)
    if in_step:
        return part.binding.average(0 if broken else 1)
    if broken:
        pull = part.binding.pull()

        async def restore() -> None:
            await pull()

        return restore
    source = part.binding.target()
    if copy:
        source = part.values({name: inventory.tensors[name].clone() for name in part.layout.names})

    async def publish() -> None:
        table = part.binding.live()
        table.push(table.begin(), ASSIGN, source, check_finite=False)

    return publish


async def _nothing() -> None:
    pass
