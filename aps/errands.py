"""Asking a job for something, from outside any session."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable

from aps.access import Access
from aps.address import Etcd, Place, Where
from aps.discovery.directory import Directory
from aps.errors import ApsError, UnavailableError
from aps.protocol import messages as m
from aps.transport.channel import Channel


async def ask_once(place: Place, access: Access, request: m.Message, timeout: float) -> m.Message:
    channel = Channel(place, access, secrets.randbits(63), timeout)
    try:
        await channel.open()
        return await channel.ask(request)
    finally:
        channel.close(ApsError())


async def save_job(where: Where, access: Access, timeout: float) -> int:
    with contextlib.closing(Directory(where)) as directory:
        await directory.open(timeout)
        saved = await ask_once(directory.places[0], access, m.Save(), timeout)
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
        return await _stop(map(Place, where), access, timeout, force)
    from aps.discovery.registry import Registry

    async with Registry(where) as registry:
        await registry.refresh()
        if not registry.records and not registry.nodes:
            raise UnavailableError(f"{where} has no servers; check the job's name")
        try:
            await _stop(map(registry.place, registry.records), access, timeout, force)
        except UnavailableError:
            if not force:
                raise
        await registry.end(force=force)
        while force and registry.records:
            await registry.swap(*min(registry.records.items()), None)
    return None


async def _stop(places: Iterable[Place], access: Access, timeout: float, force: bool) -> None:
    asked = (ask_once(place, access, m.Stop(force), timeout) for place in places)
    outcomes = await asyncio.gather(*asked, return_exceptions=True)
    failures = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if failures:  # a server that is still running matters more than one that is gone
        raise min(failures, key=lambda failure: isinstance(failure, UnavailableError))
