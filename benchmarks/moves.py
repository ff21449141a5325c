"""What a move costs the workers that train through it. Each check prints a line of JSON.

python benchmarks/moves.py dense     # a third machine is lent and drained, on links of --rate
python benchmarks/moves.py join      # from the last machine's `aps join` to steady steps
python benchmarks/moves.py rows      # half of a table of 2 GiB goes to a second server
python benchmarks/moves.py cycles    # from 1 server to 6 and back, under busy workers
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import hosts
import numpy as np
import psutil
import typer

import aps
from aps.base.processes import python

RULES = {"sgd": aps.SGD(0.01, momentum=0.9), "adam": aps.Adam()}

app = typer.Typer(add_completion=False)


@contextlib.contextmanager
def looping(step):
    """Yields the times at which `step` has returned so far, on a thread of its own."""
    stamps, stopping = [time.monotonic()], threading.Event()

    def loop():
        while not stopping.is_set():
            step()
            stamps.append(time.monotonic())

    (thread := threading.Thread(target=loop)).start()
    try:
        yield stamps
    finally:
        stopping.set()
        thread.join()


def figures(stamps, since):
    """Milliseconds: the median step before that one, and the longest from it on."""
    steps = 1e3 * np.diff(stamps)
    median, longest = statistics.median(steps[2:since]), steps[since:].max()
    return {
        "median_ms": round(median, 1),
        "longest_ms": round(longest),
        "ratio": round(longest / median, 1),
    }


def moves_of(address):
    status = subprocess.check_output(python("aps", "status", address, "--json"))
    return [
        {key: round(m[key], 2) for key in ("bytes", "seconds", "held")}
        for m in json.loads(status)["moves"]
    ]


@app.command()
def dense(size: int = 5_000_000, rate: str = "400mbit", rule: str = "sgd"):
    """One worker, on a machine of its own. With --rate loopback, all is on one machine."""
    hosts.enter()
    os.environ["APS_TOKEN"] = "benchmark"
    with (
        tempfile.TemporaryDirectory() as folder,
        hosts.switched(3, rate.replace("loopback", "1gbit")) as machines,
    ):
        lead, lent, working = machines[:1] * 3 if rate == "loopback" else machines
        address, quiet = f"{lead.ip}:7000", {"stdout": subprocess.PIPE}
        serve = python(
            "aps", "serve", f"--host={lead.ip}", "--port=7000", f"--checkpoint-dir={folder}"
        )
        lead.spawn(serve, **quiet).stdout.readline()
        worker = working.spawn(
            [sys.executable, __file__, "work", address, str(size), rule],
            stdin=subprocess.PIPE,
            **quiet,
        )
        worker.stdout.readline()
        server = lent.spawn(python("aps", "serve", f"--join={address}"), **quiet)
        while not moves_of(address):
            time.sleep(1)
        time.sleep(2)
        server.terminate(), server.wait()
        time.sleep(1)
        found = json.loads(worker.communicate(b"\n")[0])
        print(
            json.dumps(
                {"size": size, "rate": rate, "rule": rule, **found, "moves": moves_of(address)}
            )
        )


@app.command(hidden=True)
def work(address: str, size: int, rule: str):
    param, grad = np.zeros(size, "f4"), np.ones(size, "f4")
    options = {"address": address, "optimizer": RULES[rule], "transport": "tcp"}
    with aps.blocking.Client(param, grad, **options) as ps:
        ps.checkpoint(), ps.wait()  # or the lead would save first, which durability.py times
        with looping(ps.step) as stamps:
            while len(stamps) < 15:
                time.sleep(0.1)
            print(flush=True)
            input()
    print(json.dumps(figures(stamps, 14)))


@app.command()
def join(links: str = "400,400,400,400", size: int = 5_000_000):
    """Steps are steady once no two in a row take 15% longer than the last five's median."""
    hosts.enter()
    os.environ["APS_TOKEN"] = "benchmark"
    rates = [f"{rate}mbit" for rate in links.split(",")]
    with tempfile.TemporaryDirectory() as folder, hosts.switched(len(rates), rates) as machines:
        first, *others, last = machines
        command, address = ["--", sys.executable, __file__, "stamp", str(size)], f"{first.ip}:7000"
        run = "run", "--host=0.0.0.0", "--port=7000", "--no-dashboard", f"--checkpoint-dir={folder}"
        output = first.spawn(python("aps", *run, *command), stdout=subprocess.PIPE).stdout
        joining = python("aps", "join", address, "--serve", *command)
        for machine in others:
            machine.spawn(joining, stdout=subprocess.DEVNULL)
        time.sleep(18)
        began, stamps = time.monotonic(), [0.0]
        last.spawn(joining, stdout=subprocess.DEVNULL)
        while stamps[-1] < began + 22:
            stamps.append(float(output.readline().split()[-1]))
        steps = np.diff(stamps)
        median = statistics.median(steps[-5:])
        slow = np.minimum(steps[1:], steps[:-1]) > 1.15 * median
        steady = max([began, *np.array(stamps[2:])[slow]]) - began
        print(
            json.dumps(
                {"links": links, "steady_s": round(steady, 1), "median_ms": round(1e3 * median)}
            )
        )


@app.command(hidden=True)
def stamp(size: int):
    options = {"optimizer": aps.SGD(1), "consistency": aps.Sync()}
    with aps.blocking.Client(np.zeros(size, "f4"), np.ones(size, "f4"), **options) as ps:
        while True:
            ps.step()
            print(time.monotonic())


@app.command()
def rows(gibibytes: float = 2, batch: int = 4096):
    count, draw = int(gibibytes * 2**30 / 256), np.random.default_rng(0)
    pushes, grads = np.zeros(count, np.float32), np.ones((batch, 64), np.float32)
    with aps.LocalCluster() as cluster, aps.blocking.KVStore(address=cluster.address) as store:
        store.init_rows("rows", (count, 64), aps.Add(), std=0)

        def step():
            np.add.at(pushes, ids := draw.integers(count, size=batch), 1)
            store.push("rows", grads, rows=ids), store.wait()

        with looping(step) as stamps:
            time.sleep(2)
            since = len(stamps)
            cluster.add_server()
            time.sleep(1)
        verified, found = True, np.empty((2**18, 64), np.float32)
        for start in range(0, count, len(found)):
            store.pull("rows", found, rows=np.arange(start, start + len(found))), store.wait()
            verified &= bool((found == pushes[start : start + len(found), None]).all())
        print(
            json.dumps(
                {**figures(stamps, since), "moves": moves_of(cluster.address), "verified": verified}
            )
        )


@app.command()
def cycles(count: int = 20, size: int = 1_000_000, workers: int = 3):
    with contextlib.ExitStack() as stack:
        cluster, resident = stack.enter_context(aps.LocalCluster()), []
        options = {"address": cluster.address, "optimizer": aps.Add()}
        arrays = [(np.zeros(size), np.ones(size)) for _ in range(workers)]
        crew = [stack.enter_context(aps.blocking.Client(*pair, **options)) for pair in arrays]
        with contextlib.ExitStack() as loops:
            stamps = [loops.enter_context(looping(ps.step)) for ps in crew]
            for _ in range(count):
                for address in [cluster.add_server() for _ in range(5)]:
                    cluster.remove_server(address)
                sizes = (
                    psutil.Process(pid).memory_info().rss for pid in (*cluster.pids, os.getpid())
                )
                resident.append([round(each / 2**20) for each in sizes])
        crew[0].recv_param(), crew[0].wait()
        writes = sum(len(each) - 1 for each in stamps)
        lead, client = zip(*resident, strict=True)
        verified = bool((arrays[0][0] == writes).all())
        print(
            json.dumps(
                {"writes": writes, "verified": verified, "lead_mib": lead, "workers_mib": client}
            )
        )


if __name__ == "__main__":
    app()
