"""A dashboard's socket, and a dashboard as a child process."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator

from aps.address import Address, reachable
from aps.processes import Family, python
from aps.transport.tcp import listen


def url_of(sock: socket.socket) -> str:
    return f"http://{reachable(Address(*sock.getsockname()[:2]))}/"


@contextlib.contextmanager
def launched(address: str, port: int = 0) -> Iterator[str]:
    """Gives its URL at once. The socket is already listening, so early visitors wait."""
    family = Family()
    try:
        with listen("127.0.0.1", port, "--dashboard-port") as sock:
            url, fd = url_of(sock), sock.fileno()
            command = python(
                "aps", "dashboard", address, f"--socket={fd}", f"--parent={os.getpid()}"
            )
            family.spawn(
                command, pass_fds=[fd], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
            )
        yield url
    finally:
        family.end()  # never with SIGINT, at which one that is still starting prints a traceback
