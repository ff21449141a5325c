import asyncio
import random

import pytest

import aps
from aps import AdjustLR, Plan, Train, Validate
from aps.control.controller import Dispatcher
from aps.protocol.messages import Consult
from tests.support.children import answer, worker_process
from tests.support.jobs import until_waiting


@pytest.mark.parametrize("start", [0, 1])
async def test_one_workers_orders(serve, start):
    job = await serve()
    [ps] = await job.crew(1, 2)
    orders = await ps.controller(Plan(2, 5, batches_per_order=3, start_epoch=start))
    epochs = [
        [Train(e, range(3)), Train(e, range(3, 5)), Validate(e + 1), AdjustLR(e + 1, 1)]
        for e in range(start, 2)
    ]
    assert [order async for order in orders] == [AdjustLR(start, 1), *sum(epochs, [])]  # noqa: RUF017
    assert (await orders.epoch(), await orders.next()) == ((2, 1), None)
    assert orders.batches_per_second > 0


async def test_done_reports_without_asking_and_plans_must_agree(serve):
    job = await serve()
    first, second = await job.crew(2, 2)
    orders = await first.controller(Plan(2, 1))
    with pytest.raises(aps.MismatchError, match=r"epochs=2.*epochs=3"):
        await second.controller(Plan(3, 1))
    assert [await orders.next(), await orders.next()] == [AdjustLR(0, 1), Train(0, range(1))]
    await orders.done()
    await orders.done()
    others = await second.controller(Plan(2, 1, start_epoch=2))
    assert await others.epoch() == (1, 2)
    assert [await orders.next(), await orders.next()] == [Validate(1), AdjustLR(1, 2)]


async def test_validation_passes_from_a_worker_that_has_gone_to_a_barrier(serve):
    job = await serve()
    first, second = await job.crew(2, 2)
    await first.controller(Plan(1, 1))
    meeting = asyncio.create_task(first.barrier())
    assert Validate(1) in [order async for order in await second.controller(Plan(1, 1))]
    await asyncio.gather(meeting, second.barrier())


async def test_a_killed_workers_batches_and_validation_are_handed_on(serve, family):
    job, plan = await serve(), "aps.Plan(1, 2)"
    [ps] = await job.crew(1, 2)
    doomed = await worker_process(family, job.address, 2, name="doomed")
    for _ in range(2):
        order = await answer(doomed, f"controller({plan}).next()")
    assert order == repr(Train(0, range(1)))
    orders = await ps.controller(Plan(1, 2))
    assert [await orders.next(), await orders.next()] == [AdjustLR(0, 2), Train(0, range(1, 2))]
    waiting = asyncio.create_task(orders.next())
    await until_waiting(job.address, "w0", "the work of doomed")
    doomed.kill()
    rest = [await waiting, *[order async for order in orders]]
    assert rest == [AdjustLR(0, 1), Train(0, range(1)), Validate(1), AdjustLR(1, 1)]


async def test_a_synchronous_worker_with_no_batches_holds_up_no_round(serve):
    job = await serve(2)
    crew = await job.crew(3, 4, consistency=aps.Sync("sum"), optimizer=aps.Add())

    async def work(ps):
        ps.grad[:] = 1
        async for order in await ps.controller(Plan(3, 11, 4)):
            for _ in order.batches if isinstance(order, Train) else ():
                await ps.step()
        await ps.barrier()
        await ps.recv_param()
        return set(ps.param)

    assert await asyncio.gather(*map(work, crew)) == [{33}] * 3


@pytest.mark.parametrize("seed", range(40))
async def test_every_batch_and_validation_is_done_once_whoever_comes_and_goes(seed):
    rng = random.Random(seed)
    plan = Plan(rng.randint(1, 4), rng.randint(1, 9), rng.randint(1, 4))
    controller, holding, asking, done = Dispatcher(plan), {}, set(), []
    for number in range(1, 10_000):
        session = rng.randrange(4)
        if rng.random() < 0.1:
            controller.dismiss(session)
            holding.pop(session, None)
            asking.discard(session)
        elif session not in asking:
            if (told := holding.pop(session, None)) and told.order != "adjust":
                batches = range(*told.batches) or [None]
                done += [(told.order, told.epoch, batch) for batch in batches]
            asking.add(session)
            controller.consult(session, number, Consult(plan, "next", number))
        for served, _, told in controller.orders():
            asking.remove(served)
            holding[served] = told
        assert not asking or holding
        if any(not told.order for told in holding.values()):
            break
    want = [("train", e, b) for e in range(plan.epochs) for b in range(plan.batches_per_epoch)]
    assert sorted(done) == want + [("validate", e + 1, None) for e in range(plan.epochs)]


@pytest.mark.parametrize("arguments", [(0, 1), (1, 2.5), (1, 1, 0), (1, 1, 1, 2)])
def test_a_bad_plan(arguments):
    with pytest.raises(aps.UsageError):
        Plan(*arguments)
