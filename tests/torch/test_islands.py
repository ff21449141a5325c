"""The ranks of a DDP or FSDP2 model are one worker. tests/support/islands.py has their side."""

import asyncio
import os
import subprocess

import pytest

from aps.base.processes import python
from tests.support.jobs import eventually, free_port, members

pytestmark = pytest.mark.long  # each rank loads torch

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


async def test_islands_of_different_sizes_under_torchrun(job):
    options = "--nproc-per-node=4", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    command = python("torch.distributed.run", *options, "-m", "tests.support.islands")
    result = await asyncio.to_thread(
        subprocess.run, command, env=os.environ | ON_LOOPBACK, text=True, capture_output=True
    )
    assert result.returncode == 0, result.stderr
    assert "attach()" not in result.stderr  # no warning


@pytest.mark.parametrize("victim", [0, 1])
async def test_when_a_rank_dies_the_others_raise_and_the_job_loses_one_worker(job, family, victim):
    env = os.environ | ON_LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = python("tests.support.islands", str(victim))
    ranks = [
        family.spawn(command, env=env | {"RANK": str(rank), "WORLD_SIZE": "3"}, **pipes)
        for rank in range(3)
    ]
    del ranks[victim]
    for rank in ranks:
        assert await asyncio.to_thread(rank.stdout.readline) == b"raised\n"

    async def has_gone():
        return all(member.state == "lost" for member in (await members(job.address)).values())

    await eventually(has_gone)
    for rank in ranks:
        rank.stdin.close()
    assert [await asyncio.to_thread(rank.wait) for rank in ranks] == [0, 0]
