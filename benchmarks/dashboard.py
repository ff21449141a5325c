"""What the dashboard costs, and how soon it shows things, for docs/reference/performance.md."""

import asyncio
import contextlib
import math
import multiprocessing
import random
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import typer
from rig import Stand, mean_ms, side_by_side

import aps
from aps.base.processes import Family
from aps.dashboard import snapshot as s
from aps.dashboard.diagnosis import diagnosed
from aps.dashboard.launch import launched

app = typer.Typer(add_completion=False)
WORKER = (
    "import aps, numpy\naps.blocking.Client(numpy.zeros(8)).start(); print(flush=True); input()"
)
VIEWERS = """
import aiohttp, asyncio, sys
async def view(client):
    async for _ in await client.ws_connect(sys.argv[1] + "_updates"): pass
async def main():
    async with aiohttp.ClientSession() as client:
        await asyncio.gather(*(view(client) for _ in range(10)))
asyncio.run(main())
"""


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def hold_pages(url, opened):
    with chromium() as browser:
        for _ in range(10):
            (page := browser.new_page()).goto(url)
            page.locator("#link", has_text="live").wait_for()
        opened.set()
        page.wait_for_timeout(1e9)


@app.command()
def cost(size: int = 262_144, browser: bool = False, rounds: int = 30):
    """A step with ten pages open, and with no dashboard at all.

    The pages are WebSocket clients, as when the browsers are on other machines. With --browser
    they are Chromium's, drawing on the job's own cores.
    """
    context = multiprocessing.get_context("spawn")
    with Stand() as stand, launched({"APS_ADDRESS": stand.address}) as url, Family() as family:
        ps, me = stand.client(size), psutil.Process()
        ps.report(loss=1)
        if browser:
            (
                holder := context.Process(target=hold_pages, args=(url, opened := context.Event()))
            ).start()
            opened.wait()
            stand.callback(holder.kill)
        else:
            family.spawn([sys.executable, "-c", VIEWERS, url])
        time.sleep(3)
        watching = [p for p in me.children(recursive=True) if "serve" not in p.cmdline()]

        def turn(number):
            for process in watching:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            return 1e3 / stand.run(mean_ms(ps.step, 2))

        contenders = {"no dashboard": signal.SIGSTOP, "ten pages": signal.SIGCONT}
        turns = {name: partial(turn, number) for name, number in contenders.items()}
        side_by_side(f"{size:,} elements", turns, "steps/s", rounds)


@app.command()
def death(rounds: int = 15):
    """From killing a worker to the page's saying so."""
    seconds, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with aps.LocalCluster(2, dashboard=True) as cluster, chromium() as browser, Family() as family:
        (page := browser.new_page()).goto(cluster.dashboard_url)
        for _ in range(rounds):
            env = {"APS_ADDRESS": cluster.address}
            (
                worker := family.spawn([sys.executable, "-c", WORKER], env=env, **pipes)
            ).stdout.readline()
            page.locator("#level", has_text="Healthy").wait_for()
            time.sleep(random.random())  # anywhere between two surveys
            began = time.perf_counter()
            worker.kill()
            while "died" not in page.inner_text("#summary"):
                time.sleep(0.02)
            seconds.append(time.perf_counter() - began)
    print(f"median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s")


def generated(now):
    shares = s.Shares(0.7, 0.2, 0.1)
    workers = [
        s.Worker(name=f"node{rank // 8}/{rank}", group="params", rank=rank, state="working",
                 waiting=None, steps=10**5, steps_per_second=2, step_seconds=0.5, lag=250,
                 last_heartbeat=now + 86400, time=shares, refused=0, metrics={"loss": 1})
        for rank in range(256)
    ]  # fmt: skip
    servers = [
        s.Server(address=f"node{n}:7000", state="up", device="cpu", memory=10**8,
                 max_memory=10**10, load=0.5)
        for n in range(32)
    ]  # fmt: skip
    norms = {f"layer{n}.weight": random.random() for n in range(161)}
    table = s.Table(
        name="params", dtype="float32", size=10**8, version=1, rules=["Adam"],
        memory=[10**8] * 32, gradient_norms=norms,
    )  # fmt: skip
    group = s.Group(
        name="params", consistency="Async", workers=256, missing=0, updates=10**7, lr=1e-3,
        staleness={240: 9, 256: 20}, staleness_bound=None, plan=None, hold_up=None,
    )  # fmt: skip
    parts = {"workers": workers, "servers": servers, "tables": [table], "groups": [group]}
    return diagnosed(s.Snapshot(time=now, address="node0:7000", table_count=1, **parts))


def serve_a_day(sock, ready):
    from aps.dashboard.app import Dashboard

    async def serve():
        dashboard = Dashboard(job := generated(time.time() - 86400))
        for second in range(1, 86400):
            job.time += 1
            job.metrics = {f"m{n}": random.random() for n in range(7)}
            job.metrics["loss"] = math.exp(-second / 20000) + random.random() / 20
            job.rates = s.Rates(*(random.uniform(1, 2) for _ in range(5)))
            job.events = [s.Event(second, job.time, "join", "A worker joined")] * (not second % 80)
            dashboard.publish(job)
        await dashboard.serve(sock, [], None, None)
        ready.set()
        await asyncio.Event().wait()

    asyncio.run(serve())


@app.command()
def scale(rounds: int = 7):
    """256 workers, 32 servers and a day of generated snapshots."""
    context, sock = multiprocessing.get_context("spawn"), socket.create_server(("127.0.0.1", 0))
    server = context.Process(target=serve_a_day, args=(sock, ready := context.Event()), daemon=True)
    server.start()
    ready.wait()
    painted = (
        "new Promise(r => requestAnimationFrame(() => setTimeout(() => r(performance.now()))))"
    )
    times = []
    with chromium() as browser:
        for _ in range(rounds):
            (page := browser.new_page()).goto(f"http://127.0.0.1:{sock.getsockname()[1]}/")
            times.append(page.evaluate(painted))
            assert page.locator("canvas").count() == 12
            page.close()
    peak = Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    print(f"all of it painted after {statistics.median(times):.0f} ms, at most {max(times):.0f} ms")
    print(f"the dashboard peaked at {int(peak) / 1024:.0f} MiB")


if __name__ == "__main__":
    app()
