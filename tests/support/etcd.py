"""A real etcd on loopback, and jobs whose servers are processes that have joined it."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess

import aps
from aps.base.address import parse
from aps.base.processes import start_servers
from aps.discovery.gateway import Gateway
from aps.discovery.registry import Registry
from tests.support.jobs import eventually, free_port
from tests.support.tools import program

EVERYTHING = {"key": "AA==", "range_end": "AA=="}


class Etcd:
    def __init__(self, family, folder, members=1, *options, scheme="http"):
        self._family, self._folder, self._options, self._scheme = family, folder, options, scheme
        self._ports = [(free_port(), free_port()) for _ in range(members)]
        self.endpoints = ",".join(f"127.0.0.1:{port}" for port, _ in self._ports)
        self.address = f"etcd://{self.endpoints}/job"
        self.processes = [self.start(member) for member in range(members)]

    def start(self, member=0):
        peers = [f"http://127.0.0.1:{port}" for _, port in self._ports]
        clients = f"{self._scheme}://127.0.0.1:{self._ports[member][0]}"
        command = [
            program("etcd", "etcd-server"),
            f"--name=m{member}", f"--data-dir={self._folder}/m{member}",
            f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers[member]}", f"--initial-advertise-peer-urls={peers[member]}",
            f"--initial-cluster={','.join(f'm{n}={url}' for n, url in enumerate(peers))}",
            "--heartbeat-interval=50", "--election-timeout=500", *self._options,
        ]  # fmt: skip
        env = os.environ | {"ETCD_UNSUPPORTED_ARCH": "arm64"}
        return self._family.spawn(command, env=env, stderr=subprocess.DEVNULL)

    async def call(self, path, **body):
        gateway = Gateway(parse(self.address))
        try:
            return await gateway.call(path, body)
        finally:
            await gateway.close()

    async def ready(self):
        async def answers():
            with contextlib.suppress(aps.UnavailableError):
                return await self.call("kv/range", **EVERYTHING)

        await eventually(answers)

    async def keys(self):
        """Those that have no lease, for `go_back_to`."""
        found = (await self.call("kv/range", **EVERYTHING)).get("kvs", [])
        return [
            {"key": kv["key"], "value": kv.get("value", "")} for kv in found if "lease" not in kv
        ]

    async def go_back_to(self, keys, *, revision):
        """Have only these keys: as a new etcd, whose revision is "lower", or as this one."""
        if revision == "lower":
            self.processes[0].kill()
            self.processes[0].wait()
            shutil.rmtree(f"{self._folder}/m0")
            self.processes[0] = self.start()
            await self.ready()
        await self.call("kv/deleterange", **EVERYTHING)
        for key in keys:
            await self.call("kv/put", **key)


class Fleet:
    """`servers` has the processes by address."""

    def __init__(self, family, address, shards, backups):
        self.address, self.servers = address, {}
        self._family = family
        self._options = [f"--join={address}", f"--shards={shards}", f"--backups={backups}"]
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        self.registry = await self._stack.enter_async_context(Registry(parse(self.address)))
        return self

    async def __aexit__(self, *exception):
        for server in self.servers.values():
            server.kill()
        await self._stack.aclose()

    async def add(self, count=1, *options):
        each = [[*self._options, *options]] * count
        addresses = await asyncio.to_thread(start_servers, self._family, each)
        self.servers |= zip(addresses, self._family.children[-count:], strict=True)
        return addresses

    def primary(self, shard):
        return self.servers[self.registry.records[shard].primary.address]

    async def backup(self, shard):
        """Once it has one that is running."""

        def listed():
            backup = getattr(self.registry.records.get(shard), "backup", None)
            alive = backup and self.primary(shard).poll() is None
            return (
                alive
                and self.servers[backup.address].poll() is None
                and self.servers[backup.address]
            )

        return await eventually(listed)

    async def strike(self, shard, number=signal.SIGKILL):
        """Signal the primary, once it has a backup, and wait until that has taken over."""
        backup, primary = await self.backup(shard), self.primary(shard)
        primary.send_signal(number)
        await eventually(lambda: self.primary(shard) is backup)
        return primary
