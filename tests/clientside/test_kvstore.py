import asyncio
import functools

import numpy as np
import pytest
import torch

import aps
from aps.clientside.keys.tables import SPLIT_FROM
from tests.support.jobs import BLOCK, MOMENT, ones, until_waiting, zeros


async def test_keys_lists_and_devices(serve, device):
    job = await serve(2, device=device)
    kv, shapes = await job.store(), [(2, 3), (SPLIT_FROM,), ()]
    keys = [np.int64(3), "3", "<é>/'"]
    await kv.init(keys, [ones(shape) for shape in shapes])
    await kv.init(3, zeros((2, 3)))  # the first value wins
    await kv.set_optimizer(aps.SGD(lr=1))
    kv.push(keys, [[ones((3, 2)).T, None, torch.ones(2, 3)], [ones(SPLIT_FROM)] * 3, None])
    outs = [zeros((2, 3)), zeros((3, 2)).T, torch.zeros(2, 3)]
    kv.pull(3, out=outs)
    values = await kv.pull(keys)
    assert [(v.shape, *set(v.flat)) for v in values] == list(zip(shapes, (-1, -2, 1), strict=True))
    assert all((out == -1).all() for out in outs)
    await kv.pushpull(3, outs)
    assert all((out == 2).all() for out in outs)
    await kv.assign("3", zeros(SPLIT_FROM))
    assert not (await kv.pull("3")).any()


async def test_small_keys_are_spread_whole_and_large_ones_are_split(serve):
    job = await serve(3)
    kv = await job.store()
    await kv.init(range(7), [*(zeros(10) for _ in range(6)), zeros(3 * SPLIT_FROM)])
    for server in job.servers:
        sizes = sorted(table.shard.part.size for table in server.store.tables.values())
        assert sizes == [0] * 4 + [10, 10, SPLIT_FROM]


async def test_rules_are_a_keys_own_or_else_the_stores(serve):
    job = await serve(2)
    kv, other = await job.store(), await job.store()
    await kv.init("own", zeros(1), optimizer=aps.Add())
    await kv.init(["before", "count"], [zeros(1), zeros(1, np.int64)])
    with pytest.raises(aps.MismatchError, match=r"'before'.*no rule.*Assign"):
        await kv.push("before", ones(1))
    await kv.set_optimizer(aps.SGD(lr=1))
    await other.init("after", zeros(1))
    with pytest.raises(aps.MismatchError, match=r"SGD.*Adam"):
        await other.set_optimizer(aps.Adam())
    keys = ["own", "before", "after"]
    kv.push(keys, [ones(1)] * 3)
    await kv.set_optimizer({"a*": aps.SGD(lr=10), "*": aps.SGD(lr=100)})
    await job.store(optimizer=aps.SGD(lr=1000))  # a joiner's replaces nothing
    kv.push(keys, [ones(1)] * 3)
    assert np.concatenate(await kv.pull([*keys, "count"])).tolist() == [2, -101, -11, 0]


@pytest.mark.parametrize("known_here", [True, False])
@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda kv: kv.push(["a", "nope"], [ones((2, 4))] * 2), "no key 'nope'"),
        (lambda kv: kv.pull("nope"), "no key 'nope'"),
        (lambda kv: kv.push(["a", "b"], [ones((2, 4))] * 2), r"'b'.*\(4, 2\).*\(2, 4\)"),
        (lambda kv: kv.push("a", ones((2, 4), np.float16)), "float32.*float16"),
        (lambda kv: kv.push("a", [ones((2, 4)), ones(8)]), "must be alike"),
        (lambda kv: kv.push("a", np.nan * ones((2, 4))), "NaN"),
        (lambda kv: kv.push(["a", "b"], ones((2, 4))), "a list of 2"),
        (lambda kv: kv.push(1.5, ones(1)), "an int or a str"),
        (lambda kv: kv.push("a", ones((2, 4)), priority="high"), "priority"),
        (lambda kv: kv.pushpull("a", np.broadcast_to(ones(1), (2, 4))), "read-only"),
        (lambda kv: kv.pushpull("a", ones((2, 4)), out=ones(3)), r"shape \(3,\)"),
        (lambda kv: kv.init("a", ones(3)), r"\(2, 4\).*\(3,\)"),
        (lambda kv: kv.init("c", None), "not None"),
    ],
)
async def test_a_mistake_changes_nothing(serve, call, complaint, known_here):
    job = await serve(2)
    kv = await job.store(optimizer=aps.Add())
    await kv.init(["a", "b"], [zeros((2, 4)), zeros((4, 2))])
    if not known_here:
        await kv.stop()
        kv = await job.store()
    with pytest.raises(aps.ApsError, match=complaint):
        await call(kv)
    assert not np.concatenate(await kv.pull(["a", "b"]), axis=None).any()


async def test_a_key_that_was_refused_can_be_made_again(serve):
    job = await serve(2, max_memory=1000)
    kv = await job.store()
    with pytest.raises(aps.NonFiniteError):
        await kv.init("a", np.nan * ones(2))
    with pytest.raises(aps.LimitError, match="max-memory"):
        await kv.init("a", ones(1000))
    await kv.broadcast("a", ones(3), out := zeros(3))
    assert out.all()


async def test_a_pull_waits_for_another_workers_init_but_not_for_ever(serve):
    job = await serve(2)
    early, late = await job.store(workers=2, timeout=2 * MOMENT), await job.store()
    pull = early.pull("a")
    await early.ping()
    await late.init("a", ones(2))
    assert (await pull).all()
    with pytest.raises(aps.MismatchError, match="no key 'b'"):
        await early.pull("b")


async def test_order_within_a_key_holds_whatever_the_priorities(serve):
    job = await serve()
    await (await job.store(optimizer=aps.Add())).init(0, zeros(3))
    kv, pulls = await job.store(check_finite=False), []
    for _ in range(2):  # before the key has been looked up, and after
        for priority in -5, 9, 0:
            kv.push(0, ones(3), priority=priority)
            pulls.append(kv.pull(0, priority=4 - priority))
        await kv.wait()
    assert [(await pull)[0] for pull in pulls] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.usefixtures("transport")
async def test_an_urgent_key_overtakes_a_large_one(serve, proxy, direction):
    job, large = await serve(), zeros(100 * BLOCK)
    link = await proxy(job.address)
    kv = await job.store(address=link.address, optimizer=aps.Add())
    await kv.init(["large", "small"], [large, zeros(2)])
    link.stall(direction, after=0)
    slow = kv.push("large", large) if direction == "up" else kv.pull("large", out=large)
    await link.stalled.wait()
    urgent = kv.pushpull("small", small := ones(2), priority=1)
    await kv.ping()
    link.flow()
    await urgent
    assert small.all()
    assert not slow.done()


async def test_calls_queued_together_share_a_system_call(serve):
    job = await serve()
    kv, keys, sends = await job.store(optimizer=aps.Add()), range(100), []
    await kv.init(keys, [zeros(4)] * 100)
    stream = kv._member.session.links[0].stream
    stream._transmit = lambda transmit=stream._transmit: sends.append(1) or transmit()
    for key in keys:
        kv.pushpull(key, ones(4))
    await kv.wait()
    assert len(sends) <= 2


async def test_dist_sync_sums_and_replaces_until_it_has_an_optimizer(serve, device):
    job, make = await serve(2, device=device), functools.partial(aps.kvstore.create, "dist_sync")
    stores = [await job.store(make, workers=2) for _ in range(2)]

    async def work(kv):
        await kv.init(["w", "n"], [ones(3), zeros(1, np.int32)])
        await kv.pushpull(["w", "n"], totals := [ones(3) + kv.rank, ones(1, np.int32)])
        await kv.set_optimizer(aps.Adam(lr=1))
        await kv.barrier()
        kv.push("w", None if kv.rank else ones(3))
        return kv.type, totals[0][0], totals[1][0], round(float((await kv.pull("w"))[0]), 5)

    assert await asyncio.gather(*map(work, stores)) == [("dist_sync", 3, 2, 2)] * 2


async def test_a_synchronous_worker_may_join_between_two_keys_of_a_step(serve):
    job = await serve(2)
    first = await job.store(consistency=aps.Sync("sum"), optimizer=aps.Assign(), name="first")
    await first.init("a", zeros(1))
    for _ in range(3):
        await first.push("a", ones(1))
    await first.init("b", zeros(1))
    await first.pushpull("a", ones(1))
    second = await job.store(name="second")

    async def work(kv, keys):
        totals = [ones(1) for _ in keys]
        for key, total in zip(keys, totals, strict=True):
            await kv.pushpull(key, total)
        return np.concatenate(totals).tolist()

    joining = asyncio.create_task(work(second, "ab"))
    await until_waiting(job.address, "second", "for first")
    assert await asyncio.gather(work(first, "bab"), joining) == [[1, 2, 2], [2, 2]]


@pytest.mark.parametrize("bearer", ["first", "second"])
async def test_either_worker_may_bring_the_optimizer_of_a_kind(serve, bearer):
    job, make = await serve(2), functools.partial(aps.kvstore.create, "dist_async")
    first = await job.store(make)
    await first.init(0, 10 * ones(1))
    if bearer == "first":
        await first.set_optimizer(aps.SGD(lr=1))
    second = await job.store(make, optimizer=aps.SGD(lr=1) if bearer == "second" else None)
    second.push([0, 0], [ones(1), [ones(1), ones(1)]])
    assert await second.pull(0) == 7


async def test_set_optimizer_waits_for_the_workers_own_round(serve):
    job, options = await serve(2), {"consistency": aps.Sync(), "optimizer": aps.SGD(lr=1)}
    first, second = await job.store(name="first", **options), await job.store(**options)
    await first.init(0, zeros(1))
    first.push(0, ones(1))
    setting = asyncio.create_task(first.set_optimizer(aps.SGD(lr=0)))
    await until_waiting(job.address, "first")
    await asyncio.gather(setting, second.push(0, ones(1)))
    assert await second.pull(0) == -1


async def test_a_store_joins_again_after_an_eviction(serve):
    job = await serve(2)
    kv = await job.store(optimizer=aps.Add())
    await kv.init("a", ones(2))
    await job.evict(kv)
    kv.push("a", ones(2))
    assert (await kv.pull("a")).tolist() == [2, 2]


@pytest.mark.parametrize("kind", ["local", "device", "local_update_cpu", "local_allreduce_cpu"])
async def test_local_kinds_need_no_server(monkeypatch, kind):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "8")
    async with aps.kvstore.create(kind) as kv:
        await kv.init(0, ones(2))
        kv.push(0, [ones(2)] * 4)
        assert (kv.type, kv.rank, kv.num_workers, (await kv.pull(0))[0]) == (kind, 0, 1, 4)
    with aps.kvstore.create(kind, blocking=True) as kv:
        kv.init(0, ones(2))
        if kind == "local_allreduce_cpu":
            with pytest.raises(aps.UsageError, match="only aggregates"):
                kv.set_optimizer(aps.SGD(lr=1))
        else:
            kv.set_optimizer(aps.SGD(lr=1))
            kv.push(0, [ones(2)] * 4)
            assert kv.pull(0)[0] == -3


@pytest.mark.parametrize(
    ("kind", "options", "complaint"),
    [
        ("nccl", {}, "no kind 'nccl'.*dist_async"),
        ("local", {"address": "a:1"}, "dist_sync"),
        ("dist_async", {"address": "a:1", "consistency": aps.Sync()}, "means Async"),
    ],
)
def test_a_bad_kind(kind, options, complaint):
    with pytest.raises(aps.ApsError, match=complaint):
        aps.kvstore.create(kind, **options)


async def test_a_key_whose_first_values_were_refused_leaves_no_trace(serve, proxy, tmp_path):
    job = await serve(checkpoint_dir=tmp_path)
    link = await proxy(job.address)
    kv = await job.store(address=link.address, consistency=aps.Sync())
    await kv.init("good", ones(2))
    with pytest.raises(aps.NonFiniteError):
        await kv.init("bad", np.nan * ones(2))
    link.cut()
    assert (await kv.pull("good") == 1).all()
    assert await kv.checkpoint() == 1
