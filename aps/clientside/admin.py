"""Asking a job for something, from outside any session."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import TYPE_CHECKING

from aps.base import runtime
from aps.base.access import Access
from aps.base.address import Address, Etcd, Place, Where, parse_one
from aps.base.errors import ApsError, UnavailableError
from aps.discovery.directory import Directory
from aps.discovery.records import LENT
from aps.protocol import messages as m
from aps.protocol.job import address_of
from aps.transport.channel import Channel
from aps.transport.dial import greet

if TYPE_CHECKING:
    from aps.discovery.registry import Registry


@contextlib.asynccontextmanager
async def opened(
    place: Place, access: Access, timeout: float, session: int = 0
) -> AsyncIterator[Channel]:
    channel = Channel(place, access, session or runtime.current().random_id(), timeout)
    try:
        await channel.open()
        yield channel
    finally:
        channel.close(ApsError())


async def ask_once(place: Place, access: Access, request: m.Message, timeout: float) -> m.Message:
    async with opened(place, access, timeout) as channel:
        return await channel.ask(request)


async def save_job(where: Where, access: Access, timeout: float) -> int:
    with contextlib.closing(Directory(where)) as directory:
        await directory.open(timeout)
        saved = await ask_once(directory.lead, access, m.Save(), timeout)
    assert isinstance(saved, m.Saved)
    return saved.checkpoint


async def live_servers(where: Etcd) -> int:
    """Those of a run that was just killed are listed until their leases end, so wait for that."""
    from aps.discovery.registry import LEASE_SECONDS, Registry

    async with Registry(where) as registry:
        with contextlib.suppress(UnavailableError, TimeoutError):
            await registry.refresh()
            async with asyncio.timeout(LEASE_SECONDS + 1):
                while registry.nodes:
                    await asyncio.sleep(0.1)
        return len(registry.nodes)


async def stop_job(where: Where, access: Access, timeout: float, *, force: bool = False) -> None:
    """Stop every server that answers. Then raise, if any didn't."""
    if not isinstance(where, Etcd):
        return await _stop(map(Place, await _founders(where, access)), access, timeout, force)
    from aps.discovery.registry import Registry

    async with Registry(where) as registry:
        await registry.refresh()
        if not registry.records and not registry.nodes:
            raise UnavailableError(f"{where} has no servers; check the job's name")
        if not force:
            await _require_no_orphan(registry, access, timeout)
        try:
            founders = [registry.place(shard) for shard in registry.records if shard < LENT]
            await _stop(founders, access, timeout, force)
        except UnavailableError:
            if not force:
                raise
        await registry.end(force=force)
        while force and registry.records:
            await registry.swap(*min(registry.records.items()), None)
    return None


async def _founders(listed: tuple[Address, ...], access: Access) -> Sequence[Address]:
    """Those that came later go when the lead does. The lead knows the rest better than a list."""
    with contextlib.suppress(OSError, ApsError):
        async with asyncio.timeout(1):
            welcome = await greet(lead := listed[0], access)
        leads = not welcome.job or welcome.job[0].instance == welcome.instance
        superseded = len(listed) == 1 or welcome.generation or welcome.regrouped or welcome.loss
        if leads and superseded and (job := welcome.job or welcome.founders):
            return [lead, *(address_of(each, lead) for each in job[1:] if each.kind == "founder")]
    return listed


async def _require_no_orphan(registry: "Registry", access: Access, timeout: float) -> None:
    """A shard that has no record can't be asked to save."""
    recorded = {node for record in registry.records.values() for node in record.holders}
    for node in registry.nodes:
        if any(s not in registry.records for s in range(node.shards)) and node not in recorded:
            welcome = None
            with contextlib.suppress(OSError):
                async with asyncio.timeout(timeout):
                    welcome = await greet(parse_one(node.address), access)
            if welcome and welcome.full:
                raise UnavailableError(
                    f"server {node.address} holds a shard that etcd has lost track of, so the job "
                    "can't be saved; see its log, or stop the job unsaved with `aps stop --force`",
                    server=node.address,
                )


async def _stop(places: Iterable[Place], access: Access, timeout: float, force: bool) -> None:
    asked = (ask_once(place, access, m.Stop(force), timeout) for place in places)
    outcomes = await asyncio.gather(*asked, return_exceptions=True)
    failures = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if failures:  # a server that is still running matters more than one that is gone
        raise min(failures, key=lambda failure: isinstance(failure, UnavailableError))
