"""aps checkpoint"""

import uvloop

from aps.base.access import Access
from aps.base.address import parse
from aps.cli import job_options as option
from aps.clientside.admin import save_job


def checkpoint(address: option.Job, timeout: option.Timeout = 5.0) -> None:
    """Save a job now, in its servers' --checkpoint-dir."""
    where = parse(address)
    print(f"saved checkpoint {uvloop.run(save_job(where, Access.of(where), timeout))}")
