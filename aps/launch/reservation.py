"""A launcher's place in its job: ranks for its workers, and word of the other launchers."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Self

from aps.base import runtime
from aps.base.access import Access
from aps.base.address import Where
from aps.base.errors import ApsError, StoppedError
from aps.base.loops import LoopThread
from aps.clientside.admin import opened
from aps.clientside.resizing import lead_at
from aps.discovery.directory import Directory
from aps.protocol import messages as m

PERIOD = 0.2
TIMEOUT_SECONDS = 5.0


class Reservation:
    """It repeats its request to the lead on a thread, for the length of a `with`.

    `aps run` begins with the `ranks` that it has chosen, and `aps join` has to `take` some.
    """

    def __init__(self, where: Where, access: Access, ranks: Sequence[int] = ()) -> None:
        self.others: int | None = None  # launchers that were at work when this one had finished
        self._request = m.Reserve(len(ranks), tuple(ranks))
        self._directory, self._access = Directory(where), access
        self._session, self._found = runtime.current().random_id(), False

    def __enter__(self) -> Self:
        self._thread = LoopThread("aps-launcher")
        self._thread.stack.callback(self._directory.close)
        if self._request.ranks:
            self._thread.submit(self._repeat())
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.close()

    def take(self, count: int, timeout: float) -> tuple[int, ...]:
        """Raises at once if the job refuses this process, and after `timeout` if there is none."""
        self._request = m.Reserve(count, self._thread.submit(self._take(count, timeout)).result())
        if count:
            self._thread.submit(self._repeat())
        return self._request.ranks

    def finish(self, *, dismissed: bool = False) -> None:
        """This launcher's workers are done, or `dismissed`. It waits a moment for the lead."""
        self._request = m.Reserve(0, self._request.ranks, done=True, dismissed=dismissed)
        self._thread.submit(self._await_answer()).result()

    async def _await_answer(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while self._request.ranks and self.others is None:
                    await asyncio.sleep(0.01)

    async def _take(self, count: int, timeout: float) -> tuple[int, ...]:
        await self._find(timeout)
        await lead_at(self._directory.lead, self._access, timeout)
        async with opened(self._directory.lead, self._access, timeout, self._session) as channel:
            while count and not (
                ranks := (await channel.expect(m.Reserve(count), m.Reserved)).ranks
            ):
                await asyncio.sleep(PERIOD / 4)
        return ranks if count else ()

    async def _find(self, timeout: float) -> None:
        if not self._found:
            self._directory.close()
            await self._directory.open(timeout)
            self._found = True

    async def _repeat(self) -> None:
        """Through any outage, since the workers are what notices a job that is gone."""
        while True:
            try:
                await self._find(TIMEOUT_SECONDS)
                lead, access = self._directory.lead, self._access
                async with opened(lead, access, TIMEOUT_SECONDS, self._session) as channel:
                    while True:
                        answer = await channel.expect(request := self._request, m.Reserved)
                        self.others = answer.others if request.done else None
                        await self._pause(request)
            except StoppedError:
                self.others = 0
                return
            except ApsError:
                self.others = 0 if self._request.done else None
                await self._pause(self._request)

    async def _pause(self, request: m.Reserve) -> None:
        for _ in range(10):
            if request is self._request:
                await asyncio.sleep(PERIOD / 10)
