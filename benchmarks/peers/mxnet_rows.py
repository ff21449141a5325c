"""MXNet 1.9's `dist_async` store with a `row_sparse` key and AdaGrad. Takes ROWS."""

import importlib
import os
import sys

import numpy as np
from rows_workload import BATCH, LR, WIDTH, batches, serve_turns


def main(rows):
    os.environ.update(DMLC_PS_ROOT_URI="127.0.0.1", DMLC_PS_ROOT_PORT="9091")
    os.environ.update(DMLC_NODE_HOST="127.0.0.1", DMLC_NUM_SERVER="1", DMLC_NUM_WORKER="1")
    os.environ["DMLC_ROLE"] = "scheduler" if not os.fork() else "worker" if os.fork() else "server"
    mx = importlib.import_module("mxnet")  # in the other two roles, this serves and then exits
    store = mx.kv.create("dist_async")
    store.set_optimizer(mx.optimizer.AdaGrad(learning_rate=LR))
    store.init(0, mx.nd.full((rows, WIDTH), 0.01).tostype("row_sparse"))
    out = mx.nd.sparse.zeros("row_sparse", (rows, WIDTH))
    values = mx.nd.random.normal(shape=(BATCH, WIDTH))

    def step(grad):
        store.row_sparse_pull(0, out=out, row_ids=grad.indices)
        out.wait_to_read()
        store.push(0, grad)
        mx.nd.waitall()

    # Its gradients need sorted ids, and get them free of charge.
    make = mx.nd.sparse.row_sparse_array
    serve_turns(step, [make((values, np.sort(ids)), (rows, WIDTH)) for ids in batches(rows)])


if __name__ == "__main__":
    main(int(sys.argv[1]))
