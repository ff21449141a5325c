"""One server, surveyed over a connection that is made again whenever it breaks."""

import asyncio
import secrets
from dataclasses import dataclass

from msgspec.structs import replace

from aps.base.access import Access
from aps.base.address import Place
from aps.base.errors import ApsError, StoppedError
from aps.base.tasks import fault
from aps.protocol import messages as m
from aps.transport.channel import Channel


@dataclass
class Reading:
    """A server's latest word. With an `error`, the report is from before that."""

    address: str
    report: m.Report | None = None
    error: ApsError | None = None


class Probe:
    def __init__(self, place: Place, access: Access, timeout: float) -> None:
        self.reading = Reading(str(place.now[0]))
        self._place, self._access, self._timeout = place, access, timeout
        self._channel: Channel | None = None
        self._asking: asyncio.Task[None] | None = None
        self._after = 0  # the last journal entry that it has had

    def ask(self, survey: m.Survey) -> "asyncio.Task[None]":
        """Begin a survey, unless the last is still unanswered."""
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask(survey))
        return self._asking

    async def close(self) -> None:
        if self._channel:
            self._channel.close(ApsError())
        if self._asking:
            self._asking.cancel()
            await asyncio.wait([self._asking])

    async def _ask(self, survey: m.Survey) -> None:
        try:
            if not self._channel or self._channel.error:
                session, self._after = secrets.randbits(63), 0
                self._channel = Channel(
                    self._place, self._access, session, self._timeout, self._fail
                )
                await self._channel.open()
            report = await self._channel.ask(replace(survey, after=self._after))
        except ApsError as error:
            self._fail(error)
        except Exception as error:
            self._fail(fault("surveying a server", error))
        else:
            assert isinstance(report, m.Report)
            if report.lead and report.lead.journal:
                self._after = report.lead.journal[-1].number
            self.reading = Reading(str(self._place.now[0]), report)

    def _fail(self, error: ApsError) -> None:
        if self._channel:
            self._channel.close(error)
        if not isinstance(self.reading.error, StoppedError):  # which explains every later one
            self.reading = Reading(self.reading.address, self.reading.report, error)
