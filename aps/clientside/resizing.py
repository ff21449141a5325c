"""Adding servers to a job and draining them, for launchers and commands."""

import asyncio
import contextlib
from collections.abc import Sequence
from functools import partial

from aps.base import runtime
from aps.base.access import Access
from aps.base.address import Address, Place, parse_one
from aps.base.errors import ApsError, MismatchError, UnavailableError, UsageError
from aps.clientside.admin import ask_once, opened
from aps.clientside.finding import Finder
from aps.clientside.job_map import JobMap
from aps.discovery.directory import Directory
from aps.protocol import messages as m
from aps.transport.channel import Channel
from aps.transport.dial import greet

TIMEOUT_SECONDS = 30.0


async def introduce(founders: Sequence[str], access: Access) -> None:
    """Tell a new job's lead of its other servers, so that the lead's address is enough."""
    servers = tuple(m.ServerId(0, address, slot=slot) for slot, address in enumerate(founders))
    if servers[1:]:
        await ask_once(Place(parse_one(founders[0])), access, m.Introduce(servers), TIMEOUT_SECONDS)


async def lead_at(place: Place, access: Access, timeout: float) -> m.Welcome:
    """Raises unless that server lets this process in, and leads its job or has none yet."""
    async with opened(place, access, timeout) as channel:
        welcome = channel.welcome
    if welcome.job and welcome.job[0].instance != welcome.instance:
        raise MismatchError(
            f"server {channel.address} is not its job's lead; join {welcome.job[0].address}",
            server=channel.address,
        )
    return welcome


async def begin_job(lead: Address, access: Access) -> None:
    """Do what its first client would, since only a job that has begun can move."""
    directory, session = Directory((lead,)), runtime.current().random_id()
    channel = partial(Channel, access=access, session=session, timeout=TIMEOUT_SECONDS)
    async with opened(directory.lead, access, TIMEOUT_SECONDS) as first:
        if not first.welcome.job:
            finder = Finder(directory, channel, TIMEOUT_SECONDS)
            _, channels, _ = await finder.founders(first, JobMap.listed([directory.lead]), 0)
            for each in channels:
                each.close(ApsError())


async def await_share(lead: Address, server: Address, access: Access) -> None:
    """Until a server that has offered itself holds its share. Raises if it is turned down."""
    async with opened(Place(lead), access, TIMEOUT_SECONDS) as channel:
        while True:
            instance = (await _greet(server, access)).instance
            report = (await channel.expect(m.Survey(), m.Report)).lead
            for ours in (
                (each for each in report.shares if each.instance == instance) if report else ()
            ):
                if ours.share:
                    return
                if ours.why:
                    raise UnavailableError(
                        f"{server} got no share, since {ours.why}", server=server
                    )
            await asyncio.sleep(0.05)


async def drain(server: Address, access: Access, timeout: float) -> None:
    """Until its share is elsewhere, and it has stopped serving."""
    await ask_once(Place(server), access, m.Drain(), timeout)
    with contextlib.suppress(UnavailableError):
        instance = (await _greet(server, access)).instance
        while (await _greet(server, access)).instance == instance:
            await asyncio.sleep(0.02)


def removable(address: object, cluster: str) -> int:
    """That server's place in a cluster's address."""
    server, servers = parse_one(str(address)), list(map(parse_one, cluster.split(",")))
    if server not in servers[1:]:
        raise UsageError(
            f"{server} is {'the lead' if server in servers else 'not one'} of {cluster}; "
            "name one of those after the first",
            server=server,
        )
    return servers.index(server)


async def remove(cluster: Sequence[str], index: int, access: Access) -> None:
    await begin_job(parse_one(cluster[0]), access)
    await drain(parse_one(cluster[index]), access, TIMEOUT_SECONDS)


async def _greet(server: Address, access: Access) -> m.Welcome:
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            return await greet(server, access)
    except OSError:
        raise UnavailableError(f"server {server} has stopped", server=server) from None
