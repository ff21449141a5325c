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
from aps.cli import server_options as option
from aps.errors import ApsError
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
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run one shard server. It prints `serving on HOST:PORT` once it is ready."""
    from aps.server import Server

    logging.basicConfig(format="%(asctime)s aps: %(message)s", datefmt="%H:%M:%S")
    allow_many_connections()
    try:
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
