"""The calls that a client and a key-value store have in common."""

from abc import ABC, abstractmethod
from typing import Any, NoReturn, Self

from aps.base.errors import UsageError
from aps.clientside.membership import Membership
from aps.clientside.options import Options
from aps.clientside.table_set import TableSet
from aps.coq import Operation


class Participant(ABC):
    """One member of a job, with its tables. `aps.blocking` wraps any of its subclasses."""

    def __init__(self, options: Options) -> None:
        self._member = Membership(options)
        self._tables = TableSet(self._member)

    @property
    def rank(self) -> int | None:
        """This worker's number among its table's, from 0. A reader has none."""
        return self._member.rank

    @property
    def num_workers(self) -> int:
        """The table's live workers, and those that are expected but have yet to join."""
        return self._member.workers

    @abstractmethod
    async def start(self) -> None: ...

    async def stop(self, shutdown: bool = False) -> None:
        """Finish queued work and leave the job. With `shutdown`, stop the servers too."""
        await self._member.stop(shutdown)

    async def wait(self) -> None:
        """Until the queue is empty, and all arrays are free. Raises the first failure."""
        await self._member.wait()

    async def ping(self) -> int:
        """Let queued work advance, without waiting for it. Returns how many transfers are left."""
        return await self._member.ping()

    async def barrier(self) -> None:
        """Finish queued work, and wait until the table's other workers have done the same."""
        await self._member.barrier()

    def checkpoint(self) -> Operation:
        """Queue a checkpoint of the whole job. Awaiting it gives its number, once it is synced."""
        return self._member.checkpoint()

    def report(self, **numbers: Any) -> None:
        """Note metrics, such as `loss=`. The latest go with each heartbeat, so it never blocks."""
        self._member.report(numbers)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._member.exit(error)

    def __enter__(self) -> NoReturn:
        raise UsageError("this needs `async with`; for a plain `with`, use aps.blocking")

    def __exit__(self, *exception: object) -> None:  # noqa: B027
        """Python looks for this before it calls `__enter__`."""
