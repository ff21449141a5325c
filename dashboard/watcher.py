"""Surveys a job's servers once a second, and makes one snapshot of their answers."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Self

from aps.address import Address, parse_one
from aps.dashboard.diagnosis import diagnosed
from aps.dashboard.digest import Digest
from aps.dashboard.probe import Probe
from aps.dashboard.snapshot import Snapshot
from aps.errors import ApsError
from aps.protocol import messages as m

PERIOD = 1.0
PATIENCE = 0.3  # for a slow server's answer, before its last one is used
SAMPLE_EVERY = 5  # surveys, since measuring a gradient is a pass over all of it


class Watcher:
    def __init__(self, servers: Sequence[Address], timeout: float = 2.0) -> None:
        self.url: str | None = None  # that the lead should pass on
        self._probes = self._named = [Probe(server, timeout) for server in servers]
        self._timeout = timeout
        self._digest = Digest()
        self._surveys = itertools.count()

    async def look(self, patience: float | None = None) -> Snapshot:
        """Without `patience`, wait until every server has answered or timed out."""
        survey = m.Survey(sample=not next(self._surveys) % SAMPLE_EVERY, dashboard=self.url)
        await asyncio.wait([probe.ask(survey) for probe in self._probes], timeout=patience)
        await self._drop_outdated()
        if added := self._add_unlisted():
            await asyncio.wait([probe.ask(survey) for probe in added], timeout=patience)
        return diagnosed(self._digest.add([probe.reading for probe in self._probes], time.time()))

    async def glance(self) -> Snapshot:
        """Two looks, which is the least that shows rates. Raises if no server answers."""
        await self.look()
        if all(errors := [probe.reading.error for probe in self._probes]):
            raise errors[0] or ApsError()
        await asyncio.sleep(PERIOD)
        return await self.look(PATIENCE)

    async def follow(self) -> AsyncGenerator[Snapshot, None]:
        while True:
            due = time.monotonic() + PERIOD
            yield await self.look(PATIENCE)
            await asyncio.sleep(due - time.monotonic())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for probe in self._probes:
            await probe.close()

    async def _drop_outdated(self) -> None:
        """The servers that a named one has told of are forgotten once it is in another job."""
        known = {p.reading.report.job for p in self._probes if p.reading.report}
        named = {p.reading.report.job for p in self._named if p.reading.report}
        if known - named - {()}:
            for probe in set(self._probes) - set(self._named):
                await probe.close()
            self._probes = self._named

    def _add_unlisted(self) -> list[Probe]:
        """Any of a job's servers knows the others, so naming one is enough."""
        reports = [probe.reading.report for probe in self._probes]
        job = next((report.job for report in reports if report and report.job), ())
        if len(job) <= len(reports) or not all(reports):
            return []
        known = {r.instance: probe for r, probe in zip(reports, self._probes, strict=True) if r}
        if not known.keys() <= {server.instance for server in job}:
            return []
        self._probes = [
            known.get(server.instance) or Probe(parse_one(server.address), self._timeout)
            for server in job
        ]
        return [probe for probe in self._probes if probe not in known.values()]
