"""An embedding behind torch RPC, with Adagrad on the touched rows. Takes ROWS and tcp or local."""

import os
import sys

import torch
from rows_workload import BATCH, LR, WIDTH, batches, serve_turns
from torch.distributed import rpc

table = {}


def pull(ids):
    return table["weight"].index_select(0, ids)


def push(ids, grads):
    """Faster than torch's sparse Adagrad, because it counts on distinct ids."""
    sums = table["sums"].index_select(0, ids).addcmul_(grads, grads)
    table["sums"].index_copy_(0, ids, sums)
    table["weight"].index_add_(0, ids, grads / sums.sqrt_().add_(1e-10), alpha=-LR)


def main(rows, transport, port):
    rank = int(bool(os.fork()))
    torch.set_num_threads(1)
    if not rank:
        table.update(weight=torch.full((rows, WIDTH), 0.01), sums=torch.zeros(rows, WIDTH))
    tcp = {"_transports": ["uv"], "_channels": ["basic"]} if transport == "tcp" else {}
    store = f"tcp://127.0.0.1:{port}"
    options = rpc.TensorPipeRpcBackendOptions(init_method=store, num_worker_threads=1, **tcp)
    rpc.init_rpc(("server", "worker")[rank], rank=rank, world_size=2, rpc_backend_options=options)
    grads = torch.randn(BATCH, WIDTH)

    async def step(ids):
        rpc.rpc_sync("server", pull, (ids,))
        rpc.rpc_sync("server", push, (ids, grads))

    if rank:
        serve_turns(step, list(map(torch.from_numpy, batches(rows))))
    rpc.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], 29500 + (sys.argv[2] == "tcp"))
