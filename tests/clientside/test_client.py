import asyncio
import os

import numpy as np
import pytest
import torch

import aps
from tests.support.jobs import BLOCK, eventually, members, ones, until_waiting, zeros

pytestmark = pytest.mark.usefixtures("transport")


@pytest.mark.parametrize(("size", "servers"), [(3, 4), (1, 1), (BLOCK, 1), (5 * BLOCK + 7, 3)])
async def test_values_round_trip(serve, device, size, servers):
    job, values = await serve(servers, device=device), np.arange(size, dtype=np.float32)
    param = values.copy()
    ps = await job.join(param, ones(size), optimizer=aps.Add())
    assert ps.version == 0
    np.testing.assert_array_equal(await job.read(param), values)
    await ps.step()
    np.testing.assert_array_equal(param, values + 1)
    param *= 2
    await ps.send_param()
    np.testing.assert_array_equal(await job.read(param), 2 * values + 2)
    await ps.recv_param()
    assert ps.version == 2


async def test_operations_take_effect_in_the_order_queued(serve, device):
    job, size = await serve(2, device=device), 5 * BLOCK
    rng, want = np.random.default_rng(0), 0
    ps, pulls = await job.join(zeros(size), optimizer=aps.Add()), []
    for number in range(1, 60):
        buffer = np.full(size, number, np.float32)
        ps.reset(buffer, buffer)
        match rng.integers(4):
            case 0:
                ps.send_grad()
                want += number
            case 1:
                ps.send_param()
                want = number
            case 2:
                ps.recv_param()
                pulls.append((buffer, want))
            case 3:  # sends what the pull before it brings
                ps.recv_param()
                ps.send_grad()
                want *= 2
        if rng.random() < 0.3:
            await ps.ping()
    await ps.wait()
    for buffer, value in [*pulls, (await job.read(zeros(size)), want)]:
        assert (buffer == value).all()


async def test_a_pull_follows_a_push_block_by_block(serve, proxy):
    job, size = await serve(), 8 * BLOCK
    link, param = await proxy(job.address), zeros(size)
    ps = await job.join(param, ones(size), optimizer=aps.Add(), address=link.address)
    link.stall("up", after=4 * size // 2)
    ps.send_grad()
    ps.recv_param()
    await eventually(lambda: param[3 * BLOCK - 1] == 1)
    assert param[-1] == 0
    assert await ps.ping() == 2
    link.flow()
    await ps.wait()
    assert (param == 1).all()


async def test_ping_alone_finishes_work(serve):
    job, param = await serve(2), zeros(4 * BLOCK)
    ps = await job.join(param, ones(4 * BLOCK), optimizer=aps.Add())
    ps.send_grad()
    ps.recv_param()
    while await ps.ping():
        pass
    assert (param == 1).all()


async def test_stop_finishes_queued_work(serve):
    job = await serve(2)
    async with job.client(zeros(4 * BLOCK), ones(4 * BLOCK), optimizer=aps.Add()) as ps:
        for _ in range(3):
            ps.send_grad()
    assert (await job.read(zeros(4 * BLOCK)) == 3).all()
    assert await members(job.address) == {}


async def test_a_restarted_worker_receives_the_trained_values(serve, device):
    job = await serve(2, device=device)
    async with job.client(zeros(10), ones(10), optimizer=aps.SGD(lr=1)) as ps:
        await ps.step()
    param = np.full(10, np.nan, np.float32)
    ps = await job.join(param, ones(10), optimizer=aps.SGD(lr=100))
    assert (param.tolist(), ps.version) == ([-1] * 10, 1)
    await ps.step()
    assert param.tolist() == [-2] * 10  # a joiner's hyperparameters replace nothing


async def test_named_tensors_have_their_own_rules_in_any_order(serve, device):
    job = await serve(3, device=device)
    shapes = {"fc.weight": (3, BLOCK // 2), "fc.bias": (3,), "none": (0, 4), "scale[0]": ()}
    rules = {"*.bias": aps.SGD(lr=2, momentum=0.5), "scale[0]": aps.Add(), "*": aps.SGD(lr=1)}
    await job.join({name: zeros(shape) for name, shape in shapes.items()}, optimizer=rules)
    param = {name: ones(shape) for name, shape in reversed(shapes.items())}
    ps = await job.join(param, {name: ones(shape) for name, shape in sorted(shapes.items())})
    await ps.step()
    await ps.step()
    found = {name: set(values.flat) for name, values in param.items()}
    assert found == {"fc.weight": {-2}, "fc.bias": {-5}, "none": set(), "scale[0]": {2}}


@pytest.mark.long
async def test_thousands_of_tiny_tensors(serve):
    job = await serve(2)
    param = {f"t{i}": np.full(2, i, np.float32) for i in range(5000)}
    ps = await job.join(param, {name: ones(2) for name in param}, optimizer=aps.Add())
    await ps.step()
    assert [values[1] for values in param.values()] == list(range(1, 5001))


async def test_arrays_put_into_the_dicts_later_are_the_ones_used(serve):
    job, big = await serve(), 3 * BLOCK
    param, grad = {"a": zeros(big), "b": zeros(2)}, {"a": zeros(big), "b": zeros(2)}
    ps = await job.join(param, grad, optimizer=aps.Add())
    grad["b"], param["b"] = ones(2), zeros(2)
    del grad["a"]
    await ps.step()
    assert (param["b"].tolist(), param["a"].any(), ps.version) == ([1, 1], False, 1)
    grad["b"] = ones(3)
    with pytest.raises(aps.MismatchError, match=r"'b' has shape \(2,\).*\(3,\)"):
        ps.send_grad()


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[::2],
        lambda a: a[::-1, 1:, ::3],
        lambda a: torch.from_numpy(a).requires_grad_().permute(2, 0, 1),
        lambda a: DLPackOnly(a[:, 2]),
    ],
)
async def test_views_are_pushed_from_and_pulled_into(serve, view):
    def plain(array):
        return np.from_dlpack(array.detach() if torch.is_tensor(array) else array)

    job, rng = await serve(2), np.random.default_rng(0)
    param, grad = rng.standard_normal((2, 41, 53, 191), np.float32)
    want = param.copy()
    plain(view(want))[...] += plain(view(grad))
    ps = await job.join(view(param), view(grad), optimizer=aps.Add())
    await ps.step()
    np.testing.assert_array_equal(param, want)
    np.testing.assert_array_equal(await job.read(plain(view(want))), plain(view(want)))


class DLPackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


async def test_torch_bfloat16(serve):
    job, param = await serve(), torch.nn.Parameter(torch.ones(5, dtype=torch.bfloat16))
    ps = await job.join(param, torch.ones_like(param), optimizer=aps.SGD(lr=0.25))
    await ps.step()
    assert param.tolist() == [0.75] * 5


@pytest.mark.parametrize(
    ("param", "options", "complaint"),
    [
        ({"w": zeros((2, 4), np.float16)}, {}, "float32 but.*float16"),
        ({"w": zeros((4, 2))}, {}, r"'w' has shape \(2, 4\).*\(4, 2\)"),
        ({"v": zeros((2, 4))}, {}, "tensor 'w'.*lacks"),
        ({"w": zeros((2, 4)), "v": zeros(1)}, {}, "tensor 'v'.*lacks"),
        ({"w": zeros((2, 4))}, {"optimizer": aps.Adam()}, "'w'.*SGD.*Adam"),
    ],
)
async def test_a_client_that_differs_from_the_table_is_told_how(serve, param, options, complaint):
    job, first = await serve(2), {"w": ones((2, 4))}
    ps = await job.join(first, optimizer=aps.SGD())
    with pytest.raises(aps.MismatchError, match=complaint):
        await job.join(param, **options)
    if not options and "v" not in param:
        with pytest.raises(aps.MismatchError, match=complaint):
            ps.reset(first, param)
    await ps.recv_param()
    assert (first["w"] == 1).all()
    assert ps.version == 0


@pytest.mark.parametrize("poison", [np.nan, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
async def test_a_poisoned_gradient_changes_nothing(serve, device, dtype, poison):
    job, size, dtype = await serve(2, device=device), 3 * BLOCK, aps.spec.layout.numpy_dtype(dtype)
    param, grad = zeros(size, dtype), ones(size, dtype)
    ps = await job.join(param, grad, optimizer=aps.SGD(lr=1, momentum=0.5))
    grad[-1] = poison
    with pytest.raises(aps.NonFiniteError, match="tensor 'params' of grad"):
        await ps.step()
    assert (param.any(), ps.version) == (False, 0)
    grad[-1] = 1
    await ps.step()
    assert (param == -1).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
async def test_the_server_refuses_a_poisoned_block_by_itself(serve, device, dtype):
    job = await serve(device=device)
    param = {"a": zeros(BLOCK + 1, dtype), "b": zeros(3, dtype)}
    grad = {name: np.ones_like(values) for name, values in param.items()}
    ps = await job.join(param, grad, optimizer=aps.Add(), check_finite=False)
    grad["b"][-1] = np.nan
    with pytest.raises(aps.NonFiniteError, match=f"{job.address}: tensor 'b'"):
        await ps.step()
    assert (param["a"][-2:].tolist(), param["b"].tolist()) == ([1, 0], [0, 0, 0])
    param["a"][0] = np.inf
    with pytest.raises(aps.NonFiniteError, match="tensor 'a'"):
        await ps.send_param()
    grad["b"][-1] = 1
    await ps.step()
    assert (param["a"][0], param["b"].tolist()) == (2, [1, 1, 1])


async def test_poisoned_first_values_leave_the_table_to_the_next_worker(serve):
    job = await serve(2)
    with pytest.raises(aps.NonFiniteError, match="of param"):
        await job.join(np.full(3, np.nan), check_finite=False)
    await job.join(ones(4))
    assert (await job.read(zeros(4)) == 1).all()


async def test_poisoned_first_values_are_named_though_the_session_ends_next(serve, monkeypatch):
    async def end(session, request):
        session.end(error := aps.UnavailableError("the link broke"))
        raise error

    monkeypatch.setattr("aps.clientside.session.Session.decide", end)
    with pytest.raises(aps.NonFiniteError, match="of param"):
        await (await serve(2)).join(np.full(3, np.nan))


async def test_a_table_takes_gradients_once_any_worker_brings_a_rule(serve):
    job, param = await serve(2), zeros(4)
    ps = await job.join(param, ones(4))
    with pytest.raises(aps.MismatchError, match="no rule"):
        await ps.step()
    await job.join(zeros(4), optimizer=aps.SGD(lr=1))
    await ps.step()
    assert (param == -1).all()


async def test_configure_reaches_every_shard_after_queued_work(serve, device):
    job = await serve(3, device=device)
    param, grad = ({name: make(5) for name in "abc"} for make in (zeros, ones))
    ps = await job.join(param, grad, optimizer={"c": aps.Add(), "*": aps.SGD(lr=1)})
    ps.send_grad()
    await ps.configure(lr=0)
    await ps.step()
    assert [set(values) for values in param.values()] == [{-1}, {-1}, {2}]
    await ps.configure("b", lr=np.float32(2), momentum=0.5)
    for bad, complaint in [
        ({"pattern": "x*", "lr": 1}, "no tensor matches"),
        ({"lr": 1, "lrr": 1}, "'lrr'"),
        ({"lr": 1, "nesterov": True}, "needs a momentum"),
        ({"lr": -1}, "at least 0"),
        ({}, "something to change"),
    ]:
        with pytest.raises(aps.ApsError, match=complaint):
            await ps.configure(**bad)
    await ps.step()
    await ps.step()
    assert [set(values) for values in param.values()] == [{-1}, {-6}, {4}]


async def test_workers_are_ranked_counted_and_met_per_table(serve, caplog, monkeypatch):
    monkeypatch.setattr("aps.clientside.control_link.FIRST_NOTICE", 0)
    job = await serve(2)
    first = await job.join(zeros(2), ones(2), optimizer=aps.Add(), workers=2, name="first")
    other = await job.join(zeros(9), table="other")
    reader = await job.join(zeros(2), readonly=True)
    await other.barrier()
    meeting = asyncio.create_task(first.barrier())
    await eventually(lambda: "first is waiting at a barrier for 1 of 2 workers" in caplog.text)
    second = await job.join(zeros(2), ones(2), name="second")
    assert await until_waiting(job.address, "first") == "at a barrier for second"
    assert [ps.rank for ps in (first, second, other, reader)] == [0, 1, 0, None]
    assert [ps.num_workers for ps in (first, second, other)] == [2, 2, 1]
    second.send_grad()
    await asyncio.gather(meeting, second.barrier())
    assert (await job.read(zeros(2)) == 1).all()
    meeting = asyncio.create_task(first.barrier())
    await until_waiting(job.address, "first")
    await second.stop()
    await meeting
    assert first.num_workers == 1


async def test_a_client_that_is_refused_changes_no_head_count(serve):
    job = await serve()
    ps = await job.join(zeros(2), workers=2)
    with pytest.raises(aps.MismatchError):
        await job.join(zeros(3), workers=8)
    meeting = asyncio.create_task(ps.barrier())
    assert "1 of 2 workers" in await until_waiting(job.address, ps._member.options.name)
    other = await job.join(zeros(2), workers=2)
    await asyncio.gather(meeting, other.barrier())
    assert (other.rank, other.num_workers) == (1, 2)


async def test_each_of_two_tasks_hears_of_its_own_failure(serve):
    job = await serve()
    ps = await job.join(zeros(2), np.nan * ones(2), optimizer=aps.Add())
    outcomes = await asyncio.gather(ps.step(), ps.step(), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [aps.NonFiniteError] * 2


async def test_the_launchers_variables_are_the_defaults(serve, monkeypatch):
    job = await serve()
    for name, value in {"APS_ADDRESS": job.address, "RANK": "2", "SLURM_NTASKS": " 4"}.items():
        monkeypatch.setenv(name, value)
    async with aps.Client(zeros(2)) as ps:
        assert (ps.rank, ps.num_workers) == (2, 4)
    monkeypatch.setenv("APS_WORKERS", "four")
    with pytest.raises(aps.UsageError, match=r"\$APS_WORKERS.*'four'"):
        aps.Client(zeros(2))


async def test_reports_reach_the_lead(serve):
    job = await serve()
    ps = await job.join(zeros(2), name="<w>")
    ps.report(loss=np.nan, rate=np.float32(2))
    ps.report(loss=torch.tensor(0.5, requires_grad=True))

    async def arrived():
        return (await members(job.address))["<w>"].metrics == {"loss": 0.5, "rate": 2}

    await eventually(arrived)
    with pytest.raises(aps.UsageError, match="loss must be a number"):
        ps.report(loss="low")
    with pytest.raises(aps.LimitError, match="metrics"):
        ps.report(**{f"m{i}": i for i in range(300)})


async def test_a_reader_waits_for_values_and_cannot_write(serve):
    job, seen = await serve(2), zeros(4)
    joining = asyncio.create_task(job.join(seen, ones(4), readonly=True, name="reader"))
    assert await until_waiting(job.address, "reader") == "for a worker to initialise table 'params'"
    await job.join(ones(4))
    reader = await joining
    assert (seen == 1).all()
    for call in reader.send_grad, reader.send_param, reader.barrier, reader.configure:
        with pytest.raises(aps.UsageError, match="a reader can't"):
            await call()


async def test_a_cancelled_pull_stops_writing_and_the_next_one_works(serve, proxy, transport):
    job, size = await serve(), 8 * BLOCK
    link, param = await proxy(job.address), ones(size)
    ps = await job.join(param, address=link.address)
    param[:] = 0
    link.stall("down", after=4 * BLOCK * 2.5)
    pull = asyncio.ensure_future(ps.recv_param())
    await link.stalled.wait()
    # Over TCP it is then part of the way through a block.
    await eventually(lambda: param[2 * BLOCK - (transport == "shm")])
    pull.cancel()
    await asyncio.wait([pull])
    param[:] = 0
    link.flow()
    await ps.wait()
    assert not param.any()
    await ps.recv_param()
    assert param.all()


async def test_a_client_is_only_usable_while_running_and_in_its_own_process(serve, monkeypatch):
    job = await serve()
    ps = job.client(zeros(2))
    with pytest.raises(aps.UsageError, match="start"):
        ps.recv_param()
    for _ in range(2):
        async with ps:
            with pytest.raises(aps.UsageError, match="already"):
                await ps.start()
            with pytest.raises(aps.UsageError, match="no grad"):
                ps.send_grad()
            with monkeypatch.context() as forked, pytest.raises(aps.UsageError, match="parent"):
                forked.setattr(os, "getpid", lambda: 1)
                ps.recv_param()
        with pytest.raises(aps.UsageError, match="isn't running"):
            await ps.wait()
        await ps.stop()
