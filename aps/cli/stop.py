"""aps stop"""

from typing import Annotated

import typer
import uvloop

from aps.base.access import Access
from aps.base.address import parse, spelled
from aps.cli import job_options as option
from aps.clientside.admin import stop_job


def stop(
    address: option.Job,
    timeout: option.Timeout = 5.0,
    force: Annotated[
        bool, typer.Option("--force", help="Don't save, and clear the job's records from etcd.")
    ] = False,
) -> None:
    """Save a job, if it keeps checkpoints, and stop its servers."""
    where = parse(address)
    uvloop.run(stop_job(where, Access.of(where), timeout, force=force))
    print(f"stopped {spelled(where)}")
