"""etcd, as far as aps uses it. `test_etcd_contract.py` holds it to the real one's answers."""

import asyncio
import base64
import copy
import itertools
from functools import partial

from aps.base.errors import UnavailableError
from tests.simulator.network import settle

HOST = "etcd"
CALL_SECONDS, QUIET_SECONDS = 2.0, 10.0  # as the gateway has them


def in_range(request, key):
    start, key = base64.b64decode(request["key"]), base64.b64decode(key)
    if "range_end" not in request:
        return key == start
    return start <= key and (
        request["range_end"] == "AA==" or key < base64.b64decode(request["range_end"])
    )


class Keys:
    """The data, with the JSON gateway's requests and answers."""

    def __init__(self, now, first_lease=1):
        self.revision, self.kvs, self.events = 1, {}, []
        self.leases = {}  # by id: its TTL, and when it runs out
        self._now, self._lease_ids = now, itertools.count(first_lease)

    def call(self, path, body):
        self.expire()
        answer = getattr(self, "_" + path.replace("/", "_"))(body)
        return {"header": {"revision": str(self.revision)}} | answer

    def since(self, request):
        """The events that a watch has coming."""
        return [
            event
            for event in self.events
            if int(event["kv"]["mod_revision"]) >= request["start_revision"]
            and in_range(request, event["kv"]["key"])
        ]

    def expire(self):
        for lease in [lease for lease, (_, end) in self.leases.items() if end <= self._now()]:
            self._lease_revoke({"ID": lease})

    def renew_all(self):
        """As a new leader does."""
        self.leases = {lease: (ttl, self._now() + ttl) for lease, (ttl, _) in self.leases.items()}

    def _kv_range(self, body):
        keys = sorted((key for key in self.kvs if in_range(body, key)), key=base64.b64decode)
        return {"kvs": [self.kvs[key] for key in keys]} if keys else {}

    def _kv_put(self, body):
        if "lease" in body and body["lease"] not in self.leases:
            raise ValueError("etcdserver: requested lease not found")
        return self._change([{"request_put": body}])

    def _kv_deleterange(self, body):
        return self._change([{"request_delete_range": body}])

    def _kv_txn(self, body):
        if not all(map(self._holds, body["compare"])):
            return {}
        return self._change(body["success"]) | {"succeeded": True}

    def _lease_grant(self, body):
        self.leases[lease := str(next(self._lease_ids))] = body["TTL"], self._now() + body["TTL"]
        return {"ID": lease}

    def _lease_keepalive(self, body):
        if body["ID"] not in self.leases:
            return {"result": {}}
        ttl, _ = self.leases[body["ID"]]
        self.leases[body["ID"]] = ttl, self._now() + ttl
        return {"result": {"TTL": str(ttl)}}

    def _lease_revoke(self, body):
        if not self.leases.pop(body["ID"], None):
            raise ValueError("etcdserver: requested lease not found")
        held = [key for key, kv in self.kvs.items() if kv.get("lease") == body["ID"]]
        return self._change([{"request_delete_range": {"key": key}} for key in held])

    def _holds(self, test):
        kv = self.kvs.get(test["key"])
        if test["target"] == "VALUE":
            return bool(kv) and kv.get("value", "") == test["value"]
        return int(kv["mod_revision"] if kv else 0) == test["mod_revision"]

    def _change(self, operations):
        revision, before = str(self.revision + 1), len(self.events)
        for operation in operations:
            if put := operation.get("request_put"):
                version = int(self.kvs.get(put["key"], {}).get("version", 0)) + 1
                kv = {name: value for name, value in put.items() if value}
                self.kvs[put["key"]] = kv = kv | {"mod_revision": revision, "version": str(version)}
                self.events.append({"kv": kv})
                continue
            for key in [
                key for key in self.kvs if in_range(operation["request_delete_range"], key)
            ]:
                del self.kvs[key]
                self.events.append({"type": "DELETE", "kv": {"key": key, "mod_revision": revision}})
        self.revision += len(self.events) > before
        return {}


class Etcd:
    """The server. While it is `stalled`, it answers nothing and no lease runs out."""

    def __init__(self, scheduler, network):
        self.keys, self.stalled = Keys(lambda: scheduler.now), 0
        self.watches = {}  # by what delivers each: its request
        self._scheduler, self._network, self._lives = scheduler, network, itertools.count(1)
        self._sweep()

    def save(self):
        return copy.copy(self.keys.kvs), dict(self.keys.leases), self.keys.revision

    def come_back(self, saved=None, *, bump=False):
        """Empty, or as it was when `saved`. With `bump`, its revision doesn't go back."""
        old, self.keys = self.keys, Keys(self.keys._now, 10**6 * next(self._lives))
        if saved:
            self.keys.kvs, self.keys.leases, self.keys.revision = map(copy.copy, saved)
            self.keys.renew_all()
        self.keys.revision += old.revision * bump
        watches, self.watches = self.watches, {}
        for deliver in watches:
            deliver(None)

    def call(self, path, body):
        try:
            return self.keys.call(path, body)
        except ValueError as error:
            return error
        finally:
            self.notify()

    def notify(self):
        for deliver, request in self.watches.items():
            if request["start_revision"] <= self.keys.revision:
                events = self.keys.since(request)
                request["start_revision"] = self.keys.revision + 1
                deliver(events)

    def _sweep(self):
        if self.stalled:
            self.keys.renew_all()
        self.keys.expire()
        self.notify()
        self._scheduler.after(0.5, self._sweep)


class Gateway:
    """Stands in for `aps.discovery.gateway.Gateway`, in one process."""

    def __init__(self, etcd, network, host, where):
        self._etcd, self._network, self._host, self._where = etcd, network, host, where

    async def close(self):
        pass

    async def call(self, path, body):
        """A request that is held up may take effect after its caller has given up."""
        answer, network = (loop := asyncio.get_running_loop()).create_future(), self._network

        def arrive():
            if self._etcd.stalled:
                return network.scheduler.after(0.3, arrive)
            result = self._etcd.call(path, body)
            return network.send(HOST, self._host, partial(settle, answer, result), CALL_SECONDS)

        network.send(self._host, HOST, arrive, 2 * CALL_SECONDS)
        timer = loop.call_later(CALL_SECONDS, settle, answer, TimeoutError("no answer"))
        result = await answer
        timer.cancel()
        if isinstance(result, Exception):
            raise UnavailableError(f"can't reach {self._where} ({result})")
        return result

    async def watch(self, request):
        batches, sent, network = asyncio.Queue(), [], self._network

        def deliver(events):  # whichever packet comes first brings the oldest batch
            sent.append(events)
            network.send(HOST, self._host, lambda: batches.put_nowait(sent.pop(0)), QUIET_SECONDS)

        self._etcd.watches[deliver] = dict(request)
        self._etcd.notify()
        try:
            while True:
                async with asyncio.timeout(QUIET_SECONDS):
                    events = await batches.get()
                if events is None:
                    return
                for event in events:
                    yield event
        except TimeoutError:
            return
        finally:
            self._etcd.watches.pop(deliver, None)
