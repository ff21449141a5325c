"""Reading a table at a cut, so that each write is either wholly there or not at all."""

import asyncio

from aps.arrays.buffer import Buffer
from aps.clientside.table import RemoteTable
from aps.protocol import messages as m


async def change_after(table: RemoteTable, version: int) -> None:
    """Until every shard is past `version`, and has closed this worker's own rounds."""
    await table.opened()
    session = table.session
    await session.ask_all(m.Watch(table.id, version))


async def snapshot(table: RemoteTable, target: Buffer) -> int:
    """Fill `target`, unless it holds that very cut already. Return its version."""
    session = table.session
    await change_after(table, -1)
    while True:
        epochs = session.epochs
        try:
            taken = await session.ask(m.TakeSnapshot(table.id), m.Taken)
            unchanged = table.is_current_in(target, taken.total)
            if not unchanged:
                table.pull(operation := table.begin(), target, taken.cut)
                table.note_pulled(None)
                await operation
        except asyncio.CancelledError:
            session.tell(m.Release(0))
            raise
        released = await session.ask(m.Release(taken.cut), m.Released)
        # A reader that is too slow gets live values, and so does one whose shard has failed over.
        if unchanged or (released.kept and epochs == session.epochs):
            table.note_pulled(target)
            return taken.version
