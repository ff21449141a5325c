r"""PaddlePaddle's remote updater: named tensors, a rule for each, and an elected initialiser.

aps run --servers 2 --workers 2 -- python examples/paddle_named.py

With `etcd` running, workers find the servers there. These four are two shards and their backups:

aps run --join etcd://127.0.0.1:2379/paddle --servers 4 --backups 1 --workers 2 -- \
    python examples/paddle_named.py
"""

import os

import digits

import aps
from aps.schedules import Linear

UPDATES = digits.EPOCHS * digits.BATCHES
FALLING = Linear(0.1, slope=0.1 / UPDATES, floor=0.01)
RULES = {
    "*.bias": aps.SGD(lr=0.1),
    "output.*": aps.SGD(lr=FALLING, momentum=0.7),
    "*": aps.SGD(lr=FALLING, momentum=0.7, weight_decay=1e-4),
}

# Every worker comes with values of its own. One is elected, and the others receive its values.
weights, grad = digits.network(seed=int(os.environ["APS_RANK"]))
with aps.blocking.Client(weights, grad, optimizer=RULES, consistency=aps.Sync("sum")) as ps:
    for rows in digits.share(ps.rank, ps.num_workers):
        ps.report(loss=digits.backward(weights, rows, grad))
        ps.send_grad()
        ps.recv_param()
        ps.wait()
        for array in grad.values():
            array[...] = 0
    if ps.rank == 0:
        digits.conclude(weights)
