"""An outage is a pause, and a worker that comes back resumes where the job is."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim

import aps
import aps.torch
from aps.base import limits
from tests.support.children import server_process
from tests.support.jobs import MOMENT, Job, eventually, free_port, members

SYNC = {"consistency": aps.Sync()}
EVERY_KIND = [
    {},
    SYNC,
    {"overlap": True},
    {"algorithm": aps.Downpour(2)},
    {"algorithm": aps.Averaging(2)},
    {"algorithm": aps.EASGD(2, alpha=0.5)},
    {"algorithm": aps.DiLoCo(2, outer=aps.SGD(1.0), fragments=2), **SYNC},
]


class Walker:
    """Each step lowers every weight by the learning rate."""

    def __init__(self, schedule=None, *, tell=True, **options):
        self.model = nn.ParameterList([torch.zeros(4)])
        self.optimizer = optim.SGD(self.model.parameters(), 1)
        self.scheduler = schedule and schedule(self.optimizer)
        given = self.scheduler if tell else None
        self.ps = aps.torch.attach(self.model, self.optimizer, scheduler=given, **options)

    @property
    def place(self):
        return -self.model[0][0].item()

    def walk(self, steps=1):
        """Returns how far each step went."""
        places = [self.place]
        for _ in range(steps):
            self.model[0].grad = torch.ones(4)
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
            places.append(self.place)
        return [after - before for before, after in itertools.pairwise(places)]


def halving(optimizer):
    return optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def job_place(**options):
    aps.torch.load(model := nn.ParameterList([torch.ones(4)]), **options)
    return -model[0][0].item()


@pytest.fixture
async def link(serve, proxy, monkeypatch):
    job = await serve()
    link = await proxy(job.address)
    link.job = job
    monkeypatch.setenv("APS_ADDRESS", link.address)
    return link


def cut(link):
    link.refusing = True
    link.cut()


async def evicted(link, walker):
    """While it is cut off, so that it doesn't know."""
    cut(link)
    session = walker.ps._member.session
    await eventually(lambda: not session.reachable)
    lead = link.job.servers[0].roles.primary.shard.events.lead

    async def end():
        lead.end(session.id, "the test says so")

    await link.job.on_servers(end())
    await eventually(lambda: session.id not in link.job.servers[0].store.sessions)  # at a tick
    return session


@pytest.mark.parametrize("options", EVERY_KIND, ids=repr)
async def test_an_outage_costs_one_line_and_at_most_the_step_under_way(link, caplog, options):
    walker = await asyncio.to_thread(Walker, transport="tcp", **options)
    await asyncio.to_thread(lambda: (walker.walk(4), walker.ps.barrier()))
    session = await evicted(link, walker)
    walking = asyncio.ensure_future(asyncio.to_thread(walker.walk, 2))
    link.refusing = False
    await walking
    await eventually(lambda: session.over)
    await asyncio.to_thread(lambda: (walker.walk(4), walker.ps.stop()))
    [message] = caplog.messages
    assert "tries to join again for up to 600 s" in message
    if not isinstance(options.get("algorithm"), aps.EASGD):
        assert 8 <= job_place(address=link.job.address) == walker.place <= 10


async def test_an_interrupted_step_is_not_sent_again(link, caplog):
    walker = await asyncio.to_thread(Walker, transport="tcp", **SYNC)
    await asyncio.to_thread(walker.walk, 2)
    await evicted(link, walker)
    walking = asyncio.ensure_future(asyncio.to_thread(walker.walk))
    await eventually(lambda: len(walker.ps._member.session.queue))
    link.refusing = False
    assert (await walking, walker.ps.steps_done) == ([0], 2)
    assert await asyncio.to_thread(walker.walk) == [1]
    await asyncio.to_thread(walker.ps.stop)


async def test_an_outage_repeats_no_call_that_had_worked(link):
    options = {"transport": "tcp", "algorithm": aps.Averaging(1)}
    walker = await asyncio.to_thread(Walker, **options)
    await asyncio.to_thread(lambda: (walker.ps.send_param(), walker.walk()))
    await evicted(link, walker)
    with (other := Walker(address=link.job.address, name="other", **options)).ps:
        other.walk(20)
    walking = asyncio.ensure_future(asyncio.to_thread(walker.walk))
    await eventually(lambda: len(walker.ps._member.session.queue))
    link.refusing = False
    await walking
    await asyncio.to_thread(walker.ps.stop)
    assert job_place(address=link.job.address) == walker.place == 21


@pytest.mark.parametrize("options", EVERY_KIND, ids=repr)
async def test_an_eviction_that_costs_nothing_leaves_the_count_of_steps(job, options):
    with (walker := Walker(**options)).ps as ps:
        walker.walk(9), ps.wait()
        await job.evict(ps)
        walker.walk(2), ps.barrier()
        assert ps.steps_done == 11


async def test_a_local_algorithm_trains_on_while_it_is_cut_off_and_loses_no_step(link):
    walker = await asyncio.to_thread(Walker, transport="tcp", algorithm=aps.Downpour(2))
    await evicted(link, walker)
    assert walker.walk(50) == [1] * 50
    link.refusing = False
    await eventually(lambda: walker.ps._member.session.over)
    await asyncio.to_thread(walker.ps.stop)
    assert job_place(address=link.job.address) == walker.ps.steps_done == 50


@pytest.mark.parametrize("options", [{"reconnect": 0}, {"timeout": 30}], ids=repr)
async def test_without_reconnect_the_step_raises_and_the_next_joins(link, caplog, options):
    walker = await asyncio.to_thread(Walker, transport="tcp", **options)
    await asyncio.to_thread(walker.walk)
    await evicted(link, walker)
    walking = asyncio.ensure_future(asyncio.to_thread(walker.walk))
    await eventually(lambda: len(walker.ps._member.session.queue))
    link.refusing = False
    with pytest.raises(aps.EvictedError):
        await walking
    await asyncio.to_thread(lambda: (walker.walk(), walker.ps.stop()))
    assert (walker.place, caplog.messages) == (2, [])


async def test_a_worker_gives_up_after_reconnect_seconds_and_may_try_again(link):
    walker = await asyncio.to_thread(Walker, transport="tcp", reconnect=0.1, timeout=0.5 * MOMENT)
    cut(link)
    with pytest.raises(aps.UnavailableError, match=r"can't reach server.*reconnect=0.1 s"):
        await asyncio.to_thread(walker.walk)
    link.refusing = False
    await asyncio.to_thread(lambda: (walker.walk(), walker.ps.stop()))
    assert walker.place == 1


async def test_a_job_that_is_stopped_raises_at_once(caplog):
    with aps.LocalCluster() as cluster:
        walker = Walker(address=cluster.address, algorithm=aps.Downpour(5))
        walker.walk(2)
    await eventually(lambda: walker.ps._member.stopped)
    with pytest.raises(aps.StoppedError):
        walker.walk()
    walker.ps.stop()
    assert caplog.messages == ["the job is gone, so it lacks this worker's last 2 steps"]


async def test_a_publisher_sends_again_and_keeps_its_own_weights(link):
    model = nn.ParameterList([torch.zeros(4)])
    ps = await asyncio.to_thread(aps.torch.attach, model, transport="tcp")
    await evicted(link, SimpleNamespace(ps=ps))
    model[0].data -= 7
    ps.send_param()
    link.refusing = False
    await asyncio.to_thread(lambda: (ps.wait(), ps.stop()))
    assert job_place(address=link.job.address) == -model[0][0] == 7


@pytest.mark.parametrize("options", [{}, SYNC, {"algorithm": aps.Downpour(2)}], ids=repr)
@pytest.mark.long
async def test_a_worker_follows_its_job_back_to_a_checkpoint(family, tmp_path, options):
    arguments = f"--port={free_port()}", f"--checkpoint-dir={tmp_path}"
    server, address = await server_process(family, *arguments)
    walker = Walker(halving, address=address, **options)
    walker.walk(2), walker.ps.checkpoint(), walker.ps.wait(), walker.walk(2)
    server.kill(), server.wait()
    await server_process(family, *arguments)
    await eventually(lambda: walker.ps._member.session.over)
    with walker.ps:
        while walker.ps.steps_done > 2:  # a local algorithm goes on until it is back
            walker.walk()
        assert (walker.ps.steps_done, walker.place) == (2, 1.5)
        while walker.ps.steps_done < 6:
            walker.walk()
    assert walker.place == 2 - 0.5 ** (walker.ps.steps_done - 1)


@pytest.mark.parametrize("tell", [True, False])
async def test_a_worker_that_comes_back_does_not_turn_the_schedule_back(job, tell):
    first, second = (Walker(halving, tell=tell, workers=2, name=n, **SYNC) for n in "ab")
    await asyncio.gather(*(asyncio.to_thread(each.walk) for each in (first, second)))
    await job.evict(first.ps)
    assert await asyncio.to_thread(second.walk, 3) == [1 / 2, 1 / 4, 1 / 8]
    back = asyncio.ensure_future(asyncio.to_thread(first.walk))

    async def has_joined():
        return getattr((await members(job.address)).get("a"), "waiting", None)

    await eventually(has_joined)
    assert await asyncio.to_thread(second.walk) == [1 / 16]
    await back
    second.ps.stop()
    with first.ps:
        alone = [1 / 32, 1 / 64, 1 / 128, 1 / 256] if tell else [1 / 16, 1 / 16, 1 / 16, 1 / 32]
        assert (first.walk(4), first.ps.steps_done) == (alone, 9)


@pytest.mark.parametrize("options", EVERY_KIND, ids=repr)
async def test_steps_done_and_the_schedule_outlive_the_job(tmp_path, monkeypatch, options):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 8)  # so that the model has room for two fragments
    async with Job(2, checkpoint_dir=tmp_path) as job:
        with (walker := Walker(halving, address=job.address, **options)).ps as ps:
            walker.walk(4)
            ps.checkpoint(), ps.wait()
    async with Job(3, checkpoint_dir=tmp_path) as job:
        with (walker := Walker(halving, address=job.address, name="again", **options)).ps as ps:
            assert (ps.steps_done, walker.optimizer.param_groups[0]["lr"]) == (4, 1 / 16)
            with aps.torch.attach(nn.ParameterList([torch.ones(4)]), address=job.address) as new:
                assert (new.rank, new.steps_done) == (1, 4 * ("consistency" in options))


def test_send_param_is_no_step(job):
    with (walker := Walker(**SYNC)).ps as ps:
        walker.walk(2), ps.send_param(), ps.barrier()
        assert (ps.version, ps.steps_done) == (3, 2)


async def test_a_schedule_that_ends_does_not_raise_in_a_loop_that_was_away(job):
    def one_cycle(optimizer):
        return optim.lr_scheduler.OneCycleLR(optimizer, 1, 6, cycle_momentum=False)

    first, second = Walker(one_cycle, name="a", **SYNC), Walker(name="b", **SYNC)
    await job.evict(first.ps)
    with second.ps:
        second.walk(4)
    with first.ps:
        assert max(first.walk(6)[2:]) < 1e-4


def test_a_scheduler_that_counts_epochs_is_warned_of(job, caplog):
    with (walker := Walker(halving)).ps:
        walker.scheduler = None
        walker.walk(6)
    [message] = caplog.messages
    assert "ExponentialLR given as scheduler= isn't stepped once for each" in message


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (lambda o: {"scheduler": optim.lr_scheduler.ReduceLROnPlateau(o)}, "ReduceLROnPlateau"),
        (lambda o: {"scheduler": halving(optim.SGD([torch.ones(1)]))}, "wasn't given"),
        (lambda o: {"reconnect": -1}, "reconnect must be at least 0"),
        (lambda o: {"group": "world"}, "group must be a process group"),
    ],
    ids=range(4),
)
def test_a_bad_option_is_refused_before_anything_is_sent(job, options, complaint):
    optimizer = optim.SGD((model := nn.Linear(1, 1)).parameters())
    with pytest.raises(aps.UsageError, match=complaint):
        aps.torch.attach(model, optimizer, **options(optimizer))
    assert not job.servers[0].store.tables
