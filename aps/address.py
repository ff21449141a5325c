"""Server addresses, as people type them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from aps import limits
from aps.errors import UsageError

_ADDRESS = re.compile(r"(?:tcp://)?(?:\[([0-9A-Fa-f:.]+(?:%\w+)?)\]|([\w.-]+)):([0-9]{1,5})/?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_one(text: str) -> Address:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise UsageError(
            f"{text!r} is not a server's address; write HOST:PORT with a port from 1 to 65535, "
            "such as 127.0.0.1:7000 or [::1]:7000"
        )
    return Address(match[1] or match[2], int(match[3]))


def parse(addresses: str | Iterable[str]) -> tuple[Address, ...]:
    """Read "host:port,host:port", or a list of such strings. The first server is the lead."""
    texts = list(addresses) if isinstance(addresses, list | tuple) else [addresses]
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
            raise UsageError(f"{server} is in the address twice; list each server once")
    return tuple(servers)


def advertised(text: str, port: int) -> Address:
    """Read HOST:PORT, or a bare host that stands for that host at `port`."""
    if _ADDRESS.fullmatch(text.strip()):
        return parse_one(text)
    return parse_one(str(Address(text.strip().strip("[]"), port)))


def reachable(listening: Address) -> Address:
    """How this machine reaches a server of its own that listens on every interface."""
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}
    return Address(loopback.get(listening.host, listening.host), listening.port)
