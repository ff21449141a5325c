"""MXNet 1.9's `dist_async` store with a `row_sparse` key and AdaGrad. Takes ROWS."""

import importlib
import os
import sys

import numpy as np
from rows_workload import LR, WIDTH, batches, serve_turns


def main(rows):
    os.environ.update(DMLC_PS_ROOT_URI="127.0.0.1", DMLC_PS_ROOT_PORT="9091")
    os.environ.update(DMLC_NODE_HOST="127.0.0.1", DMLC_NUM_SERVER="1", DMLC_NUM_WORKER="1")
    os.environ["DMLC_ROLE"] = next((r for r in ("scheduler", "server") if not os.fork()), "worker")
    mx = importlib.import_module("mxnet")  # in the other two roles, this serves and then exits
    store = mx.kv.create("dist_async")
    store.set_optimizer(mx.optimizer.AdaGrad(learning_rate=LR))
    keys = list(range(1 + 4 * rows * WIDTH // 2**31))  # a key of 2 GiB crashes its server
    shape = rows // len(keys), WIDTH
    for key in keys:
        store.init(key, mx.nd.full(shape, 0.01).tostype("row_sparse"))
    outs = [mx.nd.sparse.zeros("row_sparse", shape) for _ in keys]

    def gradients(ids):
        """They need sorted ids, and get them free of charge."""
        parts = (np.sort(ids[ids % len(keys) == key] // len(keys)) for key in keys)
        pairs = ((mx.nd.random.normal(shape=(part.size, WIDTH)), part) for part in parts)
        grads = [mx.nd.sparse.row_sparse_array(pair, shape) for pair in pairs]
        return grads, [grad.indices for grad in grads]

    async def step(batch):
        store.row_sparse_pull(keys, out=outs, row_ids=batch[1])
        mx.nd.waitall()
        store.push(keys, batch[0])
        mx.nd.waitall()

    serve_turns(step, list(map(gradients, batches(rows))))


if __name__ == "__main__":
    main(int(sys.argv[1]))
