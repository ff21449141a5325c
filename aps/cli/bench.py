"""aps bench"""

import contextlib
import json
import secrets
from enum import StrEnum
from typing import Annotated

import typer
import uvloop

from aps.base import limits
from aps.base.access import Access
from aps.base.address import parse
from aps.cli import server_options as option
from aps.clientside.resizing import lead_at
from aps.discovery.directory import Directory
from aps.launch.bench import Workload, measure
from aps.launch.cluster import LocalCluster


class Optimizer(StrEnum):
    sgd = "sgd"
    adam = "adam"


class Transport(StrEnum):
    tcp = "tcp"
    shm = "shm"


def bench(
    size: Annotated[int, typer.Option(min=1, max=limits.ELEMENTS, help="Elements.")] = 262_144,
    servers: Annotated[int, typer.Option(min=1, max=limits.SERVERS)] = 1,
    workers: Annotated[int, typer.Option(min=1, max=limits.SESSIONS)] = 1,
    optimizer: Optimizer = Optimizer.sgd,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time for.")] = 5.0,
    transport: Transport = Transport.tcp,
    device: option.Device = "cpu",
    address: Annotated[
        str | None,
        typer.Option(
            help="Measure these servers. They keep the benchmark's table until they stop."
        ),
    ] = None,
    check_finite: Annotated[
        bool, typer.Option("--check-finite", help="Scan each gradient on the client too.")
    ] = False,
) -> None:
    """Time a step: push a gradient, apply the optimizer, pull the parameters.

    The last line is JSON. Its `verified` says that the final parameters agree with NumPy.
    """
    limits.number("--seconds", seconds)
    with contextlib.ExitStack() as stack:
        if address is None:
            address = stack.enter_context(LocalCluster(servers, device=device)).address
        servers, table = uvloop.run(_count(address)), f"bench-{secrets.token_hex(4)}"
        plan = Workload(address, table, size, workers, optimizer, seconds, check_finite, transport)
        result = measure(plan)
    setting = {"peer": "aps", "transport": transport, "size": size, "servers": servers}
    print(json.dumps(setting | {"workers": workers, "optimizer": optimizer} | result))
    if not result["verified"]:
        raise typer.Exit(1)


async def _count(address: str) -> int:
    with contextlib.closing(Directory(parse(address))) as directory:
        await directory.open(timeout=30)
        welcome = await lead_at(directory.lead, Access.of(directory.where), 30)
        return len(welcome.job or welcome.founders or await directory.listed(30))
