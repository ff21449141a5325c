"""The run so far, as one file."""

import logging
from pathlib import Path

import aiohttp
import msgspec

from aps.base.access import Access, dashboard_key
from aps.base.address import Where
from aps.base.errors import UnavailableError, UsageError
from aps.dashboard.history import History, Run
from aps.dashboard.page import Page
from aps.dashboard.watcher import Watcher

log = logging.getLogger("aps")

TIMEOUT = aiohttp.ClientTimeout(total=10)


async def run_of_job(where: Where, access: Access, timeout: float) -> Run:
    """Servers keep no history, but the lead knows of any dashboard that does."""
    async with Watcher(where, access, timeout) as watcher:
        snapshot = await watcher.glance()
    try:
        if snapshot.dashboard:
            run = await run_of_dashboard(snapshot.dashboard, access)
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


async def run_of_dashboard(url: str, access: Access) -> Run:
    headers = {"Authorization": f"Bearer {dashboard_key(access.token)}"} if access.token else {}
    try:
        async with aiohttp.ClientSession(
            timeout=TIMEOUT, headers=headers, raise_for_status=True
        ) as client:
            answer = await client.get(
                f"{url.strip().rstrip('/')}/_run", allow_redirects=False, ssl=access.tls or True
            )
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
