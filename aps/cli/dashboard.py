"""aps dashboard"""

import asyncio
import contextlib
import logging
import signal
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from aps.base.access import Access, presenting
from aps.base.address import Where, is_loopback, parse
from aps.base.errors import UsageError
from aps.base.machine import allow_many_connections
from aps.base.processes import when_orphaned
from aps.cli import job_options, server_options
from aps.dashboard.launch import keyed, url_of
from aps.transport.listener import listen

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
    tls_cert: server_options.TlsCert = None,
    tls_key: server_options.TlsKey = None,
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
    access, certificate = Access.of(where := parse(address)), presenting(tls_cert, tls_key)
    allow_many_connections()
    with listen(host, port) if inherited is None else socket.socket(fileno=inherited) as sock:
        if not (is_loopback(sock.getsockname()[0]) or access.token or insecure):
            raise UsageError(
                f"anyone who can reach {host} could read this job's names and metrics; "
                "set APS_TOKEN, use an SSH tunnel, or pass --insecure if you trust this network"
            )
        print(
            f"dashboard at {keyed(url_of(sock, secure=bool(certificate)), access.token)}",
            flush=True,
        )
        with contextlib.suppress(asyncio.CancelledError, KeyboardInterrupt):
            uvloop.run(
                _serve(where, access, sock, certificate, [host, *(allow_host or ())], parent)
            )
    return None


def _save(address: Sequence[str], path: Path) -> None:
    from aps.dashboard import report

    if address[0].strip().startswith(("http://", "https://")):
        run = uvloop.run(report.run_of_dashboard(address[0], Access.of(None)))
    else:
        run = uvloop.run(report.run_of_job(where := parse(address), Access.of(where), TIMEOUT))
    report.save(run, path)
    print(f"saved {path}")


async def _serve(
    where: Where,
    access: Access,
    sock: socket.socket,
    certificate: ssl.SSLContext | None,
    names: list[str],
    parent: int | None,
) -> None:
    from aps.dashboard.app import serve
    from aps.dashboard.watcher import Watcher

    watcher = Watcher(where, access, TIMEOUT)
    watcher.url = url_of(sock, secure=bool(certificate))
    serving = asyncio.create_task(serve(watcher, sock, names, access.token, certificate))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
    async with asyncio.TaskGroup() as group:
        orphaned = group.create_task(when_orphaned(parent, serving.cancel))
        await asyncio.wait([serving])
        orphaned.cancel()
    serving.result()
