"""A session's data links, which are replaced at each move, and the tables that use them."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from aps.base.errors import ApsError
from aps.base.loops import everyone
from aps.clientside.data_link import DataLink
from aps.clientside.job_map import JobMap
from aps.clientside.options import Options
from aps.coq import CoQueue, Operation
from aps.protocol import messages as m


class Movable(Protocol):
    def move(self, unfinished: Sequence[tuple[Operation, Any]]) -> None:
        """Use the new links, and queue these writes and pulls again, in order."""


class Links:
    """A `Session` has one, and each of its tables is in `tables`. It runs on the client's loop.

    Until the first `follow`, its links are never opened, and work that is queued on them waits.
    """

    def __init__(
        self,
        options: Options,
        session: int,
        queue: CoQueue,
        job_map: JobMap,
        on_failure: Callable[[ApsError], None],
    ) -> None:
        self.tables: dict[Movable, None] = {}
        self.opening: asyncio.Task[None] | None = None
        self._options, self._session = options, session
        self._queue, self._on_failure = queue, on_failure
        self._use(job_map)

    def follow(self, job_map: JobMap) -> None:
        """Each unfinished write and pull begins again, on the shards of that map.

        A write that was before the move's cut finds their cursors past it, and so just ends.
        """
        if self.opening and job_map is self.map:
            return
        self.close(ApsError())
        self._use(job_map)
        with self._queue.withdrawn() as unfinished:
            by_table: dict[object, list[tuple[Operation, Any]]] = {}
            for operation, work in unfinished:
                by_table.setdefault(work.table, []).append((operation, work))
            for table in self.tables:
                table.move(by_table.get(table, ()))
        self.opening = asyncio.create_task(self._open())

    def close(self, error: ApsError) -> None:
        if self.opening:
            self.opening.cancel()
        for link in self.all:
            link.close(error)

    def _use(self, job_map: JobMap) -> None:
        options = self._options
        access = dataclasses.replace(options.access, transport=options.transport)
        hello = m.Hello("data", self._session, generation=job_map.placement.generation)
        self.map = job_map
        self.all = [
            DataLink(place, access, hello, options.timeout, self._queue, self._on_failure)
            for place in job_map.places
        ]

    async def _open(self) -> None:
        servers = zip(self.all, self.map.job, strict=True)
        await everyone(link.open_soon(server.instance) for link, server in servers)
