"""Jobs started by aps run's restarts, by torchrun and by Ray."""

import asyncio
import os
import subprocess
import sys
import tempfile
import threading

import pytest

from aps.base.processes import python
from aps.launch.output import PrefixedOutput
from tests.support.jobs import free_port

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def run(*options, program):
    command = python("aps", "run", *options, "--", sys.executable, "-c", program)
    return subprocess.run(command, **PIPES)


def test_each_line_says_whose_it_is():
    program = (
        "import os, sys; rank = os.environ['APS_RANK'].encode()\n"
        "for _ in range(2000): os.write(1, rank); os.write(1, b' \\xff\\n')\n"
        "os.write(2, b'10%\\r20%\\nno newline')"
    )
    result = run("--workers=2", program=program)
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == [b"[0] 0 \xff"] * 2000 + [b"[1] 1 \xff"] * 2000
    for rank in b"[0] ", b"[1] ":
        lines = [line for line in result.stderr.splitlines(True) if line.startswith(rank)]
        assert lines == [rank + b"10%\r", rank + b"20%\n", rank + b"no newline\n"]


def test_a_killed_worker_comes_back_in_its_rank_with_the_trained_values():
    program = """if True:
        import aps, numpy as np, os
        param, life = np.zeros(3), int(os.environ["APS_RESTARTS"])
        options = {"optimizer": aps.Add(), "consistency": aps.Sync()}
        with aps.blocking.Client(param, np.ones(3), **options) as ps:
            print(ps.rank, life, param[0] >= 2 * life and param[0] == ps.version)
            for _ in range(2):
                ps.step()
            if ps.rank == 1 and life < 2:
                os.kill(os.getpid(), 9)
    """
    result = run("--workers=2", "--max-restarts=2", program=program)
    assert result.returncode == 0, result.stderr
    lives = [b"[0] 0 0 True", b"[1] 1 0 True", b"[1] 1 1 True", b"[1] 1 2 True"]
    assert sorted(result.stdout.splitlines()) == lives
    assert b"worker 1 died of signal 9 (Killed); restart 2 of 2" in result.stderr


def test_the_last_failure_is_passed_on():
    result = run("--max-restarts=1", program="print('tried'); raise SystemExit(3)")
    assert (result.returncode, result.stdout) == (3, b"[0] tried\n" * 2)
    assert result.stderr.endswith(b"worker 0 exited with status 3, so the job was ended\n")


@pytest.mark.long
async def test_under_torchrun_sync_gives_the_weights_of_distributed_data_parallel(serve):
    job = await serve(2)
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    command = python("torch.distributed.run", *options, "-m", "tests.support.beside_ddp")
    env = os.environ | {"APS_ADDRESS": job.address, "GLOO_SOCKET_IFNAME": "lo"}
    output = await asyncio.to_thread(subprocess.check_output, command, env=env, text=True)
    assert sorted(output.splitlines()) == ["0: 0 of 2", "1: 1 of 2"]


@pytest.mark.long
def test_servers_as_ray_actors(alone):
    # Ray listens on every interface and probes for clouds, so it gets a network with only loopback.
    # Its processes end with their namespace.
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for Ray's sockets
        env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        env = os.environ | env | {"RAY_TMPDIR": folder}
        output = subprocess.check_output([*alone, *python("tests.support.on_ray")], env=env)
    assert output.endswith(b"all well\n")


def test_a_slow_reader_loses_no_output():
    (ours, theirs), relay = os.pipe(), PrefixedOutput()
    with relay.pipe("", theirs) as child:
        child.write(b"line\n" * 20_000)  # more than the reader's pipe holds
    draining = threading.Thread(target=relay.drain, args=[0.1])
    draining.start()
    draining.join(1)
    assert draining.is_alive()
    with os.fdopen(ours, "rb") as reader:
        assert reader.read(100_000).count(b"\n") == 20_000
    draining.join()
    os.close(theirs)
