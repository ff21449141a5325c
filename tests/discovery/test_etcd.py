"""Finding a job through a real etcd. `test_backups.py` has failover."""

import asyncio
import itertools
import json
import random
import signal
import subprocess

import pytest

import aps
from aps.base.address import Address, parse
from aps.base.processes import python
from aps.discovery.gateway import Gateway
from aps.discovery.placement import placement
from aps.discovery.records import Node, Record
from tests.support.etcd import Etcd, Fleet
from tests.support.jobs import eventually, ones, zeros

ADD = {"optimizer": aps.Add()}


async def command(*arguments):
    return await asyncio.to_thread(subprocess.check_output, python("aps", *arguments), text=True)


@pytest.mark.parametrize(
    "typed", ["etcd://a,b:1/j", " ETCD://a:2379, b:1/j/ ", ["etcd://u:p%40@a", "b:1/j"]]
)
def test_an_address_as_people_type_it(typed):
    assert parse(typed).endpoints == (Address("a", 2379), Address("b", 1))
    assert str(parse(typed)) == "etcd://a:2379,b:1/j"


def test_a_bad_address_keeps_its_password_to_itself():
    with pytest.raises(aps.UsageError, match="HOST:PORT/JOB") as raised:
        parse("etcd://me:secret@host:2379")
    assert "secret" not in str(raised.value)


async def test_servers_take_shards_then_backups_then_wait_and_all_stop(fleet):
    job = await fleet(shards=2, backups=1)
    starting = asyncio.create_task(
        (ps := aps.Client(param := zeros(4), ones(4), address=job.address, **ADD)).start()
    )
    await job.add(5)
    await starting
    await ps.step()
    assert (param == 1).all()
    await job.backup(0), await job.backup(1)
    status = json.loads(await command("status", "--json", job.address))
    places = [
        *status["etcd"]["spares"],
        *(s[role] for s in status["servers"] for role in ("address", "backup")),
    ]
    assert (status["level"], sorted(places)) == ("ok", sorted(job.servers))
    with pytest.raises(aps.UnavailableError, match="a backup or a spare"):
        await aps.Client(param, address=places[0], timeout=0.2).start()
    await ps.stop()
    await command("stop", job.address)
    assert [server.wait() for server in job.servers.values()] == [0] * 5
    await eventually(lambda: not job.registry.records and not job.registry.nodes)


@pytest.mark.long
async def test_mistakes_name_their_cause(fleet):
    job = await fleet(shards=2, backups=0)
    await job.add()
    with pytest.raises(aps.UnavailableError, match="1 of its 2 shards have a server"):
        await aps.Client(zeros(4), address=job.address, timeout=0.5).start()
    with pytest.raises(aps.ApsError, match="have --shards 2 --backups 0"):
        await job.add(1, "--shards=3")
    again = python("aps", "run", f"--join={job.address}", "--", "true")
    assert "already running" in subprocess.run(again, capture_output=True, text=True).stderr


@pytest.mark.long
async def test_a_lone_primary_is_replaced_only_when_it_is_dead(fleet, tmp_path, capfd):
    job, param = await fleet(shards=1, backups=0), zeros(4)
    await job.add(2, f"--checkpoint-dir={tmp_path}/saved")
    async with aps.Client(param, ones(4), address=job.address, **ADD) as ps:
        await ps.step()
        await ps.checkpoint()
        (primary := job.primary(0)).send_signal(signal.SIGSTOP)
        await eventually(lambda: "silent but may be alive" in capfd.readouterr().err)
        primary.send_signal(signal.SIGCONT)
        await ps.step()
        assert (job.primary(0), param[0]) == (primary, 2)
        primary.kill()
        with pytest.raises(aps.UnavailableError, match="last checkpoint are lost"):
            await ps.step()
        await ps.step()
        assert (param == 2).all()
    await command("stop", job.address)
    other = await fleet(shards=1, backups=0, name="other")
    with pytest.raises(aps.ApsError, match="belongs to the job 'job'"):
        await other.add(1, f"--checkpoint-dir={tmp_path}/saved")


@pytest.mark.long
async def test_servers_take_the_shards_that_their_own_disks_hold(fleet, tmp_path):
    job, folders = (
        await fleet(shards=2, backups=0),
        [f"--checkpoint-dir={tmp_path}/{n}" for n in "ab"],
    )
    for first, order in (5, folders), (0, reversed(folders)):
        for folder in order:
            await job.add(1, folder)
        async with aps.Client(param := zeros(4) + first, address=job.address):
            assert (param == 5).all()
        await command("stop", job.address)
        await eventually(lambda: not job.registry.records)


@pytest.mark.long
async def test_training_goes_on_with_etcd_down(fleet, etcd, monkeypatch):
    """For longer than any lease or timeout here. `benchmarks/chaos.py` makes it a minute."""
    job, param, steps = await fleet(shards=1, backups=1), zeros(4), itertools.count(1)
    await job.add(2)
    await job.backup(0)
    async with aps.Client(param, ones(4), address=job.address, timeout=5, **ADD) as ps:
        etcd.processes[0].kill()
        until = asyncio.get_running_loop().time() + 7
        while asyncio.get_running_loop().time() < until:
            await ps.step()
            assert param[0] == next(steps)
        etcd.start()
        await eventually(lambda: not job.registry.trouble)
        await job.strike(0)
        await ps.step()
        assert param[0] == next(steps)


@pytest.mark.parametrize("path", ["lease/grant", "kv/put"])
async def test_a_server_that_loses_etcd_as_it_joins_tries_again(etcd, serve, monkeypatch, path):
    call, failures = Gateway.call, [aps.UnavailableError("connection reset by peer")]

    async def failing_once(gateway, where, body):
        if where == path and failures:
            raise failures.pop()
        return await call(gateway, where, body)

    monkeypatch.setattr(Gateway, "call", failing_once)
    job = await serve(join=parse(etcd.address))
    ps = await job.join(param := zeros(4), ones(4), address=etcd.address, **ADD)
    await ps.step()
    assert (param == 1).all() and not failures


@pytest.mark.long
async def test_any_of_several_endpoints_will_do(family, tmp_path):
    etcd, param = Etcd(family, tmp_path, 3), zeros(4)
    async with Fleet(family, etcd.address, 1, 1) as job:
        await job.add(2)
        async with aps.Client(param, ones(4), address=job.address, **ADD) as ps:
            await job.backup(0)
            etcd.processes[0].kill()
            await job.strike(0)
            await ps.step()
    assert (param == 1).all()


async def test_etcds_own_tls_and_passwords(family, tmp_path, monkeypatch, pems):
    ca, pem = pems
    tls = f"--cert-file={pem}", f"--key-file={pem}", f"--trusted-ca-file={ca}", "--client-cert-auth"
    etcd, param = Etcd(family, tmp_path, 1, *tls, scheme="https"), zeros(4)
    for name, path in {"CACERT": ca, "CERT": pem, "KEY": pem}.items():
        monkeypatch.setenv(f"ETCDCTL_{name}", str(path))
    async with Fleet(family, etcd.address, 1, 1) as open_job:
        await eventually(lambda: open_job.registry.revision)
        for path, body in {
            "user/add": {"name": "root", "password": "p@ss:1"},
            "user/grant": {"user": "root", "role": "root"},
            "enable": {},
        }.items():
            await open_job.registry._gateway.call(f"auth/{path}", body)
    for address in etcd.address, etcd.address.replace("//", "//root:wrong@"):
        with pytest.raises(aps.AuthError, match="ETCDCTL_USER"):
            await aps.Client(param, address=address).start()
    monkeypatch.setenv("ETCDCTL_USER", "root:p@ss:1")
    async with Fleet(family, etcd.address, 1, 1) as job:
        await job.add(2)
        async with aps.Client(param, ones(4), address=job.address, timeout=5, **ADD) as ps:
            await job.strike(0)
            await ps.step()
    assert (param == 1).all()


@pytest.mark.parametrize("seed", range(200))
def test_as_many_backups_as_can_be_are_on_another_host(seed):
    rng = random.Random(seed)
    nodes = [Node(str(n), f"{rng.choice('abc')}:{n + 1}", 3, 1) for n in range(rng.randint(3, 7))]
    primaries, others = nodes[:3], nodes[3:]
    listed = [node if rng.random() < 0.6 else None for node in [*others, None, None, None][:3]]
    chosen = placement({s: Record(1, primaries[s], listed[s]) for s in range(3)}, nodes)
    assert len(set(chosen.values())) == len(chosen) == min(len(others), 3)

    def apart(backups):
        return sum(node.host != primaries[shard].host for shard, node in backups if node)

    best = max(
        apart(enumerate(each)) for each in itertools.permutations([*others, None, None, None], 3)
    )
    assert apart(chosen.items()) == best
    assert placement({s: Record(1, primaries[s], chosen.get(s)) for s in range(3)}, nodes) == chosen
