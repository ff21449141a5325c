"""mpiT's Downpour: one flat buffer, local updates, and servers that add what they are sent.

aps run --servers 2 --workers 2 --exit-when-done -- python examples/mpit_downpour.py
"""

import asyncio

import digits
import numpy as np

import aps

PERIOD = 2  # steps between pushes


async def main():
    shaped, grad = digits.network()
    flat = np.concatenate([array.ravel() for array in shaped.values()])
    pieces = np.split(flat, np.cumsum([array.size for array in shaped.values()])[:-1])
    weights = {name: p.reshape(shaped[name].shape) for name, p in zip(shaped, pieces, strict=True)}
    updates = np.zeros_like(flat)  # their sum since the last push

    # aps.Stepper(ps, aps.Downpour(every=PERIOD)) would keep that sum for you.
    async with aps.Client(flat, updates, optimizer=aps.Add()) as ps:
        for step, rows in enumerate(digits.share(ps.rank, ps.num_workers), 1):
            digits.backward(weights, rows, grad)
            update = -digits.LR * np.concatenate([array.ravel() for array in grad.values()])
            flat += update
            updates += update
            if step % PERIOD == 0:
                ps.send_grad()
                ps.recv_param()
                await ps.wait()
                updates[:] = 0
        await ps.barrier()
        await ps.recv_param()
        if ps.rank == 0:
            digits.conclude(weights)


asyncio.run(main())
