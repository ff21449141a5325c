"""The `aps` command. Each subcommand has a file, and imports what is slow only when it runs."""

import importlib.metadata
import signal
import sys
from typing import Annotated

import typer

from aps.base.errors import ApsError
from aps.cli import (
    bench,
    checkpoint,
    dashboard,
    demo,
    drain,
    export,
    join,
    run,
    serve,
    status,
    stop,
)


def main() -> None:
    app = typer.Typer(
        help="An asyncio parameter server.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    app.command()(demo.demo)
    app.command(context_settings={"allow_interspersed_args": False})(run.run)
    app.command()(join.join)
    app.command()(serve.serve)
    app.command()(drain.drain)
    app.command()(status.status)
    app.command()(dashboard.dashboard)
    app.command()(checkpoint.checkpoint)
    app.command()(stop.stop)
    app.command()(export.export)
    app.command()(bench.bench)
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that no child is left behind
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        app(prog_name="aps")
    except ApsError as error:
        sys.exit(f"aps: {error}")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it is on its way out already


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"aps {importlib.metadata.version('async-parameter-server')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version)
    ] = False,
) -> None:
    pass
