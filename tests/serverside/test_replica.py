"""A primary and its backup must never differ unnoticed, or leave the shard with nobody."""

import contextlib

import pytest

import aps
from aps.base.address import parse
from aps.protocol import messages as m
from tests.support.jobs import eventually, ones, zeros


@pytest.fixture
async def job(etcd, serve):
    """Its servers are a primary and then its backup."""
    job = await serve(2, join=parse(etcd.address), shards=1, backups=1)
    await eventually(lambda: any(server.election.backed_up for server in job.servers))
    job.address = etcd.address
    job.servers.sort(key=lambda server: not server.roles.primary)
    return job


def run_short_once(store):
    def short(event):
        if isinstance(event, m.Configure):
            del store.apply
            raise MemoryError
        type(store).apply(store, event)

    store.apply = short


@pytest.mark.parametrize(("short", "value"), [(0, -1), (1, -3)], ids=["primary", "backup"])
async def test_they_end_alike_when_only_one_runs_out_of_memory(job, short, value):
    ps = await job.join(param := zeros(4), ones(4), optimizer=aps.SGD(lr=1))
    run_short_once(job.servers[short].store)
    with contextlib.nullcontext() if short else pytest.raises(aps.LimitError):
        await ps.configure("*", lr=3)
    await ps.step()
    assert (param == value).all()

    def backup_agrees():
        backup, tables = job.servers[1].roles.backup, list(job.servers[1].store.tables.values())
        return backup and backup.whole and tables and (tables[0].shard.arrays[0] == value).all()

    await eventually(backup_agrees)


async def test_a_server_that_is_exiting_becomes_no_backup(job):
    roles, offers = job.servers[1].roles, []
    greet = roles._greet

    def note_offer(handshake, hello, proof):
        try:
            greet(handshake, hello, proof)
        finally:
            offers.extend([roles.backup] * (hello.role == "feed"))

    async def begin_to_exit():
        roles._greet, job.servers[1]._leaving = note_offer, True
        roles.close(job_over=False)

    await job.on_servers(begin_to_exit())
    assert not any(await eventually(lambda: offers))
