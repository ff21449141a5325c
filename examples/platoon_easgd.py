"""Theano-MPI and Platoon's EASGD: a controller hands out batches, and workers orbit a centre.

aps run --servers 2 --workers 2 -- python examples/platoon_easgd.py
"""

import asyncio

import digits

import aps

DROPS = (20, 30, 35)  # after each of these epochs, the centre follows the workers less
PLAN = aps.Plan(epochs=digits.EPOCHS, batches_per_epoch=digits.BATCHES, batches_per_order=4)


async def main():
    (weights, grad), (centre, _) = digits.network(), digits.network()
    async with aps.Client(weights) as ps, aps.Client(centre, readonly=True) as reader:
        await ps.barrier()
        async for order in await ps.controller(PLAN):
            match order:
                case aps.AdjustLR(epoch=epoch, workers=workers):
                    # Each worker takes 1 / workers of the steps, so it takes longer ones.
                    lr, alpha = digits.LR * workers**0.5, 0.9 / workers
                    server_alpha = alpha * (1 - 0.2 * sum(epoch >= drop for drop in DROPS))
                case aps.Train(epoch=epoch, batches=batches):
                    for number in batches:
                        ps.report(loss=digits.backward(weights, digits.batch(epoch, number), grad))
                        digits.descend(weights, grad, lr)
                    await ps.exchange(alpha, server_alpha=server_alpha)
                case aps.Validate(epoch=epoch):
                    await reader.snapshot()
                    print(f"epoch {epoch}: {digits.accuracy(centre):.3f}, alpha {server_alpha:.2f}")
                    if epoch == PLAN.epochs:
                        digits.conclude(centre)


asyncio.run(main())
