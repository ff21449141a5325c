"""Tables that are reached by row."""

import asyncio
import random
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import aps
from aps.base.limits import WINDOW
from aps.protocol.frames import GRAD, OPEN, PULL, ROWS, pack
from aps.protocol.messages import Refused
from aps.serverside.checkpoint import shardfile
from aps.serverside.checkpoint.export import export
from tests.support.jobs import Job, eventually, ones
from tests.support.wire import wire

RULES = [
    aps.SGD(0.1, momentum=0.9, dampening=0.5, weight_decay=0.1),
    aps.Adam(0.1, amsgrad=True),
    aps.Adagrad(0.1, lr_decay=0.1, initial_accumulator_value=0.5),
    aps.RMSprop(0.1, centered=True, momentum=0.5),
]


async def table(job, shape, rule=None, **options):
    store = await job.store()
    await store.init_rows("t", shape, rule or aps.Add(), **options)
    return store


async def everything(store, count):
    return await store.pull("t", rows=range(count))


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.kind)
async def test_each_row_is_trained_as_torch_trains_a_tensor_of_its_own(serve, device, rule):
    store, rng = await table(await serve(2, device=device), (9, 5), rule), np.random.default_rng(0)
    rows = [torch.tensor(row, requires_grad=True) for row in await everything(store, 9)]
    optimizer = getattr(torch.optim, rule.kind)(rows, **vars(rule))
    for _ in range(6):
        ids, grads = rng.integers(8, size=(2, 3)), rng.standard_normal((2, 3, 5), np.float32)
        store.push("t", grads, rows=ids)
        optimizer.zero_grad()
        sum((rows[i] * torch.tensor(grads[at])).sum() for at, i in np.ndenumerate(ids)).backward()
        optimizer.step()
    np.testing.assert_allclose(await everything(store, 9), torch.stack(rows).detach(), atol=1e-5)


async def test_first_values_depend_on_the_seed_and_not_on_the_servers(serve, device):
    async def drawn(servers, seed):
        store = await table(await serve(servers, device=device), (5000, 33), std=2, seed=seed)
        return await everything(store, 5000)

    values = await drawn(1, 7)
    assert (values == await drawn(3, 7)).all()
    assert abs(np.corrcoef(values.ravel(), (await drawn(1, 8)).ravel())[0, 1]) < 0.01
    assert abs(np.corrcoef(values.ravel()[1:], values.ravel()[:-1])[0, 1]) < 0.01
    assert (values.mean(), values.std()) == pytest.approx((0, 2), abs=0.02)
    assert (abs(values) < 2).mean() == pytest.approx(0.683, abs=0.005)


@pytest.mark.parametrize(
    "ids",
    [[3, 0, 3], [], 2, [[1, 2], [2, 1]], range(4), np.uint8([3, 1]), torch.tensor([[2], [0]]),
     np.arange(4)[::-2], np.arange(4).reshape(2, 2).T],
    ids=repr,
)  # fmt: skip
async def test_ids_of_any_kind_and_shape(serve, ids):
    store, values = await table(await serve(5), (4, 2, 3)), np.arange(24, dtype="f4")
    await store.assign("t", values := values.reshape(4, 2, 3), rows=range(4))
    expected = values[np.asarray(ids, int)]
    np.testing.assert_array_equal(await store.pull("t", rows=ids), expected, strict=True)
    await store.pushpull("t", out := torch.ones(expected.shape), rows=ids)
    np.add.at(values, np.asarray(ids, int), 1)
    np.testing.assert_array_equal(out, values[np.asarray(ids, int)])


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
async def test_other_dtypes_and_the_last_of_two_assignments(serve, device, dtype):
    store = await table(await serve(2, device=device), (6, 3), dtype=dtype, std=0)
    store.assign("t", np.arange(9).reshape(3, 3).astype(dtype), rows=[5, 2, 5])
    store.push("t", ones((2, 3), dtype), rows=[2, 2])
    await store.pull("t", out := np.zeros((3, 2), dtype).T, rows=[5, 2])
    assert out.tolist() == [[6, 7, 8], [5, 6, 7]]


async def test_bad_input_changes_nothing(serve):
    job = await serve(2, max_memory=10**6)
    store, stranger, good = await table(job, (8, 3)), await job.store(), ones((2, 3))
    await store.init("dense", ones((8, 3)))
    before = await everything(store, 8)
    for kv in stranger, store:  # one has yet to look the key up
        for error, words, key, value, rows in [
            (aps.MismatchError, "no row 8", "t", good, [0, 8]),
            (aps.MismatchError, "no row -1", "t", good, [-1, 0]),
            (aps.UsageError, "integers.*1.0", "t", good, [1.0, 2.0]),
            (aps.UsageError, "integers", "t", good, [True, False]),
            (aps.UsageError, "integers", "t", good, [0, 2**70]),
            (aps.UsageError, "integers", "t", good, ["0", "1"]),
            (aps.UsageError, "equal length", "t", good, [[0], [1, 2]]),
            (aps.MismatchError, r"\(2, 3\).*\(2, 4\)", "t", ones((2, 4)), [0, 1]),
            (aps.MismatchError, "float64", "t", ones((2, 3), "f8"), [0, 1]),
            (aps.NonFiniteError, "NaN", "t", good * [[1], [np.nan]] @ np.eye(3), [0, 1]),
            (aps.NonFiniteError, "NaN", "t", good * 3e38, [1, 1]),
            (aps.MismatchError, "rows=", "t", ones((8, 3)), None),
            (aps.MismatchError, "init_rows", "dense", good, [0, 1]),
        ]:
            with pytest.raises(error, match=words):
                await kv.push(key, value.astype("f4") if "NaN" in words else value, rows=rows)
    for error, words, key, shape in [
        (aps.LimitError, "--max-memory", "huge", (10**10, 64)),
        (aps.LimitError, "in a row", "wide", (2, 10**5)),
        (aps.MismatchError, r"\(8, 3\)", "t", (9, 3)),
        (aps.MismatchError, "init_rows", "dense", (8, 3)),
        (aps.UsageError, "at least 1", "none", (0, 3)),
    ]:
        with pytest.raises(error, match=words):
            await store.init_rows(key, shape)
    assert (await everything(store, 8) == before).all()
    assert [len(server.store.tables) for server in job.servers] == [2, 2]


async def test_a_server_refuses_nan_and_a_key_with_no_rule(serve):
    store = await (await serve()).store(check_finite=False)
    await store.init_rows("t", (4, 2), std=0)
    with pytest.raises(aps.MismatchError, match="no rule"):
        await store.push("t", ones((1, 2)), rows=[1])
    await store.set_optimizer(aps.Adagrad(lr=1))
    with pytest.raises(aps.NonFiniteError):
        await store.push("t", ones((1, 2)) * np.inf, rows=[1])
    await store.push("t", ones((1, 2)), rows=[1])
    assert (await everything(store, 4))[:, 0].tolist() == [0, -1, 0, 0]


@pytest.mark.parametrize("rows", [[8], [-1], [1, 1], [2, 1], [0, 2**62]])
async def test_a_server_checks_the_rows_that_it_is_sent(serve, rows):
    store, ids = await table(job := await serve(), (8, 2), std=0), np.int64(rows).tobytes()
    session, body = store._member.session, ones((len(rows), 2)).tobytes() + ids
    session.links[0].close(aps.ApsError())
    for last in pack(ROWS, 0, 1, 0, 0, len(ids), 1) + ids, pack(PULL, 0, 1, 0, 0, 0, 0):
        async with wire(job.address) as data:
            await data.greet("data", session.id)
            data.send(pack(OPEN, 0, 1, 0, 0, 0, 0))
            while isinstance(ack := await data.receive(), Refused):  # the last one, said again
                pass
            sequence = ack[0][3]
            data.send(pack(GRAD, 0, 1, sequence, 0, len(body), 0) + body)
            assert isinstance(await data.receive(), Refused)
            data.send(last)
            assert b"ProtocolError" in await data.closed()
    assert not (await everything(await job.store(), 8)).any()


@pytest.mark.usefixtures("transport")
async def test_transfers_of_many_blocks_are_exact_across_broken_connections(serve, proxy):
    job, count, rng = await serve(2), 5 * WINDOW * 1024, random.Random(0)
    links = [await proxy(a, lifetime=lambda: rng.randrange(2**21, 2**24)) for a in job.addresses]
    store = await job.store(address=[link.address for link in links])
    await store.init_rows("t", (count, 64), aps.Add(), std=0)
    ids = np.random.default_rng(0).permutation(count)
    grads = np.repeat(ids[:, None], 64, axis=1).astype(np.float32)
    for step in 1, 2, 3:
        store.push("t", grads, rows=ids)
        assert (await store.pull("t", rows=ids) == step * grads).all()
    assert all(link.cuts for link in links)


@pytest.mark.usefixtures("transport")
async def test_a_cancelled_pull_leaves_its_array_alone(serve, proxy):
    link = await proxy((job := await serve()).address)
    store = await job.store(address=link.address)
    await store.init_rows("t", (20_000, 64), std=0)
    link.stall("down", after=10**6)
    pull = asyncio.ensure_future(store.pull("t", out := ones((20_000, 64)), rows=range(20_000)))
    await link.stalled.wait()
    pull.cancel()
    await asyncio.wait([pull])
    link.flow()
    assert not (await store.pull("t", rows=[5])).any()
    assert out.all()


async def test_rows_are_asynchronous_in_a_synchronous_store(serve):
    job = await serve(2)
    first, second = [await job.store(consistency=aps.Sync(), workers=2) for _ in range(2)]
    await asyncio.gather(*(kv.init_rows("t", (4, 1), aps.Add(), std=0) for kv in (first, second)))
    await first.push("t", ones((1, 1)), rows=[3])
    assert await second.pull("t", rows=3) == 1


async def adam_steps(job, steps):
    store = await table(job, (30_001, 16), aps.Adam(aps.schedules.Cosine(0.1, 12)))
    for step in steps:
        rng = np.random.default_rng(step)
        ids = rng.integers(30_001, size=9000)
        store.push("t", rng.standard_normal((9000, 16), np.float32), rows=ids)
    await store.checkpoint()
    return await everything(store, 30_001)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (4, 2)])
async def test_a_restore_on_other_servers_goes_on_exactly(serve, device, tmp_path, before, after):
    async with Job(before, checkpoint_dir=tmp_path, device=device) as job:
        await adam_steps(job, range(3))
    resumed = await adam_steps(await serve(after, checkpoint_dir=tmp_path, device=device), [3, 4])
    assert (
        resumed
        == await adam_steps(await serve(checkpoint_dir=tmp_path / "other", device=device), range(5))
    ).all()
    export(tmp_path, tmp_path / "out", None)
    assert (safetensors.numpy.load_file(tmp_path / "out")["t"] == resumed).all()


async def test_a_checkpoint_copies_only_the_rows_that_change(serve, device, tmp_path, monkeypatch):
    job = await serve(checkpoint_dir=tmp_path, device=device)
    store, saver = await table(job, (100_000, 64), aps.SGD(1, momentum=0.5)), await job.store()
    before, write = await everything(store, 100_000), shardfile.FileWriter.write
    loop, pushed = asyncio.get_running_loop(), asyncio.Event()

    def write_later(writer, chunks):
        asyncio.run_coroutine_threadsafe(pushed.wait(), loop).result()
        write(writer, chunks)

    monkeypatch.setattr(shardfile.FileWriter, "write", write_later)
    saving, cut = saver.checkpoint(), job.servers[0].roles.primary.shard.cuts.checkpoint
    mark = await eventually(lambda: next(iter(cut.marks.values()), None))
    for step in 100, 50:
        await store.push("t", ones((100_000 // step, 64)), rows=range(0, 100_000, step))
    assert (mark._logged, mark.counts.any()) == (1 + 2000, False)
    pushed.set()
    await saving
    export(tmp_path, tmp_path / "out", None)
    assert (safetensors.numpy.load_file(tmp_path / "out")["t"] == before).all()


async def test_format_2_opens(serve, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "checkpoints/format-2", tmp_path / "job")
    store = await (await serve(3, checkpoint_dir=tmp_path / "job")).store()
    # Row r began as r. Rows 1 and 4 have had a step of SGD(1, momentum=0.5, dampening=0.5).
    await store.push("t", ones((2, 2)), rows=[1, 2])
    assert (await everything(store, 5))[:, 0].tolist() == [0, -1, 1, 3, 3]
    assert await store.pull("dense") == 7


@pytest.mark.long
async def test_a_spare_that_caught_up_takes_over_rows_and_their_step_counts(fleet, serve):
    job, rule = await fleet(shards=1, backups=1), aps.Adam(0.1)
    await job.add(2)
    reference = await table(await serve(), (40_000, 8), rule)
    async with aps.KVStore(address=job.address) as store:
        await store.init_rows("t", (40_000, 8), rule)
        for step in range(3):
            ids = np.random.default_rng(step).integers(40_000, size=30_000)
            await reference.push("t", grads := ones((30_000, 8)) + step, rows=ids)
            if step < 2:  # the first backup has drawn only the rows that were written
                await job.backup(0)
            await store.push("t", grads, rows=ids)
            if step < 2:
                await job.strike(0)
                await job.add(1)
        assert (await everything(store, 40_000) == await everything(reference, 40_000)).all()


async def test_without_await(serve):
    job = await serve(2)

    def work():
        with aps.blocking.KVStore(address=job.address) as kv:
            kv.init_rows("a", (5, 2), optimizer=aps.Add(), std=0)
            kv.init_rows("b", (5,), optimizer=aps.Add(), std=0)
            kv.push(["a", "b"], [ones((1, 2)), ones(2)], rows=[[4], [0, 0]])
            return [each.tolist() for each in kv.pull(["a", "b"], rows=[[4, 3], [0]])]

    assert await asyncio.to_thread(work) == [[[1, 1], [0, 0]], [2]]
