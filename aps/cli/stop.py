"""aps stop"""

from typing import Annotated

import typer
import uvloop

from aps.address import parse
from aps.monitor import stop_servers


def stop(
    address: Annotated[
        list[str], typer.Argument(envvar="APS_ADDRESS", help="The job's servers: HOST:PORT,…")
    ],
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds to try each server for.")] = 5.0,
) -> None:
    """Stop a job's servers."""
    servers = parse(address)
    uvloop.run(stop_servers(servers, timeout))
    print(f"stopped {','.join(map(str, servers))}")
