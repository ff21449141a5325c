"""aps run"""

import contextlib
import os
import secrets
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from aps.base import limits
from aps.base.access import Access, sharing, trusting
from aps.base.address import Address, advertised, parse, parse_etcd, parse_one, reachable, spelled
from aps.base.errors import ApsError, UsageError
from aps.base.machine import outward_address
from aps.base.processes import SAVING_SECONDS, Failure, Family, first_failure, start_servers
from aps.cli import server_options as option
from aps.clientside.admin import live_servers
from aps.clientside.resizing import introduce
from aps.dashboard.launch import launched
from aps.launch.reservation import Reservation
from aps.launch.workers import Workers, require_runnable


def run(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    servers: Annotated[int, typer.Option(min=1, max=limits.SERVERS)] = 1,
    workers: Annotated[int, typer.Option(min=1, max=limits.SESSIONS)] = 1,
    max_restarts: option.MaxRestarts = 0,
    dashboard: Annotated[bool, typer.Option(help="Serve a page about the job.")] = True,
    dashboard_port: option.Port = 0,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save that page when the job ends.")
    ] = None,
    host: option.Host = "127.0.0.1",
    port: option.Port = 0,
    advertise: option.Advertise = None,
    device: option.Device = "cpu",
    plugin: option.Plugins = None,
    max_memory: option.MaxMemory = None,
    evict_after: option.EvictAfter = 30.0,
    exit_when_done: option.ExitWhenDone = False,
    insecure: option.Insecure = False,
    tls_cert: option.TlsCert = None,
    tls_key: option.TlsKey = None,
    checkpoint_dir: option.CheckpointDir = None,
    checkpoint_every: option.CheckpointEvery = None,
    join: option.Join = None,
    shards: option.Shards = None,
    backups: option.Backups = 0,
) -> None:
    """Start servers and a dashboard here, and run COMMAND once per worker.

    Each worker gets APS_ADDRESS, APS_TOKEN, APS_RANK and APS_WORKERS. Servers take ports from
    --port upward. If a worker fails and has no restarts left, the rest are ended and its status is
    this command's. Otherwise it waits for the workers that `aps join` has added too.
    """
    require_runnable(command)
    etcd = parse_etcd(join) if join else None
    if report and not dashboard:
        raise UsageError("--report saves the dashboard's page, so drop --no-dashboard")
    if report and (report.expanduser().is_dir() or not report.expanduser().parent.is_dir()):
        raise UsageError(f"can't write {report}; give --report a file in a folder that exists")
    adjusted = {
        "shards": shards or (join and max(servers // (1 + backups), 1)),
        "exit_when_done": exit_when_done and not max_restarts,  # or they might go early
    }
    each = [[*own, "--launched"] for own in option.for_each(servers, context.params | adjusted)]
    env = _access(insecure, tls_cert)
    if (job := etcd) and uvloop.run(live_servers(job)):
        if not (insecure or Access.of(None).token):
            raise UsageError(
                f"{job} is already running; choose another name, or `aps stop` it. "
                "For several runs to be one job, give them all the same APS_TOKEN"
            )
        typer.echo(f"aps: {job} is already running, so this run becomes part of it", err=True)
    family = Family(SAVING_SECONDS) if checkpoint_dir or backups else Family()
    with family, contextlib.ExitStack() as finale:
        bound = [parse_one(address) for address in start_servers(family, each, env)]
        listening, started = [str(reachable(address)) for address in bound], family.children
        env["APS_ADDRESS"] = join or ",".join(listening)
        where, authority = parse(env["APS_ADDRESS"]), env["APS_TLS_CA"]
        access = Access(env["APS_TOKEN"] or None, trusting(Path(authority)) if authority else None)
        uvloop.run(introduce([] if etcd else listening, access))
        reservation = finale.enter_context(Reservation(where, access, range(workers)))
        typer.echo(f"aps: the job is at {spelled(where)}", err=True)
        names = [parse(name) for name in ([join] if join else listening)]
        files = [finale.enter_context(sharing(token, n)) for n in names if (token := access.token)]
        made = files[0] if files and not Access.of(None).token else None
        public = str(etcd or _public(bound[0], advertise))
        _invite(public, command, bool(checkpoint_dir or backups) and not tls_cert, made)
        if dashboard:
            url = finale.enter_context(launched(env, dashboard_port))
            typer.echo(f"aps: its dashboard is at {url}", err=True)
            if report:
                finale.callback(_save, url, report)

        def check() -> Failure | None:
            return None if backups else first_failure("server", started)

        with Workers(command, range(workers), env, max_restarts) as running:
            running.start()
            failure = running.wait(check)
        failure = failure or _outlast_joiners(reservation, check)
        unsaved = [server for server in started if checkpoint_dir and server.poll() is None]
    if failure := failure or first_failure("server", unsaved):
        typer.echo(f"aps: {failure.text}, so the job was ended", err=True)
        raise typer.Exit(failure.status)


def _public(bound: Address, advertise: str | None) -> Address:
    if advertise:
        return advertised(advertise, bound.port)
    return bound if reachable(bound) == bound else Address(outward_address(), bound.port)


def _invite(address: str, command: list[str], lendable: bool, token_file: Path | None) -> None:
    """`token_file` is given if nobody but this command knows the token."""
    joining = shlex.join(["aps", "join", address, *["--serve"] * lendable, "--", *command])
    typer.echo(f"aps: to add to it, run: {joining}", err=True)
    if token_file:
        advice = "another machine needs that as APS_TOKEN"
        typer.echo(f"aps: the job's token is in {token_file}, and {advice}", err=True)


def _outlast_joiners(
    reservation: Reservation, check: Callable[[], Failure | None]
) -> Failure | None:
    reservation.finish()
    if reservation.others:
        typer.echo("aps: the workers here are done; waiting for those that have joined", err=True)
    while reservation.others and not check():
        time.sleep(0.05)
    return check()


def _access(insecure: bool, certificate: Path | None) -> dict[str, str]:
    """The variables that let the job's processes in."""
    token = Access.of(None).token or ("" if insecure else secrets.token_urlsafe())
    authority = certificate and (
        os.environ.get("APS_TLS_CA") or certificate.expanduser().absolute()
    )
    return {"APS_TOKEN": token, "APS_TLS_CA": str(authority or "")}


def _save(url: str, path: Path) -> None:
    from aps.dashboard.report import run_of_dashboard, save

    try:
        save(uvloop.run(run_of_dashboard(url, Access())), path)
        typer.echo(f"aps: saved {path}", err=True)
    except ApsError as error:  # the job's own outcome matters more
        typer.echo(f"aps: {error}", err=True)
