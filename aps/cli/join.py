"""aps join"""

import subprocess
import time
from typing import Annotated

import typer

from aps.base import limits
from aps.base.access import Access
from aps.base.address import Etcd, parse, spelled
from aps.base.errors import UsageError
from aps.base.processes import SAVING_SECONDS, Failure, Family, first_failure, start_servers
from aps.cli import server_options as option
from aps.launch.reservation import Reservation
from aps.launch.workers import Workers, require_runnable

SERVER_OPTIONS = (
    "host",
    "port",
    "advertise",
    "device",
    "plugin",
    "max_memory",
    "tls_cert",
    "tls_key",
)


def join(
    context: typer.Context,
    address: Annotated[str, typer.Argument(help="The lead's HOST:PORT, or etcd://HOST:PORT/JOB")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", show_default=False)
    ] = None,
    workers: Annotated[int, typer.Option(min=1, max=limits.SESSIONS)] = 1,
    serve: Annotated[
        bool, typer.Option("--serve", help="Lend this machine as a server too.")
    ] = False,
    max_restarts: option.MaxRestarts = 0,
    timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds to wait for the job to be there.")
    ] = 30.0,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.  [default: as the lead does]")
    ] = None,
    port: option.Port = 0,
    advertise: option.Advertise = None,
    device: option.Device = "cpu",
    plugin: option.Plugins = None,
    max_memory: option.MaxMemory = None,
    insecure: option.Insecure = False,
    tls_cert: option.TlsCert = None,
    tls_key: option.TlsKey = None,
) -> None:
    """Run COMMAND once per worker, in a job that is running elsewhere.

    Each worker gets APS_ADDRESS and a free APS_RANK. With --serve, this machine holds a share of
    the model too, and gives it back when the workers are done or this command is told to stop.
    """
    given = [name for name in SERVER_OPTIONS if option.is_given(context, name)]
    if given and not serve:
        raise UsageError(f"--{given[0].replace('_', '-')} is for a server, so add --serve")
    if not (command or serve):
        raise UsageError("there is nothing to do; add `-- python SCRIPT`, or --serve, or both")
    if command:
        require_runnable(command)
    where = parse(address)
    access = Access.of(where)
    env = {"APS_ADDRESS": address, "APS_TOKEN": access.token or ""}
    with Family(SAVING_SECONDS) as family, Reservation(where, access) as reservation:
        ranks = reservation.take(workers if command else 0, limits.number("--timeout", timeout))
        typer.echo(f"aps: joined {spelled(where)}{_as(ranks)}", err=True)
        if serve:
            lead = address if isinstance(where, Etcd) else str(where[0])
            lending = [f"--join={lead}", "--kind=lent", *(f"--rank={rank}" for rank in ranks)]
            lending += option.repeated(context, [*given, "insecure"])
        servers, dismissed = family.children, True
        try:
            start_servers(family, [lending] if serve else [], env)
            with Workers(command or (), ranks, env, max_restarts) as running:
                running.start()
                failure = running.wait(lambda: None) if command else _outlast(servers[0])
            dismissed = False
        finally:  # before the drain, which the job's end may spare
            reservation.finish(dismissed=dismissed)
    if failure := failure or first_failure("server", servers):
        typer.echo(f"aps: {failure.text}", err=True)
        raise typer.Exit(failure.status)


def _as(ranks: tuple[int, ...]) -> str:
    return f", as rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else ""


def _outlast(server: "subprocess.Popen[bytes]") -> Failure | None:
    while server.poll() is None:
        time.sleep(0.05)
    return None
