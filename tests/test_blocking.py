import threading

import numpy as np
import pytest

import aps
from tests.support.jobs import BLOCK, eventually, ones, zeros


async def test_transfers_go_on_while_the_caller_does_not_wait(serve):
    job, param = await serve(2), zeros(4 * BLOCK)
    options = {"address": job.address, "optimizer": aps.SGD(lr=1)}
    with aps.blocking.Client(param, ones(4 * BLOCK), **options) as ps:  # inside a running loop
        assert ps.send_grad() is ps.recv_param() is None
        await eventually(lambda: (param == -1).all())
        ps.wait()
        ps.configure(lr=2)
        ps.step()
        ps.barrier()
        ps.report(loss=1)
        assert (ps.rank, ps.num_workers, ps.version, ps.staleness, ps.ping()) == (0, 1, 2, 0, 0)
        ps.reset(2 * param)
        ps.send_param()
    assert (await job.read(param) == -6).all()


async def test_failures_are_raised_to_the_caller(serve):
    job, grad = await serve(), np.full(2, np.nan, np.float32)
    ps = aps.blocking.Client(zeros(2), grad, address=job.address, optimizer=aps.Add())
    with pytest.raises(aps.UsageError, match="start"):
        ps.step()
    with ps:
        ps.send_grad()
        with pytest.raises(aps.NonFiniteError):
            ps.wait()
        ps.wait()
    threads = threading.active_count()
    with pytest.raises(aps.MismatchError):
        aps.blocking.Client(zeros(3), address=job.address).start()
    assert threading.active_count() == threads
    with pytest.raises(aps.UsageError, match="isn't running"):
        ps.send_grad()


def test_it_has_every_method_of_the_asynchronous_client():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(aps.blocking.Client) == public(aps.Client)
