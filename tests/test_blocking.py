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

    for name in "Client", "KVStore", "Stepper":
        assert public(getattr(aps.blocking, name)) == public(getattr(aps, name))


async def test_the_schemes_without_await(serve):
    job, param = await serve(2), zeros(4)
    with aps.blocking.Client(param, address=job.address) as ps:
        param += 8
        ps.exchange(0.25)
        assert (param[0], ps.snapshot(), param[0]) == (6, 1, 2)
        stepper, orders = aps.blocking.Stepper(ps, aps.Averaging(2)), ps.controller(aps.Plan(1, 3))
        for order in orders:
            if isinstance(order, aps.Train):
                param += 1
                assert stepper.step() == (order.batches == range(1, 2))
        stepper.finish()
        assert (orders.epoch(), next(ps.follow()), param[0]) == ((1, 1), 3, 5)


async def test_a_store_without_await(serve):
    job, out = await serve(2), zeros(3)
    with aps.blocking.KVStore(address=job.address, optimizer=aps.Add()) as kv:
        kv.broadcast("a", ones(3), out)
        assert kv.push("a", [out, out]) is kv.pushpull("a", ones(3), out) is None
        kv.wait()
        assert out.tolist() == kv.pull("a").tolist() == [4] * 3
        kv.assign("a", zeros(3))
        kv.pull("a", out=out)
        kv.push("b", out)
        with pytest.raises(aps.MismatchError, match="no key 'b'"):
            kv.wait()
        assert not out.any()
