"""aps serve"""

import asyncio
import contextlib
import functools
import gc
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
import uvloop

from aps.base import limits
from aps.base.access import Access, presenting, trusting
from aps.base.address import Address, Etcd, parse, parse_one, reachable
from aps.base.errors import ApsError, UsageError
from aps.base.machine import allow_many_connections
from aps.base.processes import (
    GRACE_SECONDS,
    READY,
    SAVING_SECONDS,
    Family,
    first_failure,
    start_servers,
    when_orphaned,
)
from aps.base.tasks import Tasks
from aps.cli import server_options as option
from aps.cli.lending import terms_of
from aps.clientside.resizing import introduce
from aps.kernels.devices import expand
from aps.spec import plugins

if TYPE_CHECKING:
    from aps.server import Server

DRAINED = "drained"
ECHO_SECONDS = 1.0  # within which a second signal is the first again, passed on by a supervisor


def serve(
    context: typer.Context,
    host: option.Host = "127.0.0.1",
    port: option.Port = 0,
    advertise: option.Advertise = None,
    device: option.Device = "cpu",
    plugin: option.Plugins = None,
    max_memory: option.MaxMemory = None,
    evict_after: option.EvictAfter = 30.0,
    exit_when_done: option.ExitWhenDone = False,
    insecure: option.Insecure = False,
    tls_cert: option.TlsCert = None,
    tls_key: option.TlsKey = None,
    checkpoint_dir: option.CheckpointDir = None,
    checkpoint_every: option.CheckpointEvery = None,
    join: option.Join = None,
    shards: option.Shards = None,
    backups: option.Backups = 0,
    processes: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=limits.SERVERS,
            help="Run this many servers, on ports from --port upward.  [default: one per device]",
        ),
    ] = None,
    # For aps's own launchers
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
    launched: Annotated[bool, typer.Option("--launched", hidden=True)] = False,
    kind: Annotated[str | None, typer.Option(hidden=True)] = None,
    rank: Annotated[list[int] | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a shard server, or several. It prints `serving on HOST:PORT` once it is ready.

    With --join and a lead's address, it is lent to that job: it gets a share of the model, and
    gives that back when it is told to stop.
    """
    job = _job(join) if join else None
    late = bool(kind) or isinstance(job, Address)
    if (processes := processes or len(expand(device))) > 1:
        inherited = [
            name for name in ("host", "evict_after") if late and not option.is_given(context, name)
        ]
        each = option.for_each(processes, context.params | dict.fromkeys(inherited))
        own = None if join else _own_access(tls_cert)
        return _supervise(each, saves=bool(checkpoint_dir), apart=late or bool(backups), own=own)

    from aps.server import Server
    from aps.serverside.settings import Offer

    logging.basicConfig(format="%(asctime)s aps: %(message)s", datefmt="%H:%M:%S")
    allow_many_connections()
    try:
        if checkpoint_every and not checkpoint_dir:
            raise UsageError("--checkpoint-every needs --checkpoint-dir too")
        if not isinstance(job, Etcd) and (shards or backups):
            raise UsageError("--shards and --backups need --join etcd://HOST:PORT/JOB too")
        if job and not (shards or late):
            raise UsageError("--join needs --shards too, to say how many the job has")
        if late and checkpoint_dir and kind != "added":
            raise UsageError("a lent server saves to the lead's folder, so drop --checkpoint-dir")
        certificate = presenting(tls_cert, tls_key)
        offer, access = None, _own_access(tls_cert, job if late else None)
        if job and late:
            terms = uvloop.run(terms_of(job, access))
            host = host if option.is_given(context, "host") else terms.host
            if not option.is_given(context, "evict_after"):
                evict_after = terms.evict_after
            shards, backups = terms.shards, terms.backups
            lead = job if isinstance(job, Address) else None
            offer = Offer("added" if kind == "added" else "lent", lead, tuple(rank or ()))
        every = limits.CHECKPOINT_SECONDS if checkpoint_every is None else checkpoint_every
        with contextlib.redirect_stdout(sys.stderr):  # the first line out must be ours
            rules = [rule for name in dict.fromkeys(plugin or ()) for rule in plugins.load(name)]
        server = Server(
            host,
            port,
            advertise=advertise,
            device=expand(device)[0],
            rules=rules,
            max_memory=max_memory,
            evict_after=limits.number("--evict-after", evict_after),
            exit_when_done=exit_when_done,
            insecure=insecure,
            access=access,
            certificate=certificate,
            checkpoint_dir=checkpoint_dir,
            checkpoint_every=limits.number("--checkpoint-every", every),
            join=job if isinstance(job, Etcd) else None,
            shards=shards or 1,
            backups=backups,
            offer=offer,
            launched=launched,
        )
        uvloop.run(_run(server, parent))
    except ApsError as error:
        if not parent or sys.stdout is sys.stderr:
            raise
        print(error)  # the parent raises it as its own, once for all its servers
        raise typer.Exit(1) from None


def _own_access(certificate: Path | None, lent_to: Etcd | Address | None = None) -> Access:
    """How a server dials the others. A job speaks TLS everywhere or nowhere."""
    access = Access.of((lent_to,) if isinstance(lent_to, Address) else lent_to)
    if lent_to and access.tls and not certificate:
        raise UsageError("APS_TLS_CA is set, so this server needs --tls-cert to be dialled")
    return Access(access.token, (access.tls or trusting(certificate)) if certificate else None)


def _job(join: str) -> Etcd | Address:
    """Of a full list, the lead is enough."""
    where = parse(join)
    return where if isinstance(where, Etcd) else where[0]


def _supervise(each: list[list[str]], *, saves: bool, apart: bool, own: Access | None) -> None:
    """Stand for several servers: they go when this is told to, or when the job has lost one.

    Those that are `apart` go on without each other. `own` is given if they are a whole job, and
    says how to dial them.
    """
    signals: list[int] = []
    with Family(SAVING_SECONDS) if saves or apart else Family() as family:
        addresses = start_servers(family, each)
        servers = family.children
        if own:
            uvloop.run(introduce([str(reachable(parse_one(a))) for a in addresses], own))

        def on_signal(number: int, frame: object) -> None:
            for server in servers if signals else ():  # the first is passed on as the family ends
                server.send_signal(number)
            signals.append(number)

        last_words = functools.cache(lambda server: server.stdout.read().decode().strip())

        def is_accounted_for(server: "subprocess.Popen[bytes]") -> bool:
            return server.poll() is None or last_words(server) == DRAINED

        for number in _stop_signals():
            signal.signal(number, on_signal)
        print(READY + ",".join(addresses), flush=True)
        failure, whole = None, time.monotonic()
        # In a job that is stopping, the others follow the first by themselves.
        while not (signals or failure):
            if all(server.poll() is not None for server in servers):
                break
            if apart or all(map(is_accounted_for, servers)):
                whole = time.monotonic()
            elif time.monotonic() > whole + GRACE_SECONDS:
                break
            else:
                failure = first_failure("server", servers)
            time.sleep(0.1)
    if failure := failure or first_failure("server", servers):
        typer.echo(f"aps: {failure.text}", err=True)
        raise typer.Exit(failure.status)


async def _run(server: "Server", parent: int | None) -> None:
    loop, signalled = asyncio.get_running_loop(), list[float]()

    def on_signal() -> None:
        signalled.append(loop.time())
        if signalled[-1] > signalled[0] + ECHO_SECONDS:
            server.hurry()
        server.stop()

    for number in _stop_signals():
        loop.add_signal_handler(number, on_signal)
    async with server:
        print(f"{READY}{server.address}", flush=True)
        if parent:
            sys.stdout = sys.stderr  # the parent reads only a last word
        gc.freeze()  # numba's many objects would make each full collection a long pause
        tasks = Tasks(server.stop)
        tasks.start(when_orphaned(parent, server.stop))
        await server.wait()
        tasks.cancel()
        if parent and server.drained:
            with contextlib.suppress(OSError):
                os.write(1, DRAINED.encode())


def _stop_signals() -> list[signal.Signals]:
    """A terminal that closes stops a server in good order too, unless it is under nohup."""
    hang_up = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN)
    return [signal.SIGINT, signal.SIGTERM, *hang_up]
