"""aps status"""

import contextlib
import itertools
from typing import Annotated

import msgspec
import typer
import uvloop

from aps.base import limits
from aps.base.access import Access
from aps.base.address import Where, parse
from aps.cli import job_options as option
from aps.dashboard.launch import keyed


def status(
    address: option.Job,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Again each second, until Ctrl-C.")
    ] = False,
    timeout: option.Timeout = 3.0,
) -> None:
    """Show how a job is doing, and who is holding it up."""
    with contextlib.suppress(*[KeyboardInterrupt] * watch):
        uvloop.run(_show(parse(address), limits.number("--timeout", timeout), as_json, watch))


async def _show(where: Where, timeout: float, as_json: bool, watch: bool) -> None:
    from rich.console import Console

    from aps.dashboard.terminal import rendered
    from aps.dashboard.watcher import Watcher

    console = Console()
    if not console.is_terminal:
        console.width = 200  # so that grep finds a row whole
    async with Watcher(where, access := Access.of(where), timeout) as watcher:
        snapshots = watcher.follow()
        for count in itertools.count() if watch else [0]:
            snapshot = await (anext(snapshots) if watch else watcher.glance())
            if as_json:
                print(msgspec.json.encode(snapshot).decode(), flush=True)
                continue
            if snapshot.dashboard:
                snapshot.dashboard = keyed(snapshot.dashboard, access.token)
            with console:  # in one write, so that it doesn't flicker
                if watch and console.is_terminal:
                    console.clear()
                elif count:
                    console.line()
                console.print(rendered(snapshot))
