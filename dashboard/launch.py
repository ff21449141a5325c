"""A dashboard's socket, and a dashboard as a child process."""

import os
import socket
import subprocess

from aps.address import Address, reachable
from aps.processes import Family, python
from aps.transport.tcp import listen


def url_of(sock: socket.socket) -> str:
    return f"http://{reachable(Address(*sock.getsockname()[:2]))}/"


def start_dashboard(family: Family, address: str, port: int = 0) -> str:
    """Return its URL at once. The socket is ours until then, so early visitors wait."""
    with listen("127.0.0.1", port, "--dashboard-port") as sock:
        own = f"--socket={sock.fileno()}", f"--parent={os.getpid()}"
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        family.spawn(python("aps", "dashboard", address, *own), pass_fds=[sock.fileno()], **quiet)
        return url_of(sock)
