"""aps demo"""

import contextlib
import json
import signal
import sys
import time
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from aps import blocking
from aps.base.errors import ApsError
from aps.base.processes import python
from aps.dashboard.launch import launched
from aps.demo import model
from aps.demo.worker import UPDATES
from aps.launch.cluster import LocalCluster
from aps.launch.workers import Workers

if TYPE_CHECKING:
    from rich.console import Console

SERVERS = WORKERS = 2


def demo(
    as_json: Annotated[bool, typer.Option("--json", help="End with the result as JSON.")] = False,
) -> None:
    """Train a small network on handwritten digits, with 2 server and 2 worker processes."""
    from rich.console import Console

    began, console = time.monotonic(), Console(stderr=as_json, highlight=False)
    training, held_out = model.load_digits()
    console.print(
        f"Training on {len(training.labels):,} handwritten digits, "
        f"with {SERVERS} servers and {WORKERS} workers"
    )
    with LocalCluster(SERVERS) as cluster, launched({"APS_ADDRESS": cluster.address}) as url:
        console.print(f"Dashboard: {url}")
        accuracy, updates = _train(cluster.address, held_out, console)
        seconds = time.monotonic() - began
        score = f"Accuracy on {len(held_out.labels)} held-out digits: {accuracy:.1%}"
        console.print(f"{score}, in {seconds:.1f} s")
        if sys.stdin.isatty() and sys.stdout.isatty() and not as_json:
            with contextlib.suppress(KeyboardInterrupt):
                console.print("The dashboard stays up until you press Ctrl-C.")
                while True:
                    signal.pause()
    if as_json:
        result = {"accuracy": accuracy, "updates": updates, "seconds": round(seconds, 2)}
        print(json.dumps(result | {"servers": SERVERS, "workers": WORKERS}))


def _train(address: str, held_out: model.Examples, console: "Console") -> tuple[float, int]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    weights = model.new_weights(np.random.default_rng(0))
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("updates  {task.description}")
    with Progress(*columns, console=console) as progress, contextlib.ExitStack() as stack:
        bar = progress.add_task("starting", total=UPDATES)
        # Initialised from here, the table can be watched whatever becomes of the workers.
        with blocking.Client(weights, address=address, workers=1, name="initialiser"):
            pass
        watcher = stack.enter_context(blocking.Client(weights, address=address, readonly=True))
        # The matrices are too small for BLAS's threads, which would only fight for cores.
        env = {"APS_ADDRESS": address, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        workers = stack.enter_context(Workers(python("aps.demo.worker"), range(WORKERS), env))
        workers.start()

        def show() -> None:
            watcher.recv_param()
            watcher.wait()
            score = f"held-out accuracy {model.accuracy(weights, held_out):.1%}"
            progress.update(bar, completed=min(watcher.version, UPDATES), description=score)

        if failure := workers.wait(show):
            raise ApsError(f"the demo's {failure.text}")
        show()
    return model.accuracy(weights, held_out), watcher.version
