"""What a server takes from the running job that it comes to."""

from typing import NamedTuple

from aps.base.access import Access
from aps.base.address import Address, Etcd, Place, is_loopback
from aps.clientside.resizing import TIMEOUT_SECONDS, lead_at
from aps.discovery.directory import find


class Terms(NamedTuple):
    host: str  # to listen on, so that all who can reach the lead can reach this server
    evict_after: float
    shards: int = 1
    backups: int = 0


async def terms_of(job: Etcd | Address, access: Access) -> Terms:
    """Raises if the job would refuse this server."""
    if not isinstance(job, Etcd):
        return await _of_lead(Place(job), access)
    from aps.discovery.registry import Registry

    async with Registry(job) as registry:
        [lead] = await find(registry, TIMEOUT_SECONDS, 1)
        node = registry.records[0].primary
        return (await _of_lead(lead, access))._replace(shards=node.shards, backups=node.backups)


async def _of_lead(place: Place, access: Access) -> Terms:
    welcome, host = await lead_at(place, access, TIMEOUT_SECONDS), place.now[0].host
    private = is_loopback(host) and welcome.address is not None
    everywhere = "::" if ":" in host else "0.0.0.0"
    return Terms(host if private else everywhere, welcome.evict_after)
