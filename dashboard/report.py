"""The run so far, as one file."""

import logging
from collections.abc import Sequence
from pathlib import Path

import aiohttp
import msgspec

from aps.address import Address
from aps.dashboard.history import History, Run
from aps.dashboard.page import Page
from aps.dashboard.watcher import Watcher
from aps.errors import UnavailableError, UsageError

log = logging.getLogger("aps")

TIMEOUT = aiohttp.ClientTimeout(total=10)


async def run_of_job(servers: Sequence[Address], timeout: float) -> Run:
    """Servers keep no history, but the lead knows of any dashboard that does."""
    async with Watcher(servers, timeout) as watcher:
        snapshot = await watcher.glance()
    try:
        if snapshot.dashboard:
            run = await run_of_dashboard(snapshot.dashboard)
            if run.snapshot.job == snapshot.job:  # a loopback URL may be another machine's
                return run
        log.warning(
            "no dashboard of this job's was found, so the report has only this moment; "
            "if one is running, give its URL as the address"
        )
    except UnavailableError as error:
        log.warning("the report has only this moment: %s", error)
    history = History()
    history.add(snapshot)
    return history.run(snapshot)


async def run_of_dashboard(url: str) -> Run:
    try:
        async with aiohttp.ClientSession(timeout=TIMEOUT, raise_for_status=True) as client:
            answer = await client.get(f"{url.strip().rstrip('/')}/_run", allow_redirects=False)
            return msgspec.json.decode(await answer.read(), type=Run)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise UnavailableError(
            f"can't read the dashboard at {url} ({error or 'no answer'}); "
            "run this on its machine, while it is up"
        ) from None


def save(run: Run, path: Path) -> None:
    try:
        path.expanduser().write_text(Page().render(run, live=False), "utf-8")
    except OSError as error:
        raise UsageError(f"can't write {path}: {error.strerror}; choose another file") from None
