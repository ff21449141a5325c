"""The dashboard's page, in a real browser, about a real job."""

import asyncio
import math
import signal
import subprocess

import pytest

import aps
from aps.base.processes import python
from tests.support.browser import chromium, dashboard_process, says
from tests.support.children import answer, server_process, worker_process
from tests.support.jobs import free_port, ones, zeros

MARKUP = "</script><img src=x onerror=alert(1)> \"$data' \\ 名前 [/b]"


@pytest.fixture
async def visit(nothing_leaks):
    async with chromium() as visit:
        yield visit


async def test_a_killed_worker_is_named_and_marked(serve, family, visit):
    job = await serve(2)
    workers = [await worker_process(family, job.address, 8, name=name) for name in ("ann", "bob")]
    await job.join(zeros(8), optimizer=aps.SGD(lr=0.25))
    await answer(workers[1], "step()")
    await answer(workers[1], "report(loss=0.5)")
    page = await visit((await dashboard_process(family, job.address))[1])
    await says(page, "#level", "Healthy")
    await says(page, "#reported figcaption", "loss0.5")
    await says(page, "#reported figcaption", "learning rate0.25")
    workers[1].kill()
    await says(page, "#summary", "Worker 1 died")
    await says(page, "#advice", "bob")
    await says(page, "#workers tbody tr:first-child", "lost")
    await says(page, "#events li:first-child", "Worker 1 (bob) lost its connection")
    await says(page, "#marks", "death")
    await worker_process(family, job.address, 8, name="bob again")
    await says(page, "#level", "Healthy")


@pytest.mark.long
async def test_it_recovers_from_no_job_a_dead_server_and_a_lost_connection(family, visit):
    ports = free_port(), free_port()
    address = f"127.0.0.1:{ports[0]}"
    dashboard, url = await dashboard_process(family, address, f"--port={ports[1]}")
    page = await visit(url)
    await says(page, "#summary", f"hasn't started: nothing answers at {address}")
    server, _ = await server_process(family, f"--port={ports[0]}")
    await says(page, "#summary", "no worker has joined")
    await worker_process(family, address, 8)
    await says(page, "#level", "Healthy")

    server.send_signal(signal.SIGSTOP)
    await says(page, "#summary", f"Server {address} is unreachable")
    server.send_signal(signal.SIGCONT)
    await says(page, "#level", "Healthy")

    dashboard.kill()
    await says(page, "#offline", "Lost the connection")
    await dashboard_process(family, address, f"--port={ports[1]}")
    await says(page, "#link", "live")
    assert await page.is_hidden("#offline")

    server.kill()
    await says(page, "#summary", f"Server {address} is unreachable")
    await server_process(family, f"--port={ports[0]}")
    await says(page, "#events", "The servers have restarted")
    await says(page, "#summary", "no worker has joined")


async def test_names_stay_text_live_and_saved(serve, family, visit, tmp_path):
    job = await serve()
    arrays = ({MARKUP: make(4), "b": make(4)} for make in (zeros, ones))
    ps = await job.join(*arrays, table=MARKUP, name=MARKUP, optimizer=aps.SGD(lr=0.1))
    ps.report(**{MARKUP: 1})
    live = await visit((await dashboard_process(family, job.address))[1])
    await ps.step()
    while not await live.locator("#norms li").count():
        await ps.step()
    await says(live, "#reported", MARKUP)
    file = tmp_path / "my report.html"
    await asyncio.to_thread(
        subprocess.check_call, python("aps", "dashboard", job.address, f"--save={file}")
    )
    saved = await visit(file.as_uri())
    for page in live, saved:
        for part in "#workers", "#reported", "#servers", "#norms", "#events":
            await says(page, part, MARKUP)
        assert not await page.locator("img").count()
    await says(saved, "#link", "Saved")
    assert await saved.evaluate("run.times.length") > 1  # from the dashboard, so it has history


async def test_a_nan_loss_is_a_gap(serve, family, visit):
    job = await serve()
    ps = await job.join(zeros(4))
    page = await visit((await dashboard_process(family, job.address))[1])
    plotted = "charts.reported.get('metric:loss')?.plot.data[1]"
    for loss, drawn in (2, "2"), (math.nan, "null"), (1, "1"):
        ps.report(loss=loss)
        while not await page.evaluate(f"{plotted}?.at(-1) === {drawn}"):
            await asyncio.sleep(0.05)
        await says(page, "#level", "Healthy" if loss == loss else "Needs a look")
    values = await page.evaluate(plotted)
    assert set(values[values.index(2) : values.index(1)]) == {2, None}
    await page.focus("#reported .plot")
    await page.keyboard.press("End")
    await says(page, "#announcer", "loss")


async def test_it_fits_a_phone_and_has_both_themes(serve, family, visit):
    job = await serve(3)
    for ps in await job.crew(2, 8, optimizer=aps.Add(), consistency=aps.Bounded(7), table="t" * 99):
        await ps.step()
    url = (await dashboard_process(family, job.addresses[1]))[1]  # it finds the other two
    page = await visit(url, viewport={"width": 360, "height": 700}, color_scheme="dark")
    await says(page, "#staleness", "bound 15")
    assert await page.locator("#servers tbody tr").count() == 3
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    background = "getComputedStyle(document.body).backgroundColor"
    dark = await page.evaluate(background)
    await page.press("#theme", "Enter")
    assert await page.evaluate(background) != dark
