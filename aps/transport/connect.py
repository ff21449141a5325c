"""From an address to a connected socket, by shared memory or by TCP."""

import asyncio
import contextlib
import socket
from functools import partial

from aps.arrays.shared import SUPPORTED
from aps.base import runtime
from aps.base.access import Access
from aps.base.address import Address, is_loopback
from aps.base.errors import UnavailableError
from aps.transport import shm, tcp, tls
from aps.transport.stream import Opener


async def connect(address: Address, access: Access) -> Opener:
    reason = "this system has no memfd"
    if access.transport != "tcp" and SUPPORTED and runtime.current().shares_memory:
        try:
            return await _share(address)
        except OSError as error:
            reason = error.strerror or str(error)
    sock = await runtime.current().connect(address)
    if access.transport == "shm":
        sock.close()
        with contextlib.suppress(OSError):  # it may have come up only just now
            if SUPPORTED:
                return await _share(address)
        raise UnavailableError(
            f'can\'t share memory with server {address}, since {reason}; use transport="auto"',
            server=address,
        )
    if access.tls:
        sock = await tls.as_client(sock, access.tls, address)
    return partial(tcp.TcpStream, sock)


async def _share(address: Address) -> Opener:
    failure: OSError = ConnectionRefusedError("it is on another host, or behind a proxy")
    for listening in await _listeners_here(address):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.setblocking(False)
            try:
                sock.connect(shm.door(listening))
            except ConnectionRefusedError:
                continue
            memory = shm.offer(sock)
            return partial(shm.SharedStream, socket.socket(fileno=sock.detach()), memory=memory)
    raise failure


async def _listeners_here(address: Address) -> list[Address]:
    """What a server may have bound, if it is on this host and answers at that address."""
    found = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_DGRAM)
    hosts: list[str] = []
    for family, kind, _, _, where in found:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(where)  # sends nothing, but chooses a route
            if is_loopback(host := str(where[0])) or probe.getsockname()[0] == host:
                hosts += host, "0.0.0.0" if family == socket.AF_INET else "::"
    return [Address(host, address.port) for host in hosts]
