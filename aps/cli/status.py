"""aps status"""

from typing import Annotated

import msgspec
import typer
import uvloop

from aps.address import parse
from aps.monitor import ask_once
from aps.protocol import messages as m


def status(
    address: Annotated[
        list[str], typer.Argument(envvar="APS_ADDRESS", help="The job's servers: HOST:PORT,…")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds to try the lead for.")] = 5.0,
) -> None:
    """Show who is in a job, and whom they are waiting for."""
    job = uvloop.run(ask_once(parse(address)[0], m.Describe(), timeout))
    assert isinstance(job, m.Description)
    if as_json:
        print(msgspec.json.encode(msgspec.structs.asdict(job)).decode())
        return
    print(f"tables: {len(job.tables)}, clients: {len(job.members)}")
    for group, plan in job.controllers.items():
        done = f"{plan.epoch} of {plan.epochs} epochs done"
        print(f"{group!r}: {done}, {plan.batches_per_second:.1f} batches/s")
    for member in job.members:
        role = "reader" if member.rank is None else f"worker {member.rank}"
        state = f"waiting {member.waiting}" if member.waiting else "connected"
        metrics = "".join(f", {name}={value:.4g}" for name, value in member.metrics.items())
        line = f"{member.name} ({role} of {member.group!r}): {state if member.present else 'lost'}"
        print("".join(c if c.isprintable() else repr(c)[1:-1] for c in line + metrics))
