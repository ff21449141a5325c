"""Item i's step lowers weight i by 1, so the job's weights say how often each item was trained."""

import asyncio

import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader

import aps
import aps.torch
from tests.support.jobs import until_waiting

ITEMS, EPOCHS = 45, 2


class Died(BaseException):
    pass


def counter():
    return nn.ParameterList([torch.zeros(ITEMS)])


def counts():
    aps.torch.load(model := counter())
    return (-model[0]).tolist()


def worker(name, *, ahead=0, accumulate=1, on_batch=lambda ps, number: None, **options):
    optimizer = optim.SGD((model := counter()).parameters(), 1)
    ps = aps.torch.attach(model, optimizer, name=name, **options)
    sampler = aps.torch.BatchSampler(ps, ITEMS, 2, epochs=EPOCHS)
    forked = {"num_workers": 1, "prefetch_factor": ahead, "multiprocessing_context": "fork"}
    loader = DataLoader(range(ITEMS), batch_sampler=sampler, **(forked if ahead else {}))

    def work():
        with ps:
            for number, items in enumerate(loader, 1):
                on_batch(ps, number)
                model[0][items].sum().backward()
                if not number % accumulate:
                    optimizer.step()
                    optimizer.zero_grad()
            ps.barrier()

    return work


def die_at(last):
    def on_batch(ps, number):
        if number == last:
            raise Died

    return on_batch


@pytest.mark.parametrize("ahead", [0, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"consistency": aps.Sync("sum")}, {"algorithm": aps.Downpour(4)}, {"overlap": True}],
    ids=repr,
)
async def test_two_workers_train_each_item_once_an_epoch(job, caplog, options, ahead):
    works = [worker(name, ahead=ahead, workers=2, **options) for name in "ab"]
    await asyncio.gather(*map(asyncio.to_thread, works))
    assert (counts(), caplog.messages) == ([EPOCHS] * ITEMS, [])


@pytest.mark.parametrize(
    "habits",
    [{}, {"ahead": 3}, {"ahead": 3, "accumulate": 2}, {"ahead": 2, "algorithm": aps.Downpour(4)}],
    ids=repr,
)
def test_what_a_lost_worker_had_read_or_not_sent_goes_to_the_next(job, habits):
    with pytest.raises(Died):
        worker("a", on_batch=die_at(11), **habits)()
    worker("b", **{**habits, "accumulate": 1})()
    assert counts() == [EPOCHS] * ITEMS


@pytest.mark.parametrize("last", [9, 44])
def test_what_was_read_ahead_at_a_break_goes_to_the_next_worker(job, last):
    with aps.torch.attach(model := counter(), optimizer := optim.SGD(model.parameters(), 1)) as ps:
        sampler = aps.torch.BatchSampler(ps, ITEMS, 2, epochs=EPOCHS)
        ahead = {"num_workers": 1, "prefetch_factor": 4, "multiprocessing_context": "fork"}
        for number, items in enumerate(DataLoader(range(ITEMS), batch_sampler=sampler, **ahead)):
            model[0][items].sum().backward()
            if not number % 4:
                optimizer.step()
                optimizer.zero_grad()
            if number == last - 1:
                break
    worker("b")()
    assert counts() == [EPOCHS] * ITEMS


async def test_a_worker_at_the_end_waits_in_case_another_is_lost(job):
    loop, second = asyncio.get_running_loop(), []

    def die_when_the_other_waits(ps, number):
        if number == 3:
            second.append(loop.run_in_executor(None, other))
            asyncio.run_coroutine_threadsafe(until_waiting(job.address, "b"), loop).result()
            raise Died

    first, other = worker("a", on_batch=die_when_the_other_waits), worker("b", ahead=2)
    with pytest.raises(Died):
        await asyncio.to_thread(first)
    await second[0]
    assert counts() == [EPOCHS] * ITEMS


async def test_a_worker_that_breaks_off_for_a_barrier_strands_nobody(job):
    def leave_early():
        with ps:
            next(iter(aps.torch.BatchSampler(ps, ITEMS, 2, epochs=EPOCHS)))
            ps.barrier()

    ps = aps.torch.attach(model := counter(), optim.SGD(model.parameters()), name="a", workers=2)
    await asyncio.gather(*map(asyncio.to_thread, [leave_early, worker("b", workers=2)]))
    assert sum(counts()) >= EPOCHS * ITEMS - 2


def test_each_epoch_has_an_order_of_its_own_and_a_second_pass_is_warned_of(job, caplog):
    with aps.torch.attach(counter()) as ps:
        sampler = aps.torch.BatchSampler(ps, 5, 2, epochs=2, seed=1)
        batches = list(sampler)
        assert (len(sampler), list(map(len, batches)), caplog.messages) == (6, [2, 2, 1] * 2, [])
        first, second = (
            [i for batch in half for i in batch] for half in (batches[:3], batches[3:])
        )
        assert first != second
        assert sorted(first) == sorted(second) == list(range(5))
        assert list(sampler) == []
    assert "loop over the DataLoader once" in caplog.text


def test_workers_must_agree_on_the_order(job):
    with aps.torch.attach(counter()) as first, aps.torch.attach(counter()) as second:
        aps.torch.BatchSampler(first, 5, 2)
        with pytest.raises(aps.MismatchError, match=r"seed 0.*seed 1"):
            aps.torch.BatchSampler(second, 5, 2, seed=1)
        with pytest.raises(aps.UsageError, match=r"len\(dataset\)"):
            aps.torch.BatchSampler(second, range(5), 2)
