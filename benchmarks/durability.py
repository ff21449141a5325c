"""What backups, checkpoints and TLS cost, for docs/reference/performance.md. Linux only."""

import asyncio
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import hosts
import numpy as np
import trustme
import typer
from rig import Stand

import aps
from aps.base.access import trusting
from aps.base.address import parse
from aps.base.processes import start_servers
from aps.discovery.registry import Registry

app = typer.Typer(add_completion=False)


@contextlib.contextmanager
def bench(count, rate=None):
    """Hosts, of which the first is the worker's, and a folder."""
    hosts.enter()
    os.environ["APS_TOKEN"] = "for a benchmark"
    with tempfile.TemporaryDirectory() as folder, hosts.network(count, rate) as network:
        yield network, Path(folder)


def serve(host, *options):
    return start_servers(host, [[f"--host={host.ip}", *options]])[0]


def join(host, address, backups):
    return serve(host, f"--join={address}", "--shards=1", f"--backups={backups}")


async def steps_until(client, done):
    """The seconds that each took."""
    times = []
    while not done(times):
        began = time.perf_counter()
        await client.step()
        times.append(time.perf_counter() - began)
    return times


@app.command()
def failover(size: int = 262_144, kills: int = 15):
    """The longest step around the killing of a primary, which is also the lead."""

    async def pauses(client, address, servers):
        async with Registry(parse(address)) as registry:
            for _ in range(kills):
                await steps_until(client, lambda t: sum(t) > 1 and registry.records[0].backup)
                host = servers[registry.records[0].primary.host]
                asyncio.get_running_loop().call_later(0.1, host.children[-1].kill)
                print(f"{(pause := max(await steps_until(client, lambda t: sum(t) > 1))):.3f} s")
                yield pause
                join(host, address, 1)

    async def collect(*arguments):
        return [pause async for pause in pauses(*arguments)]

    with bench(4) as ((_, etcd, *servers), folder), Stand(f"etcd://{etcd.ip}/job") as stand:
        etcd.start_etcd(folder)
        for host in servers:
            join(host, stand.address, 1)
        found = stand.run(collect(stand.client(size), stand.address, {h.ip: h for h in servers}))
    print(f"median {statistics.median(found):.3f} s, and at most {max(found):.3f} s")


@app.command()
def backup(size: int = 25_000_000):
    """A step with a backup, where each pair of hosts has a 1 Gbit/s link."""
    with bench(4, "1gbit") as ((_, etcd, *servers), folder), Stand("unused:1") as stand:
        etcd.start_etcd(folder)
        steps = {}
        for name, backups in {"alone": 0, "with a backup": 1}.items():
            stand.address = f"etcd://{etcd.ip}/{backups}"
            for host in servers[: 1 + backups]:
                join(host, stand.address, backups)
            steps[name] = stand.client(size).step
        stand.compare(f"{size:,} elements", steps, seconds=2, rounds=6)


@app.command()
def tls(size: int = 25_000_000):
    """A step with TLS, on a 1 Gbit/s link."""
    with bench(2, "1gbit") as ((_, host), folder), Stand(serve(host)) as stand:
        authority, ca, pem = trustme.CA(), folder / "ca.pem", folder / "server.pem"
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert(host.ip).private_key_and_cert_chain_pem.write_to_path(pem)
        steps = {"plain": stand.client(size).step}
        stand.address = serve(host, f"--tls-cert={pem}")
        steps["TLS"] = stand.client(size, tls=trusting(ca)).step
        stand.compare(f"{size:,} elements", steps, seconds=2, rounds=6)


@app.command()
def checkpoint(size: int = 2**27, saves: int = 5):
    """The longest step during a checkpoint. With its momentum, the default table is 1 GiB."""

    async def measure(client, address):
        async with aps.Client(np.zeros(1), address=address, table="saver") as saver:
            for _ in range(saves):
                usual = statistics.median(await steps_until(client, lambda t: sum(t) > 3))
                saving = asyncio.ensure_future(saver.checkpoint())
                times = await steps_until(client, lambda _, saving=saving: saving.done())
                print(
                    f"checkpoint {saving.result()} took {sum(times):.1f} s; its longest step was "
                    f"{max(times) / usual:.2f} x the median of {1e3 * usual:.0f} ms"
                )

    with (
        tempfile.TemporaryDirectory() as folder,
        aps.LocalCluster(checkpoint_dir=folder) as cluster,
        Stand(cluster.address) as stand,
    ):
        stand.run(measure(stand.client(size), cluster.address))


if __name__ == "__main__":
    app()
