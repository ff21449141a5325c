import asyncio
import contextlib
import gc
import os
import socket
import stat
import subprocess
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import trustme
from hypothesis import HealthCheck, settings

import aps
from aps.base.processes import Family
from aps.clientside.options import RANK, WORKERS
from tests.support import fake_cuda
from tests.support.etcd import Etcd, Fleet
from tests.support.jobs import Job, Road, eventually
from tests.support.members import join  # noqa: F401
from tests.support.proxy import Proxy

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "etcd" in item.fixturenames or "etcd" in item.path.name:
            item.add_marker("etcd")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each full collection would go through all of torch's and numba's objects


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--require-gpu"):
        pytest.skip("needs a GPU: run `make gpu-check`")


@pytest.fixture(autouse=True)
async def nothing_leaks(monkeypatch, caplog, tmp_path_factory):
    """Fail a test that leaves a task, thread, process or socket, or upsets any event loop."""
    for name in ("APS_ADDRESS", "APS_TOKEN", "APS_TLS_CA", *RANK, *WORKERS):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(
        "HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    before = _resources()
    yield
    with contextlib.suppress(AssertionError):
        await eventually(lambda: _resources() <= before and len(asyncio.all_tasks()) == 1, 3)
    assert _resources() <= before
    assert asyncio.all_tasks() == {asyncio.current_task()}
    gc.collect(1)
    records = caplog.get_records("call") + caplog.get_records("teardown")
    assert [r.getMessage() for r in records if r.name == "asyncio"] == []


def _resources():
    return {
        *(thread for thread in threading.enumerate() if not thread.name.startswith("asyncio_")),
        *(child.pid for child in psutil.Process().children(recursive=True)),
        *_sockets(),
    }


def _sockets():
    """Those that are aps's. psutil would read the whole machine's list, which is slow."""
    for number in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):  # it has closed meanwhile
            if stat.S_ISSOCK(os.fstat(number).st_mode):
                sock = socket.socket(fileno=number)
                try:
                    name = sock.getsockname()
                    if sock.family != socket.AF_UNIX or b"aps/" in os.fsencode(name):
                        yield number, name
                finally:
                    sock.detach()


@pytest.fixture
def fake_gpu(monkeypatch):
    return fake_cuda.install(monkeypatch)


@pytest.fixture(params=["cpu", "fake-gpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    """Each back end in turn. Tests that take this are the contract that all must keep."""
    if request.param == "fake-gpu":
        request.getfixturevalue("fake_gpu")
        return "cuda:0"
    return request.param


@pytest.fixture(params=["tcp", "ring", "mapped"])
def transport(request, monkeypatch):
    """Each way for a block to travel in turn, for a job's clients and `zeros` and `ones`."""
    monkeypatch.setattr(Road, "transport", "tcp" if request.param == "tcp" else "shm")
    monkeypatch.setattr(Road, "zeros", aps.zeros if request.param == "mapped" else np.zeros)
    return Road.transport


@pytest.fixture
async def serve(nothing_leaks):
    """`await serve(n)` starts servers on a thread. Their clients are stopped afterwards."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda servers=1, **options: stack.enter_async_context(Job(servers, **options))


@pytest.fixture
async def proxy(nothing_leaks):
    async with contextlib.AsyncExitStack() as stack:
        yield lambda address, **options: stack.enter_async_context(Proxy(address, **options))


@pytest.fixture
def family(nothing_leaks):
    with Family() as children:
        yield children


@pytest.fixture
def etcd(nothing_leaks, tmp_path):
    with Family(grace=0) as members:
        yield Etcd(members, tmp_path)


@pytest.fixture
async def fleet(etcd, family):
    """`await fleet(shards, backups)` is a job in etcd, to `add` server processes to."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda shards, backups, name="job": stack.enter_async_context(
            Fleet(family, f"etcd://{etcd.endpoints}/{name}", shards, backups)
        )


@pytest.fixture
def pems(tmp_path):
    authority, files = trustme.CA(), (tmp_path / "ca.pem", tmp_path / "server.pem")
    authority.cert_pem.write_to_path(files[0])
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files[1])
    return files


@pytest.fixture
def alone():
    """The start of a command that runs the rest in a network with only loopback."""
    command = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("this user can't make namespaces")
    return [*command, "sh", "-c", 'ip link set lo up && "$@"', "-"]
