"""Tables of rows, for docs/reference/performance.md. Linux only, and needs root."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import typer
from peers.rows_workload import BATCH, LR, WIDTH, batches, median_ms
from rig import Stand, isolate, side_by_side

import aps
from aps.base.processes import Family

PEERS = Path(__file__).parent / "peers"
# One thread each, and glibc keeps what they free, which is how they run fastest.
TUNING = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
TUNING |= {"MALLOC_ARENA_MAX": "1", "TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}

app = typer.Typer(add_completion=False)


def ours(stand, rows, transport):
    kv = stand.start(aps.KVStore(address=stand.address, transport=transport))
    stand.run(kv.init_rows(rows, (rows, WIDTH), aps.Adagrad(LR)))
    out, grads = np.random.default_rng(0).standard_normal((2, BATCH, WIDTH), np.float32)

    async def step(ids):
        await kv.pull(rows, out, rows=ids)
        await kv.push(rows, grads, rows=ids)

    inputs = batches(rows)
    return lambda: stand.run(median_ms(step, inputs))


def theirs(family, *command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    peer = family.spawn(list(map(str, command)), env=os.environ | TUNING, **pipes)
    assert peer.stdout.readline()

    def turn():
        os.killpg(peer.pid, signal.SIGCONT)
        print("go", file=peer.stdin)
        milliseconds = float(peer.stdout.readline())
        os.killpg(peer.pid, signal.SIGSTOP)  # its threads poll, which would slow the next turn
        return milliseconds

    return turn


@app.command()
def peers(mxnet_python: Path, rows: int = 10_000_000):
    """Each peer in turn beside aps, since memory holds only a few such tables."""
    isolate()
    rpc = sys.executable, PEERS / "rpc_rows.py", rows
    rivals = {
        "torch RPC, TCP": ("tcp", (*rpc, "tcp")),
        "torch RPC, one host": ("shm", (*rpc, "local")),
        "MXNet, TCP": ("tcp", (mxnet_python, PEERS / "mxnet_rows.py", rows)),
    }
    with Stand() as stand:
        for name, (transport, command) in rivals.items():
            with Family(grace=0) as family:
                turns = {f"aps, {transport}": ours(stand, rows, transport)}
                turns[name] = theirs(family, *command)
                side_by_side(f"{rows:,} rows", turns, "ms", rounds=15)


@app.command()
def scale(rows: int = 10_000_000):
    """A table and one a tenth the size, and the server's memory for the first."""
    with aps.LocalCluster() as cluster, Stand(cluster.address) as stand:
        (large := ours(stand, rows, "tcp"))()
        memory = psutil.Process(cluster.pids[0]).memory_info().rss
        print(f"the server holds {memory / (2 * 4 * rows * WIDTH):.3f} x the values and state")
        turns = {f"{rows // 10:,}": ours(stand, rows // 10, "tcp"), f"{rows:,}": large}
        side_by_side("rows", turns, "ms", rounds=15)


if __name__ == "__main__":
    app()
