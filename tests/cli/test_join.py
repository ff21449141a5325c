"""aps join, aps serve --join and aps drain, as processes."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import aps
from aps.base.processes import GRACE_SECONDS, python
from tests.support.jobs import MOMENT, eventually, ones, zeros
from tests.support.moving import survey

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
WORKER = """if True:
    import aps, numpy as np, os, pathlib, sys, time
    param, steps = np.zeros(int(sys.argv[2])), 0
    with aps.blocking.Client(param, param + 1, optimizer=aps.Add()) as ps:
        print("rank", os.environ["APS_RANK"], ps.rank)
        while not pathlib.Path(sys.argv[1]).exists():
            ps.step()
            steps += 1
            time.sleep(0.005)
    print("steps", steps)
"""


@pytest.fixture
def token(monkeypatch):
    monkeypatch.setenv("APS_TOKEN", "a secret of this test's")


def worker(until, size=200_000):
    return "--", sys.executable, "-c", WORKER, str(until), str(size)


def command(*arguments, **options):
    return subprocess.run(python("aps", *arguments), timeout=60 * MOMENT, **PIPES, **options)


def start_job(family, *arguments):
    run = family.spawn(python("aps", "run", "--no-dashboard", *arguments), **PIPES)
    address = re.fullmatch(r"aps: the job is at (\S+)\n", run.stderr.readline())[1]
    return run, address.split(",")[0]


def status(address):
    return json.loads(command("status", address, "--json").stdout)


async def held(address, count):
    def servers():
        job = status(address)
        return job if sum(bool(each["share"]) for each in job["servers"]) == count else None

    return await eventually(servers)


async def test_a_machine_joins_and_the_job_waits_for_it(family, tmp_path, token):
    saved, first, second = f"--checkpoint-dir={tmp_path}/saved", tmp_path / "1", tmp_path / "2"
    run, address = start_job(family, "--servers=2", saved, *worker(first))
    assert f"run: aps join {address} --serve -- {sys.executable} -c " in run.stderr.readline()
    join = family.spawn(python("aps", "join", address, "--serve", *worker(second)), **PIPES)
    assert (join.stdout.readline(), run.stdout.readline()) == ("[1] rank 1 1\n", "[0] rank 0 0\n")
    job = await held(address, 3)
    assert [(round(s["share"], 2), s["lent"]) for s in job["servers"]][1:] == [
        (0.33, False),
        (0.33, True),
    ]
    assert [move["bytes"] > 500_000 for move in job["moves"]] == [True]
    assert "33% lent" in command("status", address).stdout
    assert not any("secret" in " ".join(p.cmdline()) for p in psutil.Process().children(True))
    first.touch()
    steps = int(run.stdout.readline().split()[-1])
    await eventually(lambda: "waiting for those that have joined" in run.stderr.readline())
    second.touch()
    steps += int(join.communicate()[0].split()[-1])
    assert (run.wait(), join.returncode) == (0, 0)
    with aps.LocalCluster(checkpoint_dir=tmp_path / "saved") as cluster:
        async with aps.Client(
            param := zeros(200_000, float), address=cluster.address, readonly=True
        ):
            assert set(param) == {steps}


@pytest.mark.parametrize("ending", ["SIGTERM", "drain"])
async def test_a_lent_server_leaves_and_loses_nothing(serve, family, tmp_path, ending):
    job = await serve(checkpoint_dir=tmp_path)
    [ps] = await job.crew(1, 1000, optimizer=aps.Add())
    lender = (
        ("join", job.address, "--serve")
        if ending == "SIGTERM"
        else ("serve", f"--join={job.address}")
    )
    lent = family.spawn(python("aps", *lender), **PIPES)
    await eventually(lambda: len(ps._member.session.links) == 2)
    await ps.step()
    if ending == "SIGTERM":
        lent.send_signal(signal.SIGTERM)
    else:
        address = str(ps._member.session.links[1].address)
        assert (await asyncio.to_thread(command, "drain", address)).stdout == f"drained {address}\n"
    assert await asyncio.to_thread(lent.wait) == (
        128 + signal.SIGTERM if ending == "SIGTERM" else 0
    )
    await ps.step()
    assert (set(ps.param), len(ps._member.session.links)) == ({2}, 1)


async def test_a_stranger_is_refused_and_the_job_is_untouched(family, tmp_path):
    run, address = start_job(family, f"--checkpoint-dir={tmp_path}/saved", *worker(tmp_path / "1"))
    said = await eventually(
        lambda: re.search(r"token is in (\S+), .* APS_TOKEN", run.stderr.readline())
    )
    token, joining = (
        Path(said[1]).read_text(),
        ("join", address, "--serve", *worker(tmp_path / "1", 7)),
    )
    assert run.stdout.readline() == "[0] rank 0 0\n"
    wrong = command(*joining, env=os.environ | {"APS_TOKEN": "wrong"})
    assert (wrong.returncode, wrong.stdout, "token is not this job's" in wrong.stderr) == (
        1,
        "",
        True,
    )
    unlike = command(*joining, env=os.environ | {"APS_TOKEN": token})
    assert (unlike.returncode, "MismatchError" in unlike.stderr) == (1, True)
    job = status(address)
    assert (job["moves"], len(job["servers"]), job["state"]) == ([], 1, "training")


async def test_another_version_is_refused(family):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        join = family.spawn(
            python("aps", "join", f"127.0.0.1:{listener.getsockname()[1]}", "--serve"), **PIPES
        )
        with listener.accept()[0] as old:
            old.sendall(b"aps 0002\r\n\r\n")
            assert "install the same aps on every machine" in join.communicate()[1]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["join", "127.0.0.1:1"], "there is nothing to do"),
        (["join", "127.0.0.1:1", "--port=7", "--", "true"], "--port is for a server"),
        (["serve", "--join=127.0.0.1:1", "--checkpoint-dir=x"], "saves to the lead's folder"),
    ],
)
def test_a_mistake_gets_one_line(arguments, complaint):
    result = command(*arguments)
    assert (result.returncode, complaint in result.stderr, result.stderr.count("\n")) == (
        1,
        True,
        1,
    )


async def test_a_cluster_grows_and_shrinks(tmp_path):
    with aps.LocalCluster(2, checkpoint_dir=tmp_path) as cluster:
        lead, second = cluster.address.split(",")
        third = cluster.add_server()  # before any client
        async with aps.Client(param := zeros(9), ones(9), address=lead, optimizer=aps.Add()) as ps:
            await ps.step()
            cluster.remove_server(second)
            await ps.step()
            with pytest.raises(aps.UsageError, match="is the lead"):
                cluster.remove_server(lead)
        assert (cluster.address, len(cluster.pids)) == (f"{lead},{third}", 2)
    with aps.LocalCluster(checkpoint_dir=tmp_path) as cluster:
        async with aps.Client(param, address=cluster.address, readonly=True):
            assert set(param) == {2}


@pytest.mark.long
async def test_one_of_a_commands_servers_is_drained_and_the_rest_stay(serve, family):
    job = await serve()
    both = family.spawn(python("aps", "serve", "--processes=2"), **PIPES)
    kept, drained = both.stdout.readline().split()[-1].split(",")
    [ps] = await job.crew(1, 9, address=[job.address, kept, drained], optimizer=aps.Add())
    assert (await asyncio.to_thread(command, "drain", drained)).returncode == 0
    with pytest.raises(subprocess.TimeoutExpired):  # it gives a job that is stopping that long
        await asyncio.to_thread(both.wait, GRACE_SECONDS + 1)
    await ps.step()
    assert set(ps.param) == {1}


async def test_workers_that_are_ended_with_their_command_have_left(serve, family, tmp_path):
    job = await serve()
    join = family.spawn(python("aps", "join", job.address, *worker(tmp_path / "never")), **PIPES)
    assert await asyncio.to_thread(join.stdout.readline) == "[0] rank 0 0\n"
    join.terminate()
    await asyncio.to_thread(join.wait)
    assert [client.state for client in (await survey(job)).clients] == ["left"]
