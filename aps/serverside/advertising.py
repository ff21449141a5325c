"""Where other hosts can find a server, which is not always where it listens."""

import contextlib
import ipaddress
import logging
import socket

from aps.base.address import Address, Etcd, advertised, is_loopback
from aps.base.errors import UsageError

log = logging.getLogger("aps")

FAR_AWAY = "192.0.2.1"  # reserved for examples. Only its route is looked up.


def public_address(
    host: str, bound: Address, advertise: str | None, etcd: Etcd | None
) -> Address | None:
    """`host` is as it was typed. None leaves other servers to use the clients' address for it."""
    if advertise:
        if (named := advertised(advertise, bound.port)).host in ("0.0.0.0", "::"):
            raise UsageError(f"no host can dial {named.host}; --advertise this machine's address")
        return named
    toward_etcd = _source(etcd.endpoints[0].host) if etcd else None
    far = toward_etcd if toward_etcd and not is_loopback(toward_etcd) else None
    if ipaddress.ip_address(bound.host).is_unspecified:
        return Address(far or _source(FAR_AWAY) or "127.0.0.1", bound.port) if etcd else None
    if not is_loopback(bound.host):
        return Address(host, bound.port)  # a name, if it is one, as a certificate would have it
    fix = "give --host an address that they can reach, or 0.0.0.0"
    if far:
        raise UsageError(
            f"{host} is {bound.host} here, which other hosts in {etcd} can't dial; {fix}"
        )
    if not is_loopback(host):
        log.warning("%s is %s here, which other hosts can't dial; %s", host, bound.host, fix)
    return bound if etcd or is_loopback(host) else None


def _source(toward: str) -> str | None:
    """This machine's address on its route there. Connecting a datagram socket sends nothing."""
    with contextlib.suppress(OSError):
        family, *_, where = min(socket.getaddrinfo(toward, 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.connect(where)
            return str(sock.getsockname()[0])
    return None
