"""aps serve"""

import asyncio
import contextlib
import gc
import logging
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer
import uvloop

from aps import limits, plugins
from aps.access import Access, presenting, trusting
from aps.address import parse_etcd
from aps.cli import server_options as option
from aps.errors import ApsError, UsageError
from aps.processes import READY, allow_many_connections, when_orphaned

if TYPE_CHECKING:
    from aps.server import Server


def serve(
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
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run one shard server. It prints `serving on HOST:PORT` once it is ready."""
    from aps.server import Server

    logging.basicConfig(format="%(asctime)s aps: %(message)s", datefmt="%H:%M:%S")
    allow_many_connections()
    try:
        if checkpoint_every and not checkpoint_dir:
            raise UsageError("--checkpoint-every needs --checkpoint-dir too")
        if not join and (shards or backups):
            raise UsageError("--shards and --backups need --join etcd://HOST:PORT/JOB too")
        if join and not shards:
            raise UsageError("--join needs --shards too, to say how many the job has")
        certificate, access = presenting(tls_cert, tls_key), Access.of(None)
        every = limits.CHECKPOINT_SECONDS if checkpoint_every is None else checkpoint_every
        with contextlib.redirect_stdout(sys.stderr):  # the first line out must be ours
            rules = [rule for name in dict.fromkeys(plugin or ()) for rule in plugins.load(name)]
        server = Server(
            host,
            port,
            advertise=advertise,
            device=device,
            rules=rules,
            max_memory=max_memory,
            evict_after=limits.number("--evict-after", evict_after),
            exit_when_done=exit_when_done,
            insecure=insecure,
            access=Access(access.token, (access.tls or trusting(tls_cert)) if tls_cert else None),
            certificate=certificate,
            checkpoint_dir=checkpoint_dir,
            checkpoint_every=limits.number("--checkpoint-every", every),
            join=parse_etcd(join) if join else None,
            shards=shards or 1,
            backups=backups,
        )
        uvloop.run(_run(server, parent))
    except ApsError as error:
        if not parent or sys.stdout is sys.stderr:
            raise
        print(error)  # the parent raises it as its own, once for all its servers
        raise typer.Exit(1) from None


async def _run(server: "Server", parent: int | None) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, server.stop)
    async with server:
        print(f"{READY}{server.address}", flush=True)
        if parent:
            sys.stdout = sys.stderr  # the parent reads no more
        gc.freeze()  # numba's many objects would make each full collection a long pause
        orphaned = asyncio.create_task(when_orphaned(parent, server.stop))
        await server.wait()
        orphaned.cancel()
