"""The workers of `chaos.py`, and the accounts that they keep.

Each table is a grid. A writer adds 1 to a column of its own, and notes in a file how many writes it
has begun and how many have returned. After an error it takes a new column.
"""

import asyncio
import contextlib
import itertools
import os
import random
import signal
import struct
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import aps

# Every form here carries 0 and 1 exactly.
OPTIONS = {
    "async": {"optimizer": aps.Add()},
    "bounded": {"optimizer": aps.Add(), "consistency": aps.Bounded(2)},
    "sync": {"optimizer": aps.Add(), "consistency": aps.Sync("sum")},
    "compressed": {"optimizer": aps.Add(), "compression": aps.compression.TwoBit(1)},
    "diloco": {"compression": "topk"},
    "rows": {"optimizer": aps.Add()},
}
GRID = 512, 1024  # four blocks
ENTRY = struct.Struct("5q")


class Account(NamedTuple):
    column: int
    worker: int
    begun: int
    returned: int
    raised: int


def accounts(folder, table):
    entries = (path.read_bytes() for path in folder.glob(f"{table}.*"))
    return [Account(*ENTRY.unpack(entry)) for entry in entries if entry]


def audit(folder, table, grid):
    """What is wrong with a table that nobody is writing to."""
    least, most = np.zeros((2, GRID[1]))
    for account in accounts(folder, table):
        least[account.column], most[account.column] = account.returned, account.begun
    for column in np.flatnonzero(((grid < least) | (grid > most)).any(axis=0)):
        yield f"{table}: {least[column]:g} writes returned, and it has {np.unique(grid[:, column])}"


def open_account(folder, table):
    for column in range(GRID[1]):
        with contextlib.suppress(FileExistsError):
            return column, os.open(folder / f"{table}.{column}", os.O_CREAT | os.O_EXCL | os.O_RDWR)
    sys.exit("every column is taken; run fewer faults")


@contextlib.asynccontextmanager
async def stepping(table, param, grad, **options):
    """Yield a call that adds `grad` to the table, and pulls it into `param`."""
    options |= {"table": table, **OPTIONS[table]}
    if table == "rows":
        async with aps.KVStore(**options) as kv:
            await kv.init_rows("grid", GRID, std=0)
            yield lambda: kv.pushpull("grid", grad, param, rows=range(GRID[0]))
    elif table == "diloco":
        async with aps.Client(param, **options) as ps:
            stepper = aps.Stepper(ps, aps.DiLoCo(2, outer=aps.SGD(lr=1), fragments=2))

            async def step():
                np.add(param, grad, out=param)
                await stepper.step()
                await stepper.finish()

            yield step
    else:
        async with aps.Client(param, grad, **options) as ps:
            yield ps.step


async def read(table):
    if table == "rows":
        async with aps.KVStore(table=table, readonly=True) as kv:
            return await kv.pull("grid", rows=range(GRID[0]))
    async with aps.Client(grid := np.zeros(GRID, np.float32), table=table, readonly=True):
        return grid


async def write(folder, table, worker, stop):
    param, grad, before = np.zeros((3, *GRID), np.float32)
    async with stepping(table, param, grad, name=f"worker {worker}") as step:
        while not stop.is_set():
            column, file = open_account(folder, table)
            grad[:] = np.arange(GRID[1]) == column
            for count in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
                os.pwrite(file, ENTRY.pack(column, worker, count, count - 1, 0), 0)
                try:
                    await step()
                except aps.UnavailableError as error:
                    print(f"worker {worker}, {table}: {error}", file=sys.stderr)
                    os.pwrite(file, ENTRY.pack(column, worker, count, count - 1, 1), 0)
                    break
                os.pwrite(file, ENTRY.pack(column, worker, count, count, 0), 0)
                if (param[:, column] != count).any() or (param < before).any():
                    sys.exit(f"{table}: a write was lost or doubled, as of write {count}")
                before[:] = param
                await asyncio.sleep(random.uniform(0, 0.08))


async def main(folder, worker):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (stop := asyncio.Event()).set)
    await asyncio.gather(*(write(folder, table, worker, stop) for table in OPTIONS))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2])))
