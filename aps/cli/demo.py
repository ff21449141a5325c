"""aps demo"""

import contextlib
import json
import time
from typing import Annotated

import numpy as np
import typer

from aps import blocking
from aps.cluster import LocalCluster
from aps.crew import Crew
from aps.demo import model
from aps.demo.worker import UPDATES
from aps.errors import ApsError
from aps.processes import python

SERVERS = WORKERS = 2


def demo(
    as_json: Annotated[bool, typer.Option("--json", help="End with the result as JSON.")] = False,
) -> None:
    """Train a small network on handwritten digits, with 2 server and 2 worker processes."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    began, console = time.monotonic(), Console(stderr=as_json, highlight=False)
    training, held_out = model.load_digits()
    weights = model.new_weights(np.random.default_rng(0))
    console.print(
        f"Training on {len(training.labels):,} handwritten digits, "
        f"with {SERVERS} servers and {WORKERS} workers"
    )
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("updates  {task.description}")
    with (
        Progress(*columns, console=console) as progress,
        contextlib.ExitStack() as stack,
    ):
        bar = progress.add_task("starting", total=UPDATES)
        address = stack.enter_context(LocalCluster(SERVERS)).address
        # Initialised from here, the table can be watched whatever becomes of the workers.
        with blocking.Client(weights, address=address, workers=1):
            pass
        watcher = stack.enter_context(blocking.Client(weights, address=address, readonly=True))
        # The matrices are too small for BLAS's threads, which would only fight for cores.
        env = {"APS_ADDRESS": address, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        crew = stack.enter_context(Crew(python("aps.demo.worker"), WORKERS, env))

        def show() -> None:
            watcher.recv_param()
            watcher.wait()
            score = f"held-out accuracy {model.accuracy(weights, held_out):.1%}"
            progress.update(bar, completed=min(watcher.version, UPDATES), description=score)

        if failure := crew.wait(show):
            raise ApsError(f"the demo's {failure.text}")
        show()
    accuracy, seconds = model.accuracy(weights, held_out), time.monotonic() - began
    console.print(
        f"Accuracy on {len(held_out.labels)} held-out digits: {accuracy:.1%}, in {seconds:.1f} s"
    )
    if as_json:
        result = {"accuracy": accuracy, "updates": watcher.version, "seconds": round(seconds, 2)}
        print(json.dumps(result | {"servers": SERVERS, "workers": WORKERS}))
