"""aps stop"""

import uvloop

from aps.address import parse
from aps.cli import job_options as option
from aps.monitor import stop_servers


def stop(address: option.Job, timeout: option.Timeout = 5.0) -> None:
    """Stop a job's servers."""
    servers = parse(address)
    uvloop.run(stop_servers(servers, timeout))
    print(f"stopped {','.join(map(str, servers))}")
