"""Servers on threads of the test's process, each with a line of its own to a real etcd."""

import pytest

from aps.base.address import parse
from tests.support.jobs import eventually


@pytest.fixture
def join(etcd, proxy, serve):
    """`await join(shards, backups)` is a `Job` of one `server`, whose `line` to etcd can be cut."""

    async def start(shards, backups, folder=None, **options):
        await etcd.ready()
        line = await proxy(etcd.endpoints)
        where = parse(f"etcd://{line.address}/job")
        job = await serve(
            join=where, shards=shards, backups=backups, checkpoint_dir=folder, **options
        )
        job.address, job.server, job.line = etcd.address, job.servers[0], line
        return job

    return start


def cut_from_etcd(*jobs):
    for job in jobs:
        job.line.refusing = True
        job.line.cut()


def reconnect(*jobs):
    for job in jobs:
        job.line.refusing = False


async def backed_up(primary, backup):
    """Until both know that the backup may take over."""

    def listed(job):
        records = job.server.election._registry.records.values()
        pairs = {
            (r.primary, r.backup) for r in records if not job.server.election._registry.trouble
        }
        return (primary.server.election._node, backup.server.election._node) in pairs

    await eventually(
        lambda: listed(primary) and listed(backup) and primary.server.roles.primary.feed.listed
    )


async def crash(job):
    """It is gone as a killed process is: nothing is saved, and etcd is told nothing."""
    cut_from_etcd(job)

    async def die():
        await job.server.election.resign()
        job.server.roles.become_spare()
        await job._running.aclose()

    await job.on_servers(die())


async def leave(job):
    """What SIGTERM does. It raises if the process would exit with a failure."""

    async def stop():
        async with job._running:
            job.server.stop()
            await job.server.wait()

    await job.on_servers(stop())
