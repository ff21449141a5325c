import asyncio
import subprocess
import sys

import psutil
import pytest

import aps
from tests.support import plugin
from tests.support.children import gone
from tests.support.jobs import eventually, ones, zeros


@pytest.mark.parametrize("given", [plugin, plugin.__name__, plugin.__file__], ids=range(3))
def test_servers_load_a_plugin_however_it_is_named(given):
    param, rule = zeros(4), plugin.lion(lr=2)
    with (
        aps.LocalCluster(plugins=[given]) as cluster,
        aps.blocking.Client(param, ones(4), address=cluster.address, optimizer=rule) as ps,
    ):
        ps.step()
    assert (param == -2).all()


def test_a_failed_start_raises_the_servers_error():
    cluster = aps.LocalCluster(2, plugins="no_such_module")
    with pytest.raises(aps.ApsError, match="can't load plugin 'no_such_module'"), cluster:
        pass
    with pytest.raises(aps.UsageError, match="isn't running"):
        cluster.address  # noqa: B018


async def test_a_cancelled_start_leaves_no_server():
    cluster = aps.LocalCluster(2)
    starting = asyncio.create_task(cluster.__aenter__())
    pids = await eventually(lambda: cluster.pids)
    starting.cancel()
    await asyncio.wait([starting])
    assert not any(map(psutil.pid_exists, pids))


async def test_servers_go_when_their_program_is_killed(family):
    program = "import aps\nwith aps.LocalCluster() as c: print(*c.pids, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    parent = family.spawn([sys.executable, "-c", program], **pipes)
    server = psutil.Process(int(parent.stdout.readline()))
    parent.kill()
    await eventually(lambda: gone(server))


def test_importing_aps_loads_no_heavy_library():
    program = "import aps, sys; print(*{'numba', 'cupy', 'torch', 'aiohttp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b""
