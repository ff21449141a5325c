"""A dashboard's socket, and a dashboard as a child process."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping

from aps.base.access import Access, dashboard_key
from aps.base.address import Address, parse, reachable
from aps.base.processes import Family, python
from aps.transport.listener import listen


def url_of(sock: socket.socket, *, secure: bool = False) -> str:
    return f"http{'s' * secure}://{reachable(Address(*sock.getsockname()[:2]))}/"


def keyed(url: str, token: str | None) -> str:
    return f"{url}{dashboard_key(token)}/" if token else url


@contextlib.contextmanager
def launched(env: Mapping[str, str], port: int = 0) -> Iterator[str]:
    """For the job that these variables name. Gives its link at once, and early visitors wait."""
    family, token = Family(), Access.of(parse(env["APS_ADDRESS"]), env.get("APS_TOKEN")).token
    try:
        with listen("127.0.0.1", port, "--dashboard-port") as sock:
            url, fd, quiet = keyed(url_of(sock), token), sock.fileno(), subprocess.DEVNULL
            command = python("aps", "dashboard", f"--socket={fd}", f"--parent={os.getpid()}")
            family.spawn(
                command, env={**os.environ, **env}, pass_fds=[fd], stdin=quiet, stdout=quiet
            )
        yield url
    finally:
        family.end()  # never with SIGINT, at which one that is still starting prints a traceback
