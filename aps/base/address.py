"""Server addresses, as people type them."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from aps.base import limits
from aps.base.errors import UsageError

_ADDRESS = re.compile(r"(?:tcp://)?(?:\[([0-9A-Fa-f:.]+(?:%\w+)?)\]|([\w.-]+)):([0-9]{1,5})/?")
_ETCD = re.compile(r"etcd(s?)://(?:([^:]*):(.*)@)?([^/@]+)/([\w.-]{1,200})/?", re.IGNORECASE)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Etcd:
    """A job whose servers are found in etcd."""

    endpoints: tuple[Address, ...]
    job: str
    secure: bool
    login: tuple[str, str] | None = field(repr=False)

    def __str__(self) -> str:
        return f"etcd{'s' * self.secure}://{','.join(map(str, self.endpoints))}/{self.job}"


Where = tuple[Address, ...] | Etcd


class Place:
    """Where a shard is served, and in which epoch. Another thread may move it."""

    def __init__(self, address: Address, epoch: int = 0, instance: int = 0) -> None:
        self.now = address, epoch
        self._instance = instance
        self.reached: dict[int, Address] = {}  # by instance, where it last answered
        self.shares_memory = True  # until its server has said that it can't

    def move(self, address: Address, epoch: int, instance: int) -> None:
        """An instance never goes back to an earlier primary, whatever etcd has come to say."""
        if instance != self._instance or epoch >= self.now[1]:
            self._instance, self.now = instance, (address, epoch)

    def is_served_by(self, instance: int) -> bool:
        return self._instance in (0, instance)

    def has_deposed(self, instance: int, epoch: int) -> bool:
        return instance == self._instance and epoch < self.now[1]


def parse_one(text: str) -> Address:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise UsageError(
            f"{text!r} is not a server's address; write HOST:PORT with a port from 1 to 65535, "
            "such as 127.0.0.1:7000 or [::1]:7000"
        )
    return Address(parse_host(match[1] or match[2]), int(match[3]))


def parse_host(text: str) -> str:
    """A name or an IP address. IPv6 may be in brackets."""
    host = text.strip().removeprefix("[").removesuffix("]")
    with contextlib.suppress(ValueError):
        if ":" in host:
            ipaddress.IPv6Address(host)
            return host
        if host.encode("idna"):  # as the resolver will
            return host
    raise UsageError(
        f"{text!r} is not a host; write a name or an IP address, such as node1, 127.0.0.1 or "
        "[::1], with no port and no doubled dot"
    )


def parse_etcd(text: str) -> Etcd:
    if not (match := _ETCD.fullmatch(text.strip())):
        raise UsageError(  # without the text, which may hold a password
            "an etcd address is etcd://HOST:PORT/JOB, with commas between several hosts, and "
            "letters, digits, dots and dashes in the job's name"
        )
    secure, user, password, hosts, job = match.groups()
    endpoints = tuple(advertised(host, 2379) for host in hosts.replace(",", " ").split() or [""])
    return Etcd(endpoints, job, bool(secure), (unquote(user), unquote(password)) if user else None)


def parse(addresses: str | Iterable[str]) -> Where:
    """Read "host:port,host:port", a list of such strings, or etcd's. The lead comes first."""
    texts = list(addresses) if isinstance(addresses, list | tuple) else [addresses]
    if texts and str(texts[0]).strip().lower().startswith(("etcd://", "etcds://")):
        return parse_etcd(",".join(map(str, texts)))
    servers: list[Address] = []
    for text in texts:
        if not isinstance(text, str):
            raise UsageError(f'address must be "HOST:PORT" or a list of those, not {addresses!r}')
        servers += map(parse_one, text.replace(",", " ").split())
    if not servers:
        raise UsageError("the address is empty; list the job's servers as HOST:PORT,HOST:PORT")
    limits.at_most(len(servers), limits.SERVERS, "servers", "use fewer")
    for index, server in enumerate(servers):
        if server in servers[:index]:
            raise UsageError(
                f"{server} is in the address twice; list each server once", server=server
            )
    return tuple(servers)


def spelled(where: Where) -> str:
    return str(where) if isinstance(where, Etcd) else ",".join(map(str, where))


def advertised(text: str, port: int) -> Address:
    """Read HOST:PORT, or a bare host that stands for that host at `port`."""
    if _ADDRESS.fullmatch(text.strip()):
        return parse_one(text)
    return parse_one(str(Address(text.strip().strip("[]"), port)))


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def reachable(listening: Address) -> Address:
    """How this machine reaches a server of its own that listens on every interface."""
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}
    return Address(loopback.get(listening.host, listening.host), listening.port)
