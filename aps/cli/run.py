"""aps run"""

import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from aps.base import limits
from aps.base.access import Access, sharing
from aps.base.address import parse, parse_etcd, parse_one, reachable, spelled
from aps.base.errors import ApsError, UsageError
from aps.base.processes import SAVING_SECONDS, Family, first_failure, start_servers
from aps.cli import server_options as option
from aps.clientside.admin import live_servers
from aps.dashboard.launch import launched
from aps.launch.workers import Workers


def run(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    servers: Annotated[int, typer.Option(min=1, max=limits.SERVERS)] = 1,
    workers: Annotated[int, typer.Option(min=1, max=limits.SESSIONS)] = 1,
    max_restarts: Annotated[
        int, typer.Option(min=0, help="How many times each worker may fail and be started again.")
    ] = 0,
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
    this command's.
    """
    if not shutil.which(command[0]):
        raise UsageError(f"can't run {command[0]!r}; for a script, write `-- python SCRIPT`")
    if report and not dashboard:
        raise UsageError("--report saves the dashboard's page, so drop --no-dashboard")
    if report and (report.expanduser().is_dir() or not report.expanduser().parent.is_dir()):
        raise UsageError(f"can't write {report}; give --report a file in a folder that exists")
    adjusted = {
        "shards": shards or (join and max(servers // (1 + backups), 1)),
        "exit_when_done": exit_when_done and not max_restarts,  # or they might go early
    }
    each = option.for_each(servers, context.params | adjusted)
    env = _access(insecure, tls_cert)
    if join and uvloop.run(live_servers(job := parse_etcd(join))):
        if not (insecure or Access.of(None).token):
            raise UsageError(
                f"{job} is already running; choose another name, or `aps stop` it. "
                "For several runs to be one job, give them all the same APS_TOKEN"
            )
        typer.echo(f"aps: {job} is already running, so this run becomes part of it", err=True)
    family = Family(SAVING_SECONDS) if checkpoint_dir or backups else Family()
    with family, contextlib.ExitStack() as finale:
        listening = [str(reachable(parse_one(a))) for a in start_servers(family, each, env)]
        env["APS_ADDRESS"], started = join or ",".join(listening), family.children
        typer.echo(f"aps: the job is at {spelled(parse(env['APS_ADDRESS']))}", err=True)
        if token := env["APS_TOKEN"]:
            for name in [join] if join else listening:
                finale.enter_context(sharing(token, parse(name)))
        if dashboard:
            url = finale.enter_context(launched(env, dashboard_port))
            typer.echo(f"aps: its dashboard is at {url}", err=True)
            if report:
                finale.callback(_save, url, report)
        with Workers(command, workers, env, max_restarts) as running:
            failure = running.wait(lambda: None if backups else first_failure("server", started))
        unsaved = [server for server in started if checkpoint_dir and server.poll() is None]
    if failure := failure or first_failure("server", unsaved):
        typer.echo(f"aps: {failure.text}, so the job was ended", err=True)
        raise typer.Exit(failure.status)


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
