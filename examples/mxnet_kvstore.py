"""MXNet's epoch loop with callbacks, on two pretend devices, updating on the store or off it.

python examples/mxnet_kvstore.py
aps run --servers 2 --workers 2 -- python examples/mxnet_kvstore.py --kind dist_sync
aps run --servers 2 --workers 2 -- python examples/mxnet_kvstore.py --kind dist_sync --update-here
"""

import argparse

import digits
import numpy as np

import aps

DEVICES = 2


def fit(kind, update_here, on_batch_end, on_epoch_end):
    weights, grads = zip(*(digits.network() for _ in range(DEVICES)), strict=True)
    if kind == "local" and max(array.size for array in weights[0].values()) >= 16 * 2**20:
        kind = "local_allreduce_cpu"
    update_here |= kind == "local_allreduce_cpu"
    if update_here and kind == "dist_async":
        raise SystemExit("dist_async aggregates nothing, so it must update on the store")
    lr = digits.LR / DEVICES  # the store sums over devices

    with aps.kvstore.create(kind, blocking=True) as kv:
        for name, value in weights[0].items():
            kv.broadcast(name, value, out=[each[name] for each in weights])
        if not update_here:
            kv.set_optimizer(aps.SGD(lr=lr))
        for epoch in range(digits.EPOCHS):
            for number in range(digits.BATCHES // kv.num_workers):
                rows = digits.batch(epoch, number * kv.num_workers + kv.rank)
                parts = zip(weights, np.split(rows, DEVICES), grads, strict=True)
                loss = np.mean([digits.backward(*part) for part in parts])
                for layer, name in enumerate(weights[0]):
                    out = [each[name] for each in (grads if update_here else weights)]
                    kv.push(name, [each[name] for each in grads], priority=-layer)
                    kv.pull(name, out=out, priority=-layer)
                kv.wait()
                for each, grad in zip(weights, grads, strict=True) if update_here else ():
                    digits.descend(each, grad, lr)
                on_batch_end(kv, loss)
            if kv.rank == 0:
                on_epoch_end(epoch + 1, weights[0])


def log_epoch(epoch, weights):
    print(f"epoch {epoch}: {digits.accuracy(weights):.3f}")
    if epoch == digits.EPOCHS:
        digits.conclude(weights)


parser = argparse.ArgumentParser()
parser.add_argument("--kind", default="local")
parser.add_argument("--update-here", action="store_true", help="MXNet's update_on_kvstore=False")
arguments = parser.parse_args()
fit(arguments.kind, arguments.update_here, lambda kv, loss: kv.report(loss=loss), log_epoch)
