"""A server's part of a checkpoint, read from the files of however many servers saved it."""

import asyncio
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
from msgspec.structs import replace

from aps.base import limits
from aps.base.errors import LimitError, UsageError
from aps.kernels.base import Backend
from aps.protocol import messages as m
from aps.serverside.checkpoint import manifest, parts
from aps.serverside.checkpoint.manifest import Manifest
from aps.serverside.checkpoint.shardfile import FileReader
from aps.serverside.contacts import Contacts
from aps.serverside.settings import Settings
from aps.shards import Shard
from aps.spec.placement import Homes, Placement
from aps.store import image
from aps.store.dense import DenseShard
from aps.store.rows import RowShard
from aps.store.store import Store


async def caught_up(backend: Backend) -> None:
    """A pause in filling a shard: for the loop's other work, and for a device that is behind."""
    await asyncio.sleep(0)
    while backend.busy:
        await asyncio.sleep(0.001)


class Restorer:
    """Reads the part of the job's server `index` from the checkpoint whose manifest is `text`.

    `requests/founding.py` makes one to `vouch` for a checkpoint, and another to `restore` it. No
    table is added to the store until the memory, the files and the kernels have all been checked.
    A file that this server's folder lacks is first copied there from another server's.
    """

    def __init__(
        self, store: Store, settings: Settings, text: bytes, index: int, job: m.Servers
    ) -> None:
        if not settings.folder:
            raise UsageError("the job has a checkpoint, so give every server --checkpoint-dir")
        self.manifest = manifest.decode(text, "the manifest")
        self._store, self._settings, self._folder = store, settings, settings.folder
        self._index, self._job, self._placement = index, job, Placement(len(job))
        self._tables = _rehomed(self.manifest, self._placement)
        self._parts = [t.table.layout.shards(self._placement, t.home)[index] for t in self._tables]
        self._readers: dict[int, FileReader] = {}

    async def vouch(self) -> m.Done:
        """Raise unless `restore` would work."""
        store, folder, found = self._store, self._folder, self.manifest
        pairs = zip(self._tables, self._parts, strict=True)
        needs = [image.needs_of(store, table, part.size) for table, part in pairs]
        if (memory := sum(each.memory for each in needs)) > store.max_memory:
            raise LimitError(
                f"checkpoint {found.number} needs {memory:,} bytes here, and the most is "
                f"{store.max_memory:,}; add servers or raise --max-memory"
            )
        sources = {index for table in range(len(needs)) for index, *_ in self._sources(table)}
        present = {file.index for file in await folder.run(partial(folder.present, found))}
        for index in sorted(sources):
            if index not in present:
                await self._gather(index)
            path = await folder.run(partial(folder.verify, found, found.files[index]))
            self._readers[index] = FileReader(path)
        for each in needs:
            if not store.backend.has(each.dtypes, each.variants):
                await folder.run(partial(each.compile, store.backend))
        return m.Done()

    async def restore(self, wanted: Callable[[str], bool]) -> None:
        """Add the tables of the `wanted` groups to the store."""
        await self.vouch()
        store = self._store
        store.defaults |= {g: rules for g, rules in self.manifest.defaults.items() if wanted(g)}
        for number, description in enumerate(self._tables):
            if not wanted(description.table.group):
                continue
            table = image.revive(store, len(store.tables) + 1, description)
            if isinstance(table.shard, RowShard):
                await self._fill_rows(number, table.shard)
            else:
                await self._fill(number, table.shard)
            store.charge(table)
        self._folder.verified.clear()  # they may be days older when they are next needed

    async def _gather(self, file: int) -> None:
        others = [server for index, server in enumerate(self._job) if index != self._index]
        with Contacts(self._settings) as contacts:
            await parts.gather(self._folder, self.manifest, file, others, contacts)

    async def _fill(self, table: int, shard: DenseShard) -> None:
        backend, layout, steps = self._store.backend, shard.layout, []
        stride = limits.BLOCK_BYTES // layout.master.itemsize
        for index, part, first, last in self._sources(table):
            reader = self._readers[index]
            steps += reader.steps(table, part)
            for number in reader.arrays(table):
                for start in range(first, last, stride):
                    count, there = min(stride, last - start), start - part.offset
                    values, slot = (
                        reader.read(table, number, layout, there, there + count),
                        backend.take(),
                    )
                    slot.array(layout.master)[:count], here = values, start - shard.part.offset
                    backend.assign(shard.array(number), here, here + count, slot)
                    await caught_up(backend)
        shard.set_steps(steps)

    async def _fill_rows(self, table: int, shard: RowShard) -> None:
        backend, layout, width = self._store.backend, shard.layout, shard.width
        for index, part, _, _ in self._sources(table):
            reader, rows = self._readers[index], part.size // width
            for start in range(0, rows, layout.rows_per_block):
                stop = min(start + layout.rows_per_block, rows)
                ids = self.manifest.placement.ids(index, np.arange(start, stop))
                servers, places = self._placement.locate(ids)
                if not (ours := np.flatnonzero(servers == self._index)).size:
                    continue
                here = places[ours]
                shard.adopt(here, reader.counts(table, start, stop)[ours])
                for number in reader.arrays(table):
                    values = reader.read(table, number, layout, start * width, stop * width)
                    slot, values = backend.take(), values.reshape(-1, width)[ours].reshape(-1)
                    slot.array(layout.master)[: values.size] = values
                    shard.put(shard.array(number), here, slot)
                await caught_up(backend)

    @cached_property
    def _sharing_rows(self) -> set[int]:
        """The files that have a bucket whose rows may be ours."""
        theirs, period = (
            self.manifest.placement.owners,
            math.gcd(self.manifest.placement.owners.size, len(self._job)),
        )
        return set(theirs[self._index % period :: period].tolist())

    def _sources(self, table: int) -> Iterator[tuple[int, Shard, int, int]]:
        """The files that have some of our part: what each has, and from where to where is ours."""
        ours, by_row = self._parts[table], self._tables[table].table.layout.by_row
        for index, part in enumerate(self.manifest.parts(self.manifest.tables[table])):
            first, last = max(ours.offset, part.offset), min(sum(ours), sum(part))
            shares_rows = ours.size and part.size and index in self._sharing_rows
            if shares_rows if by_row else first < last:
                yield index, part, first, last


def _rehomed(found: Manifest, placement: Placement) -> list[image.Description]:
    """In another placement, the tables that live whole are spread afresh."""
    tables, homes = [], Homes(placement)
    for number, table in enumerate(found.tables, 1):
        if table.home is not None and placement == found.placement:
            # Formats 1 and 2 have each server's tables all in its first bucket.
            table = replace(
                table, home=placement.bucket_on(placement.server_of(table.home), number)
            )
        elif table.home is not None:
            table = replace(table, home=homes.choose(number, table.table.layout.size))
        tables.append(table)
    return tables
