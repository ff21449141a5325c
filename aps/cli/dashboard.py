"""aps dashboard"""

import asyncio
import contextlib
import ipaddress
import logging
import signal
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from aps.address import Address, parse
from aps.cli import job_options, server_options
from aps.dashboard.launch import url_of
from aps.errors import UsageError
from aps.processes import allow_many_connections, when_orphaned
from aps.transport.tcp import listen

TIMEOUT = 3.0


def dashboard(
    address: job_options.Job,
    host: server_options.Host = "127.0.0.1",
    port: server_options.Port = 0,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Another name that browsers may use. May be repeated."),
    ] = None,
    insecure: server_options.Insecure = False,
    save: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write the run so far as one page, and exit. ADDRESS may be a dashboard's URL.",
        ),
    ] = None,
    inherited: Annotated[int | None, typer.Option("--socket", hidden=True)] = None,
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve a live page about a job, with /api/status and /metrics."""
    logging.basicConfig(format="aps: %(message)s")
    if save:
        return _save(address, save)
    servers = parse(address)
    allow_many_connections()
    with listen(host, port) if inherited is None else socket.socket(fileno=inherited) as sock:
        if not insecure and not ipaddress.ip_address(sock.getsockname()[0]).is_loopback:
            raise UsageError(
                f"anyone who can reach {host} could read this job's names and metrics; "
                "pass --insecure if you trust this network, or use an SSH tunnel"
            )
        print(f"dashboard at {url_of(sock)}", flush=True)
        with contextlib.suppress(asyncio.CancelledError, KeyboardInterrupt):
            uvloop.run(_serve(servers, sock, [host, *(allow_host or ())], parent))
    return None


def _save(address: Sequence[str], path: Path) -> None:
    from aps.dashboard import report

    if address[0].strip().startswith(("http://", "https://")):
        run = uvloop.run(report.run_of_dashboard(address[0]))
    else:
        run = uvloop.run(report.run_of_job(parse(address), TIMEOUT))
    report.save(run, path)
    print(f"saved {path}")


async def _serve(
    servers: Sequence[Address], sock: socket.socket, names: list[str], parent: int | None
) -> None:
    from aps.dashboard.app import serve
    from aps.dashboard.watcher import Watcher

    watcher = Watcher(servers, TIMEOUT)
    watcher.url = url_of(sock)
    serving = asyncio.create_task(serve(watcher, sock, names))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
    orphaned = asyncio.create_task(when_orphaned(parent, serving.cancel))
    await serving
    orphaned.cancel()
