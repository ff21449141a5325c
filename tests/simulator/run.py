"""Running a seed, with the process set up as the simulator needs it."""

import functools
import gc
import hashlib
import logging
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from aps.base import limits, runtime
from aps.kernels import base, cpu
from aps.serverside.moves import link_meter
from tests.simulator.ledger import WRITES, Violation
from tests.simulator.workloads import BLOCKS
from tests.simulator.world import World


class Outcome(NamedTuple):
    seed: int
    violation: str | None
    faults: Counter  # by kind
    seconds: float  # virtual
    digest: str  # of the trace
    forked: bool
    moves: int


class Log(logging.Handler):
    def emit(self, record):
        if (process := runtime.current()) is not REAL and process.alive:
            process.world.on_log(record.getMessage())


REAL = runtime.current()


@functools.cache
def prepare():
    """It changes the process for good, so a test runs seeds in another."""
    # Each simulated server compiles as a real one does, but numba does the work only once.
    compile_once = functools.cache(cpu.CpuBackend()._compile)
    cpu.CpuBackend._compile = lambda backend, variant: compile_once(variant)
    base.Codec, base.Noise = functools.cache(base.Codec), functools.cache(base.Noise)
    # A bucket is then one of the ledger's blocks, and a probe is short.
    limits.BUCKETS, link_meter.FILLER, link_meter.LANES = BLOCKS, 512, 1
    limits.HALVINGS = 0
    link_meter.WINDOW, link_meter.PROBE_SECONDS = 0.02, (0.03, 0.1)
    log = logging.getLogger("aps")
    log.addHandler(Log())
    log.propagate = False
    log.setLevel(logging.INFO)
    # The processes of a finished run are dropped where they stand.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    warnings.simplefilter("ignore", ResourceWarning)
    sys.unraisablehook = lambda unraisable: None
    sys.addaudithook(forbid_unpickling)
    gc.disable()  # it would run finalizers at moments that no seed decides
    gc.freeze()


def forbid_unpickling(event, arguments):
    """numba unpickles its own cache, so this looks for what the `garbage` fault has sent."""
    if event == "pickle.find_class" and arguments[1] == "getpid":
        runtime.current().world.fail(Violation("guarantee 7, data only: it unpickled a message"))


def run(seed, *, show=False):
    prepare()
    digest = hashlib.sha256()

    def on_line(now, text):
        line = f"{now:9.4f} {getattr(runtime.current(), 'host', ''):<9}{text}"
        digest.update(line.encode())
        if show:
            print(line)

    with tempfile.TemporaryDirectory(prefix="aps-simulator-") as folder:
        world = World(seed, Path(folder), on_line)
        limits.BLOCK_BYTES = 9 * WRITES if world.scenario.rows else 4 * WRITES  # 2 rows, or 1
        world.run()
    if (error := world.violation) and show and not isinstance(error, Violation):
        traceback.print_exception(error)
    digest.update(str(world.scheduler.steps).encode())
    violation = error and (str(error) if isinstance(error, Violation) else repr(error))
    outcome = Outcome(
        seed,
        violation,
        world.faults,
        world.scheduler.now,
        digest.hexdigest()[:16],
        world.forked,
        world.moves,
    )
    world.retire()
    del world, error
    # Its coroutines' `finally` blocks revive the world, and only a later pass frees it.
    while gc.collect():
        pass
    return outcome
