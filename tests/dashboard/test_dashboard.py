"""What the dashboard knows and serves. `test_page.py` has what it shows."""

import asyncio
import contextlib
import json
import math
import re
import subprocess
import sys
import time
from collections import Counter

import aiohttp
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import aps
from aps.base import stats
from aps.base.access import Access
from aps.base.address import parse
from aps.base.processes import python
from aps.dashboard import diagnosis, history
from aps.dashboard import snapshot as s
from aps.dashboard.watcher import Watcher
from tests.support.browser import dashboard_process
from tests.support.children import server_process
from tests.support.jobs import BLOCK, eventually, free_port, ones, zeros
from tests.support.tools import program

SGD = {"optimizer": aps.SGD(lr=0.1)}


@pytest.fixture
async def watch(nothing_leaks):
    """After `until = await watch(job)`, `await until(condition)` is a snapshot that meets it."""
    async with contextlib.AsyncExitStack() as stack:

        async def watch(job):
            watcher = await stack.enter_async_context(Watcher(parse(job.address), Access()))

            async def meets(condition):
                await asyncio.sleep(0.05)
                return condition(snapshot := await watcher.look()) and snapshot

            return lambda condition: eventually(lambda: meets(condition))

        yield watch


@pytest.fixture
async def http(nothing_leaks):
    async with aiohttp.ClientSession() as client:
        yield client


def found(kind):
    return lambda job: any(finding.kind == kind for finding in job.findings)


async def test_the_figures_are_the_jobs_own(serve, watch, device):
    job, sizes = await serve(2, device=device), {"large": 3 * BLOCK + 1, "small": 5}
    rng, until = np.random.default_rng(0), await watch(job)
    grad = {name: rng.standard_normal(size, np.float32) for name, size in sizes.items()}
    first, second = [
        await job.join({name: zeros(size) for name, size in sizes.items()}, grad, **SGD)
        for _ in range(2)
    ]
    await until(lambda job: job.tables)  # the first survey asks for a sample
    for _ in range(3):
        await first.step()
    second.send_grad()
    await second.wait()
    first.report(loss=1), second.report(loss=2)
    seen = await until(
        lambda job: job.metrics == {"loss": 1.5} and sum(w.steps for w in job.workers) == 4
    )
    assert {w.rank: (w.steps, w.lag) for w in seen.workers} == {0: (3, 1), 1: (1, 4)}
    [group], [table], size = seen.groups, seen.tables, 4 * sum(sizes.values())
    assert (group.updates, group.lr, group.staleness) == (4, 0.1, {0: 3, 3: 1})
    assert sum(server.received for server in seen.servers) == 5 * size
    assert sum(server.sent for server in seen.servers) == 4 * size
    assert table.memory == [server.memory for server in seen.servers] == [size // 2] * 2
    norms = {name: np.linalg.norm(values) for name, values in grad.items()}
    assert table.gradient_norms == pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize(("call", "what"), [("step", "Round 1"), ("barrier", "A barrier")])
async def test_it_names_whom_the_others_wait_for(serve, watch, monkeypatch, call, what):
    monkeypatch.setattr(diagnosis, "HOLD_UP_SECONDS", 0)
    job = await serve(2)
    prompt, late = await job.crew(2, 8, consistency=aps.Sync(), **SGD)
    until, waiting = await watch(job), asyncio.create_task(getattr(prompt, call)())
    seen = await until(found("hold-up"))
    assert re.fullmatch(rf"{what} is waiting for worker 1 \(\d+ s\)\.", seen.summary)
    assert "w1" in seen.findings[0].advice

    def mostly_blocked(job):
        return {w.name for w in job.workers if w.time and w.time.blocked > 0.5} == {"w0"}

    await until(mostly_blocked)
    await asyncio.gather(waiting, getattr(late, call)())
    await until(lambda job: job.level == "ok")


@pytest.mark.parametrize("check_finite", [True, False])
async def test_refused_gradients_are_counted_once(serve, watch, check_finite):
    job = await serve(2)
    [ps] = await job.crew(1, 8, check_finite=check_finite, **SGD)
    ps.grad[:] = math.nan
    with pytest.raises(aps.NonFiniteError):
        await ps.step()
    until = await watch(job)
    assert "Refused 1 gradient from worker 0" in (await until(found("refusals"))).summary
    await job.evict(ps)
    ps.grad[:] = 1
    await ps.step()
    await ps.stop()
    assert (await until(lambda job: job.state == "finished")).refused == 1


async def test_leaving_failing_and_stopping_differ(serve, watch):
    job = await serve()
    content, unlucky = await job.crew(2, 8, **SGD)
    until = await watch(job)
    await content.step()
    await content.stop()
    await unlucky.__aexit__(KeyError, KeyError("label"), None)
    seen = await until(lambda job: job.state == "finished")
    assert [(w.name, w.state, w.steps) for w in seen.workers] == [
        ("w1", "failed", 0),
        ("w0", "left", 1),
    ]
    assert seen.events[-1].text == "Worker 1 (w1) failed: KeyError('label')"
    await job.on_servers(job._running.aclose())
    assert (
        await until(lambda job: job.state == "stopped")
    ).summary == "The job was stopped after 1 update."


async def test_a_plan_gives_the_epoch_and_the_time_left(serve, watch):
    job = await serve()
    controller = await (await job.join(zeros(4))).controller(aps.Plan(3, 1))
    while await controller.next() != aps.Train(1, range(1)):
        pass
    seen = await (await watch(job))(lambda job: job.groups)
    assert re.search(r"Epoch 2 of 3, about \d+ s left", seen.summary)


def test_one_value_and_many_get_the_same_buckets():
    values = (2 ** np.random.default_rng(0).uniform(-1, 40, 5000)).round(1)
    assert stats.histogram(values) == Counter(stats.bucket(int(value)) for value in values)


async def test_a_dead_lead_is_no_job_that_never_started(family):
    (lead, first), (_, second) = [await server_process(family) for _ in range(2)]
    async with aps.Client(zeros(4), address=[first, second]):
        pass
    lead.kill()
    printed = subprocess.check_output(python("aps", "status", first, second, "--timeout=0.2"))
    assert printed.decode().startswith(f"Server {first} is unreachable")


async def test_it_follows_one_named_server_into_another_job(serve):
    port = free_port()
    async with Watcher(parse(f"127.0.0.1:{port}"), Access()) as watcher:
        for _ in range(2):
            lead, other = await serve(port=port), await serve()
            await lead.join(zeros(4), address=(address := f"{lead.address},{other.address}"))
            await watcher.look()
            seen = await watcher.look()
            assert (seen.state, seen.address) == ("training", address)
            for job in lead, other:
                await job.on_servers(job._running.aclose())
            await watcher.look()


def healthy(slowest=1.0, load=0.5, staleness=1):
    workers = [
        s.Worker(name=f"w{rank}", group="g", rank=rank, state="working", waiting=None, steps=50,
                 step_seconds=seconds, last_heartbeat=0, refused=0, metrics={})
        for rank, seconds in enumerate([1.0, slowest, 1.2])
    ]  # fmt: skip
    group = s.Group(
        name="g", consistency="Async", workers=3, missing=0, updates=1, lr=None,
        staleness={0: 50, staleness: 50}, staleness_bound=None, plan=None, hold_up=None,
    )  # fmt: skip
    servers = [s.Server(address="a:1", state="up", load=load)]
    return s.Snapshot(time=0, address="a:1", groups=[group], workers=workers, servers=servers)


@pytest.mark.parametrize(
    ("trouble", "summary"),
    [
        ({"slowest": 1.9, "load": 0.8, "staleness": 20}, "The job has 3 workers"),
        ({"slowest": 4}, "Worker 1 takes 4 times as long per step"),
        ({"load": 0.95}, "Server a:1 is overloaded"),
        ({"staleness": 64}, "Staleness has run away: one push in twenty is 64"),
    ],
)
def test_a_finding_comes_with_advice(trouble, summary):
    job = diagnosis.diagnosed(healthy(**trouble))
    assert job.summary.startswith(summary)
    assert [bool(finding.advice) for finding in job.findings] == [True] * (len(trouble) == 1)


def test_days_of_history_are_bounded_and_keep_their_gaps():
    kept, job = history.History(), s.Snapshot(time=0, address="", state="training")
    for job.time in range(2 * 86400):
        job.metrics = {"loss": math.nan if job.time == 5000 else job.time, f"m{job.time % 99}": 1}
        kept.add(job)
    run = kept.run(job)
    assert len(run.times) <= history.RECENT + history.SETTLED
    assert sum(name.startswith("metric:") for name in run.series) == history.SERIES
    assert run.times == sorted(run.times) and run.times[0] < 300 and run.times[-1] == job.time
    assert (
        sum(loss != when for loss, when in zip(run.series["metric:loss"], run.times, strict=True))
        == 1
    )


async def test_metrics_pass_promtool_and_agree_with_the_status(serve, family, http):
    promtool, job, name = program("promtool", "prometheus"), await serve(2), 'a"b\\c\n名{}'
    ps = await job.join(zeros(8), ones(8), table=name, name=name, **SGD)
    ps.report(**{name: 2, "loss": math.nan})
    await ps.step()
    await ps.stop()
    _, url = await dashboard_process(family, job.address)
    text = await (await http.get(f"{url}metrics")).text()
    checked = subprocess.run(
        [promtool, "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (checked.returncode, checked.stderr) == (0, "")
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for metric in text_string_to_metric_families(text)
        for sample in metric.samples
    }
    assert (samples["aps_reported", name], samples["aps_updates_total", name]) == (2, 1)
    served = await (await http.get(f"{url}api/status")).json()
    printed = json.loads(subprocess.check_output(python("aps", "status", "--json", job.address)))
    assert served.keys() == printed.keys()
    assert served["metrics"] == printed["metrics"] == {name: 2, "loss": None}
    assert printed["dashboard"] == url
    assert r'a"b\c\n名{}' in subprocess.check_output(
        python("aps", "status", job.address), text=True
    )


async def test_it_answers_only_to_its_own_names(serve, family, http):
    _, url = await dashboard_process(family, (await serve()).address, "--allow-host=Lab.Example")
    assert url.startswith("http://127.0.0.1:")
    for headers, status in [
        ({}, 200),
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "lab.example"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
    ]:
        for route in "", "api/status", "metrics":
            async with http.get(url + route, headers=headers) as response:
                assert response.status == status, headers
    async with http.post(url) as response:
        assert response.status == 405


async def test_many_pages_share_one_survey(serve, family, http, monkeypatch):
    job, surveys = await serve(), []
    metrics = job.servers[0].roles.primary.metrics
    read = metrics.read
    monkeypatch.setattr(metrics, "read", lambda sample: surveys.append(1) or read(sample=sample))
    began = time.monotonic()
    _, url = await dashboard_process(family, job.address)
    pages = [await http.ws_connect(f"{url}_updates") for _ in range(20)]
    for page in pages:
        assert "run" in await page.receive_json()
        assert "snapshot" in await page.receive_json()
        await (await http.get(f"{url}metrics")).read()
    assert 2 <= len(surveys) <= time.monotonic() - began + 1
    await asyncio.gather(*(page.close() for page in pages))


def test_status_watches(family):
    with aps.LocalCluster() as cluster:
        command = python("aps", "status", "--watch", "--json", cluster.address)
        lines = family.spawn(command, stdout=subprocess.PIPE).stdout
        assert json.loads(next(lines))["state"] == "waiting"
        with aps.blocking.Client(zeros(1), address=cluster.address):
            assert any(json.loads(line)["state"] == "training" for line in lines)


async def test_a_cluster_prints_its_link_and_shows_it_in_a_notebook(http, capsys):
    async with aps.LocalCluster(dashboard=True) as cluster:
        url = cluster.dashboard_url
        assert url in capsys.readouterr().err
        assert f'<iframe src="{url}"' in cluster._repr_html_()
        assert (await (await http.get(f"{url}api/status")).json())["address"] == cluster.address
    assert cluster.dashboard_url is cluster._repr_html_() is None


def test_run_saves_a_report_of_how_the_job_ended(tmp_path):
    worker = "import aps, numpy\nwith aps.blocking.Client(numpy.zeros(1)) as ps: ps.report(loss=3)"
    command = python(
        "aps", "run", f"--report={tmp_path}/r.html", "--", sys.executable, "-c", worker
    )
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "its dashboard is at http://127.0.0.1:" in result.stderr
    data = re.search('application/json">(.*?)</script>', (tmp_path / "r.html").read_text())[1]
    job = json.loads(data)["run"]["snapshot"]
    assert (job["state"], job["metrics"]) == ("finished", {"loss": 3})
