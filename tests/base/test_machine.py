"""Containers, limits on a process, launchers' variables, and slips in what is typed."""

import asyncio
import errno
import os
import resource
import stat
import subprocess
import sys

import pytest

import aps
from aps.base import libc, machine
from aps.base.address import parse
from aps.base.processes import python
from aps.serverside.checkpoint.export import export
from aps.transport.shm import SharedStream
from tests.support.jobs import BLOCK, eventually, ones, zeros
from tests.support.saving import save
from tests.support.tools import program

GIB = 2**30


@pytest.mark.parametrize(
    ("own", "files", "memory", "cores"),
    [
        ("0::/", {"memory.max": GIB, "cpu.max": "150000 100000"}, GIB, 2),
        ("0::/a/b", {"a/memory.max": GIB, "a/b/memory.max": "max", "a/cpu.max": "1 2"}, GIB, 1),
        ("0::/a", {"a/memory.max": "max", "a/cpu.max": "max 100000", "b/memory.max": 1}, None, 64),
        ("0::/../hidden", {"memory.max": GIB}, GIB, 64),
        (
            "4:memory:/job\n2:cpu,cpuacct:/docker/x",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": GIB,
                "cpu/cpu.cfs_quota_us": 300000,
                "cpu/cpu.cfs_period_us": 100000,
            },
            GIB,
            3,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None, 64),
    ],
)
def test_memory_and_cores_are_the_control_groups(tmp_path, monkeypatch, own, files, memory, cores):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert (machine.memory.__wrapped__(), machine.cores()) == (memory or installed, cores)


async def test_a_server_and_zeros_go_by_that_memory(serve, monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 1000)
    with pytest.raises(aps.LimitError, match="1,000 of 1,000 are free"):
        await (await serve()).join(zeros(300))
    with pytest.raises(aps.LimitError, match="this process may use"):
        aps.zeros(300)


def test_under_taskset_it_has_only_those_cores():
    code = "from aps.base import machine; print(machine.cores())"
    pinned = [program("taskset", "util-linux"), "-c", str(min(os.sched_getaffinity(0)))]
    assert subprocess.check_output([*pinned, sys.executable, "-c", code]) == b"1\n"


def test_a_program_that_is_at_its_soft_limit_of_open_files_runs_a_cluster():
    code = (
        "import os, resource, aps\n"
        "files = resource.RLIMIT_NOFILE\n"
        "resource.setrlimit(files, (1035, resource.getrlimit(files)[1]))\n"
        "held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1030)]\n"
        "with aps.LocalCluster() as cluster:\n"
        "    with aps.blocking.Client(aps.zeros(4), address=cluster.address) as ps:\n"
        "        print(ps.snapshot())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"0\n"


async def test_a_server_that_runs_out_of_descriptors_says_so_and_recovers(family, tmp_path):
    with (log := tmp_path / "log").open("w") as stderr:
        server = family.spawn(python("aps", "serve"), stdout=subprocess.PIPE, stderr=stderr)
    address = (await asyncio.to_thread(server.stdout.readline)).decode().split()[-1]
    hard = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)[1]
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, hard))
    starting = asyncio.create_task((ps := aps.Client(zeros(4), address=address)).start())
    await eventually(lambda: "limit of 3 open files; raise `ulimit -n`" in log.read_text())
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (1000, hard))
    await starting
    await ps.stop()


async def test_a_client_that_runs_out_of_descriptors_says_so(monkeypatch):
    async def connect(runtime, address):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr("aps.base.runtime.Runtime.connect", connect)
    with pytest.raises(aps.UnavailableError, match="open files; raise `ulimit -n`"):
        await aps.Client(zeros(4), address="127.0.0.1:1", timeout=0.2).start()


@pytest.fixture(params=["rings", "arena"])
def unmappable(request, monkeypatch):
    """Servers can't map that part of a client's memory."""
    mapped = libc.mapped

    def refusing(file, offset, size, **options):
        caller = sys._getframe(1).f_code.co_name
        if caller == {"rings": "take", "arena": "_extent"}[request.param]:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        return mapped(file, offset, size, **options)

    monkeypatch.setattr(libc, "mapped", refusing)


@pytest.mark.usefixtures("unmappable")
async def test_memory_that_cant_be_mapped_means_tcp_and_one_line(serve, caplog):
    job, param, grad = await serve(), aps.zeros(9 * BLOCK), aps.zeros(9 * BLOCK)
    grad[:] = 1
    ps = await job.join(param, grad, optimizer=aps.Add())
    await ps.step()
    await job.evict(ps)
    await ps.step()
    assert (param == 2).all()
    assert not isinstance(ps._member.session.links[0].stream, SharedStream)
    [line] = caplog.messages
    assert "can't map this client's memory (Cannot allocate memory), so TCP is used" in line


@pytest.mark.usefixtures("unmappable")
async def test_a_client_that_insists_on_shared_memory_is_told_instead(serve):
    with pytest.raises(aps.UnavailableError, match=r"can't map.*transport=\"auto\""):
        await (await serve()).join(aps.zeros(9 * BLOCK), transport="shm")


@pytest.mark.parametrize(
    ("variables", "options", "warns"),
    [
        ({}, {}, True),
        ({"SLURM_STEP_ID": "4294967290"}, {}, True),  # salloc's shell
        ({"SLURM_STEP_ID": "0"}, {}, False),
        ({"WORLD_SIZE": "8"}, {}, False),
        ({}, {"workers": 8}, False),
        ({}, {"readonly": True}, False),
    ],
)
def test_a_count_from_sbatch_is_named(monkeypatch, caplog, variables, options, warns):
    monkeypatch.delenv("SLURM_STEP_ID", raising=False)
    for name, value in (variables | {"SLURM_NTASKS": "8"}).items():
        monkeypatch.setenv(name, value)
    assert aps.Client(zeros(4), address="127.0.0.1:1", **options)._member.options.workers == 8
    assert ("SLURM_NTASKS" in caplog.text and "workers=" in caplog.text) == warns


@pytest.mark.parametrize("umask", [0o022, 0o077, 0o002])
async def test_an_export_has_the_umasks_mode(tmp_path, umask):
    await save(tmp_path / "saved", 1, servers=1)
    before = os.umask(umask)
    try:
        export(tmp_path / "saved", tmp_path / "out", None)
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o666 & ~umask


@pytest.mark.parametrize(
    "typed", ["127.0.0..1:7000", ".a:1", f"{'a' * 64}.b:1", "[:::1]:1", "etcd://a..b/job"]
)
def test_a_host_that_no_resolver_takes_is_refused(typed):
    with pytest.raises(aps.UsageError, match="is not a host"):
        parse(typed)


@pytest.mark.parametrize("host", ["[::1]", "::1", " 127.0.0.1 "])
async def test_a_host_as_people_type_it(serve, host):
    job = await serve(host=host)
    assert job.servers[0].address.host == host.strip(" []")
    assert (await job.join(ones(4))).rank == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "--checkpoint-dir", ""], "must be a path"),
        (["run", "--checkpoint-dir", " ", "--", "true"], "must be a path"),
        (["export", "", "out"], "must be a path"),
        (["serve", "--host", "127.0.0.1:7000"], "with no port"),
    ],
)
def test_a_command_refuses_a_slip(tmp_path, arguments, words):
    done = subprocess.run(python("aps", *arguments), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and words in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_cluster_refuses_an_empty_folder_name():
    with pytest.raises(aps.UsageError, match="checkpoint_dir must be a path"):
        aps.LocalCluster(checkpoint_dir="")
