"""The options of the commands that visit a job."""

from typing import Annotated

import typer

Job = Annotated[
    list[str], typer.Argument(envvar="APS_ADDRESS", help="HOST:PORT,… or etcd://HOST:PORT/JOB")
]
Timeout = Annotated[float, typer.Option(min=0.1, help="Seconds to try each server for.")]
