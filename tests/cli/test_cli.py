import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import urllib.request

import numpy as np
import psutil
import pytest
import typer

import aps
from aps.base.processes import python
from aps.cli.server_options import ALIKE, for_each, parse_bytes
from aps.launch import bench
from tests.support.children import gone
from tests.support.jobs import MOMENT, eventually, free_port

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def command(*arguments, **options):
    return subprocess.run(python("aps", *arguments), timeout=120 * MOMENT, **PIPES, **options)


def last_json(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_serve_bench_and_stop(family):
    servers = [family.spawn(python("aps", "serve"), **PIPES) for _ in range(2)]
    lines = [server.stdout.readline() for server in servers]
    address = ", ".join(re.fullmatch(r"serving on (127.0.0.1:\d+)\n", line)[1] for line in lines)
    flags = "--size=100000", "--workers=2", "--seconds=0.2", "--optimizer=adam"
    result = last_json(command("bench", f"--address={address}", *flags))
    assert result.pop("steps_per_s") > 0 < result.pop("median_ms")
    assert result == {
        "peer": "aps", "transport": "tcp", "size": 100_000, "servers": 2, "workers": 2,
        "optimizer": "adam", "verified": True,
    }  # fmt: skip
    assert command("stop", *address.split()).returncode == 0
    assert [server.communicate() for server in servers] == [("", "")] * 2
    assert [server.returncode for server in servers] == [0, 0]


def test_in_a_terminal_the_demo_keeps_its_page_up(family):
    ours, theirs = pty.openpty()
    demo = family.spawn(
        python("aps", "demo"),
        stdin=theirs,
        stdout=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(theirs)
    with os.fdopen(ours, errors="replace") as terminal:
        url = next(match[0] for line in terminal if (match := re.search(r"http://[\d.:]+", line)))
        assert any("until you press Ctrl-C" in line for line in terminal)
        with urllib.request.urlopen(f"{url}/_run") as page:
            assert json.load(page)["snapshot"]["metrics"]["loss"] < 1
        demo.send_signal(signal.SIGINT)
        assert demo.wait() == 0


def test_the_benchmarks_check_notices_one_lost_update():
    param = np.resize(-0.01 * (1 + 1.9) * bench.PERIOD, 1000)
    assert bench.agrees(param, 2, "sgd")
    param[600] = -0.01 * bench.PERIOD[600 % bench.PERIOD.size]
    assert not bench.agrees(param, 2, "sgd")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("serve --port {taken}", "can't listen on 127.0.0.1:{taken}.*in use"),
        ("run --servers 2 --port {before} -- true", "can't listen on 127.0.0.1:{taken}"),
        ("serve --device cuda:0", "cuda:0.*--device cpu"),
        ("serve --device tpu", "no device 'tpu'"),
        ("serve --plugin json", "defines no rule"),
        ("run --plugin nope -- true", "can't load plugin 'nope'"),
        ("run -- no-such-program", "can't run 'no-such-program'"),
        ("stop 127.0.0.1:{free} --timeout 0.1", "can't reach server 127.0.0.1:{free}"),
        ("status 127.0.0.1:{free} --timeout 0.1", "can't reach server 127.0.0.1:{free}"),
        ("dashboard 127.0.0.1:{free} --port {taken}", "can't listen on 127.0.0.1:{taken}"),
        ("dashboard http://127.0.0.1:{free} --save r.html", "can't read the dashboard"),
        ("run --report no/r.html -- true", "a folder that exists"),
        ("bench --address localhost", "port"),
    ],
)
def test_a_mistake_gets_one_line(arguments, complaint):
    before = free_port()
    with socket.create_server(("127.0.0.1", before + 1)):
        ports = {"taken": before + 1, "before": before, "free": free_port()}
        no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        result = command(*arguments.format(**ports).split(), env=no_gpu)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(f"aps: .*{complaint.format(**ports)}.*\n", result.stderr)


def test_run_gives_each_worker_its_place(tmp_path):
    script = tmp_path / "my $script.py"
    script.write_text(
        "import aps, numpy as np, os, sys\n"
        "param = np.zeros(3)\n"
        "with aps.blocking.Client(param, np.ones(3), optimizer=aps.Add()) as ps:\n"
        "    workers = ps.num_workers\n"
        "    ps.send_grad(); ps.barrier(); ps.recv_param(); ps.wait()\n"
        "    os.write(1, f'{ps.rank} {workers} {param[0]} {sys.argv[1]}\\n'.encode())\n"
    )
    result = command("run", "--servers=2", "--workers=2", "--", sys.executable, script, "--port")
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["[0] 0 2 2.0 --port", "[1] 1 2 2.0 --port"]


@pytest.mark.parametrize(("ending", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("worker", 7)])
async def test_run_leaves_no_process_behind(family, ending, status):
    worker = "trap 'exit 7' USR1; sleep 1000 & echo $$; wait"
    launcher = family.spawn(
        python("aps", "run", "--workers=2", "sh", "-c", worker),
        # A shell's background job, which these tests may be, inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **PIPES,
    )
    workers = [int(launcher.stdout.readline().split()[1]) for _ in range(2)]
    descendants = psutil.Process(launcher.pid).children(recursive=True)
    assert len(descendants) == 6  # a server, a dashboard, and two workers with a child each
    if ending == "worker":
        os.kill(workers[0], signal.SIGUSR1)
    else:
        launcher.send_signal(signal.Signals[ending])
    assert launcher.wait() == status
    await eventually(lambda: all(map(gone, descendants)))
    assert "Traceback" not in launcher.stderr.read()


def test_the_demo_learns():
    assert last_json(command("demo", "--json"))["accuracy"] >= 0.95


def test_sizes_as_people_write_them():
    sizes = [parse_bytes(text) for text in ("512", "1.5k", "4 GiB", "4G", "4gb", " 2MB ")]
    assert sizes == [512, 1536, 2**32, 2**32, 4 * 10**9, 2 * 10**6]
    for text in "", "-1", "0", "lots", "4 GiBs":
        with pytest.raises(typer.BadParameter):
            parse_bytes(text)


def several(family, *arguments):
    supervisor = family.spawn(python("aps", "serve", "--processes=2", *arguments), **PIPES)
    address = supervisor.stdout.readline().removeprefix("serving on ").strip()
    return supervisor, address, psutil.Process(supervisor.pid).children()


@pytest.mark.parametrize("ending", ["stop", signal.SIGTERM, signal.SIGKILL])
@pytest.mark.long
async def test_several_processes_are_one_job_that_saves_as_it_ends(family, tmp_path, ending):
    port = free_port()
    supervisor, address, servers = several(family, f"--port={port}", f"--checkpoint-dir={tmp_path}")
    assert address == f"127.0.0.1:{port},127.0.0.1:{port + 1}"
    async with aps.Client(np.arange(5.0), address=address):
        pass
    command("stop", address) if ending == "stop" else supervisor.send_signal(ending)
    assert supervisor.wait() == (-9 if ending == signal.SIGKILL else 0)
    await eventually(lambda: all(map(gone, servers)))
    with aps.LocalCluster(checkpoint_dir=tmp_path) as cluster:
        async with aps.Client(param := np.zeros(5), address=cluster.address):
            assert param.tolist() == [0, 1, 2, 3, 4]


def test_when_one_of_several_processes_dies_the_command_fails(family):
    supervisor, _, servers = several(family)
    servers[1].kill()
    assert "died of signal 9" in supervisor.communicate()[1]
    assert supervisor.returncode == 137
    assert all(map(gone, servers))


def test_when_one_of_several_processes_is_stopped_the_others_go_too(family):
    supervisor, _, servers = several(family)
    servers[1].terminate()
    assert supervisor.wait(60 * MOMENT) == 0
    assert all(map(gone, servers))


def test_servers_take_the_gpus_in_turn_and_ports_upward(fake_gpu, monkeypatch):
    monkeypatch.setattr("aps.kernels.cuda.count_gpus", lambda name: 2)
    given = dict.fromkeys([*ALIKE, "insecure", "exit_when_done", "plugin"])
    given |= {"port": 7000, "device": "cuda:all", "advertise": "gate:9000"}
    assert for_each(3, given) == [
        [f"--port={7000 + n}", f"--device=cuda:{n % 2}", f"--advertise=gate:{9000 + n}"]
        for n in range(3)
    ]
    assert for_each(2, given | {"advertise": "gate"})[1][-1] == "--advertise=gate"
