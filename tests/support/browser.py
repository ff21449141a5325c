"""The system's Chromium, and a dashboard for it to look at."""

import asyncio
import contextlib
import subprocess

from playwright.async_api import async_playwright

from aps.base.processes import python
from tests.support.jobs import MOMENT
from tests.support.tools import program

# It may reach loopback, and nothing else.
FLAGS = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.asynccontextmanager
async def chromium():
    """Gives `visit(url, **options)`. Any error or foreign request on a page fails the test."""
    path, complaints = program("chromium", "chromium"), []

    async def visit(url, **options):
        page = await browser.new_page(**options)
        page.set_default_timeout(30_000 * MOMENT)
        page.on("pageerror", complaints.append)
        page.on("dialog", complaints.append)
        page.on("request", lambda r: r.url.startswith(url) or complaints.append(r.url))
        await page.goto(url)
        return page

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        try:
            yield visit
        finally:
            await browser.close()
    assert complaints == []


async def says(page, selector, text):
    await page.locator(selector, has_text=text).first.wait_for()


async def dashboard_process(family, *arguments):
    process = family.spawn(
        python("aps", "dashboard", *arguments), stdout=subprocess.PIPE, text=True
    )
    return process, (await asyncio.to_thread(process.stdout.readline)).split()[-1]
