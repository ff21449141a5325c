"""aps drain"""

from typing import Annotated

import typer
import uvloop

from aps.base.access import Access
from aps.base.address import parse_one
from aps.cli import job_options as option
from aps.clientside import resizing


def drain(
    server: Annotated[str, typer.Argument(help="Its HOST:PORT, as `aps status` shows it")],
    timeout: option.Timeout = 5.0,
) -> None:
    """Move a server's share to the job's other servers, and stop it."""
    address = parse_one(server)
    uvloop.run(resizing.drain(address, Access.of((address,)), timeout))
    print(f"drained {address}")
