"""Surveys a job's servers once a second, and makes one snapshot of their answers."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Self

from aps.base.access import Access
from aps.base.address import Etcd, Place, Where, parse_one, spelled
from aps.base.errors import ApsError
from aps.dashboard.diagnosis import diagnosed
from aps.dashboard.digest import Digest
from aps.dashboard.probe import Probe
from aps.dashboard.snapshot import Discovery, Snapshot
from aps.discovery.directory import find, places_of
from aps.protocol import messages as m
from aps.protocol.job import address_of

if TYPE_CHECKING:
    from aps.discovery.registry import Registry

PERIOD = 1.0
PATIENCE = 0.3  # for a slow server's answer, before its last one is used
SAMPLE_EVERY = 5  # surveys, since measuring a gradient is a pass over all of it


class Watcher:
    """Surveys a job's servers, for `aps status` and the dashboard. It joins no job.

    It has one probe for each server, and follows the job's list of servers as that changes.
    """

    def __init__(self, where: Where, access: Access, timeout: float = 2.0) -> None:
        self.url: str | None = None  # that the lead should pass on
        self._where, self._access, self._timeout = where, access, timeout
        listed = () if isinstance(where, Etcd) else where
        self._probes = self._named = [self._probe(Place(server)) for server in listed]
        self._registry: Registry | None = None
        self._regrouped: m.Servers = ()  # the job, if only its lead can say what that is
        self._digest = Digest()
        self._surveys = itertools.count()
        self._stack = contextlib.AsyncExitStack()

    async def look(self, patience: float | None = None) -> Snapshot:
        """Without `patience`, wait until every server has answered or timed out."""
        survey = m.Survey(sample=not next(self._surveys) % SAMPLE_EVERY, dashboard=self.url)
        discovery = await self._discover(self._registry) if self._registry else None
        if self._probes:
            await asyncio.wait([probe.ask(survey) for probe in self._probes], timeout=patience)
        if added := await self._follow_lead() or ([] if discovery else await self._follow_job()):
            await asyncio.wait([probe.ask(survey) for probe in added], timeout=patience)
        job = self._digest.add([probe.reading for probe in self._probes], time.time())
        if self._registry:
            job.address, job.etcd = spelled(self._where), discovery
            slots = [server.slot for server in self._regrouped] or itertools.count()
            for slot, server in zip(slots, job.servers, strict=False):
                record = self._registry.records.get(slot)
                server.backup = record.backup.address if record and record.backup else None
        return diagnosed(job)

    async def glance(self) -> Snapshot:
        """Two looks, which is the least that shows rates. Raises if no server answers."""
        if self._registry:
            await find(self._registry, self._timeout, 1)
        await self.look()
        if all(errors := [probe.reading.error for probe in self._probes]):
            raise next(filter(None, errors), ApsError(f"{spelled(self._where)} has no servers"))
        await asyncio.sleep(PERIOD)
        return await self.look(PATIENCE)

    async def follow(self) -> AsyncGenerator[Snapshot, None]:
        while True:
            due = time.monotonic() + PERIOD
            yield await self.look(PATIENCE)
            await asyncio.sleep(due - time.monotonic())

    async def __aenter__(self) -> Self:
        if isinstance(self._where, Etcd):
            from aps.discovery.registry import Registry

            self._registry = await self._stack.enter_async_context(Registry(self._where))
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._use([])
        await self._stack.aclose()

    def _probe(self, place: Place) -> Probe:
        return Probe(place, self._access, self._timeout)

    async def _use(self, probes: list[Probe]) -> None:
        old, self._probes = self._probes, probes
        for probe in set(old) - set(probes):
            await probe.close()

    async def _discover(self, registry: "Registry") -> Discovery:
        error = registry.trouble
        try:
            if not self._probes:
                await self._use(list(map(self._probe, places_of(registry, 1))))
            if not self._regrouped and len(places := places_of(registry)) != len(self._probes):
                await self._use([self._probes[0], *map(self._probe, places[1:])])
        except ApsError as absence:
            error = error or (None if self._probes[1:] or self._regrouped else absence)
        busy = {node for r in registry.records.values() for node in (r.primary, r.backup)}
        spares = [node.address for node in registry.nodes if node not in busy]
        backups = max((record.primary.backups for record in registry.records.values()), default=0)
        return Discovery(backups, spares, str(error) if error else None)

    async def _follow_lead(self) -> list[Probe]:
        """Once servers have come or gone, the lead's list is the job. Return new probes."""
        lead = self._probes[0] if self._probes else None
        if not (lead and (report := lead.reading.report) and report.lead):
            return []
        before, self._regrouped = self._regrouped, report.job if report.regrouped else ()
        if self._regrouped == before or not report.job:
            return []
        known = {p.reading.report.instance: p for p in self._probes if p.reading.report}
        others = [known.get(s.instance) or self._probe(self._place_of(s)) for s in report.job[1:]]
        await self._use([lead, *others])
        return [probe for probe in others if not probe.reading.report]

    def _place_of(self, server: m.ServerId) -> Place:
        address = address_of(server, parse_one(self._probes[0].reading.address))
        return self._registry.place_or(server.slot, address) if self._registry else Place(address)

    async def _follow_job(self) -> list[Probe]:
        """Any of a job's servers knows the others, so naming one is enough. Return new probes."""
        if self._regrouped:
            return []
        named = {p.reading.report.job for p in self._named if p.reading.report}
        if any(p.reading.report and p.reading.report.job not in (*named, ()) for p in self._probes):
            await self._use(self._named)  # they are in another job now
        reports = [probe.reading.report for probe in self._probes]
        job = next((report.job for report in reports if report and report.job), ())
        known = {r.instance: probe for r, probe in zip(reports, self._probes, strict=True) if r}
        if not all(reports) or not known.keys() < {server.instance for server in job}:
            return []
        self._probes = [known.get(s.instance) or self._probe(self._place_of(s)) for s in job]
        return [probe for probe in self._probes if probe not in known.values()]
