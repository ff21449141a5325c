"""Where other hosts can find a server, which is not always where it listens."""

import ipaddress
import logging

from aps.base.address import Address, Etcd, advertised, is_loopback
from aps.base.errors import UsageError
from aps.base.machine import source_toward

log = logging.getLogger("aps")


def public_address(
    host: str, bound: Address, advertise: str | None, job: Etcd | Address | None
) -> Address | None:
    """`host` is as it was typed. None leaves other servers to use the clients' address for it.

    `job` is the etcd or the lead that this server joins.
    """
    if advertise:
        if (named := advertised(advertise, bound.port)).host in ("0.0.0.0", "::"):
            raise UsageError(f"no host can dial {named.host}; --advertise this machine's address")
        return named
    toward = job and source_toward((job.endpoints[0] if isinstance(job, Etcd) else job).host)
    far = toward if toward and not is_loopback(toward) else None
    if ipaddress.ip_address(bound.host).is_unspecified:
        outward = isinstance(job, Etcd) and source_toward()  # beside the lead, loopback will do
        return Address(far or outward or "127.0.0.1", bound.port) if job else None
    if not is_loopback(bound.host):
        return Address(host, bound.port)  # a name, if it is one, as a certificate would have it
    fix = "give --host an address that they can reach, or 0.0.0.0"
    if far:
        raise UsageError(
            f"{host} is {bound.host} here, which other hosts in {job} can't dial; {fix}"
        )
    if not is_loopback(host):
        log.warning("%s is %s here, which other hosts can't dial; %s", host, bound.host, fix)
    return bound if job or is_loopback(host) else None
