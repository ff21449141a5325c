"""The simulator's etcd gives the real one's answers to the calls that aps makes."""

import base64
import contextlib
import random

import pytest

import aps
from aps.base.address import parse
from aps.discovery.gateway import Gateway
from tests.simulator.etcd import Keys


def text(word):
    return base64.b64encode(word.encode()).decode()


KEYS = [text(name) for name in ("/job/a", "/job/b", "/job/c", "/other")]
VALUES = [text(word) for word in ("one", "two")]
JOB = {"key": text("/job/"), "range_end": text("/job0")}


def a_call(draw, model, leases):
    key, value, lease = draw.choice(KEYS), draw.choice(VALUES), draw.choice(leases)
    revision = int(model.kvs.get(key, {}).get("mod_revision", 0)) + (draw.random() < 0.3)
    same = {"key": key, "result": "EQUAL"}
    tests = [
        same | {"target": "MOD", "mod_revision": revision},
        same | {"target": "VALUE", "value": value},
    ]
    first, second = draw.sample(KEYS, 2)
    changes = [
        {"request_put": {"key": first, "value": value}},
        {"request_delete_range": {"key": second}},
    ]
    some = slice(draw.choice([0, 1]), None)
    return draw.choice(
        [
            ("kv/range", JOB),
            ("kv/put", {"key": key, "value": value}),
            ("kv/put", {"key": key, "value": value, "lease": lease}),
            ("kv/txn", {"compare": tests[: draw.choice([1, 2])], "success": changes[some]}),
            ("lease/keepalive", {"ID": lease}),
            ("lease/revoke", {"ID": lease}),
        ]
    )


def entry(kv):
    return [kv.get(name) for name in ("key", "value", "mod_revision", "version", "lease")]


def gist(path, answer):
    """What aps reads of it."""
    if path == "lease/keepalive":
        return answer["result"].get("TTL")
    kvs = [entry(kv) for kv in answer.get("kvs", ())]
    return answer["header"]["revision"], answer.get("succeeded"), kvs


@pytest.fixture
async def gateway(etcd):
    await etcd.ready()
    yield (gateway := Gateway(parse(etcd.address)))
    await gateway.close()


async def test_calls_and_watches_match_the_real_etcds(gateway):
    draw, model, leases = random.Random(0), Keys(lambda: 0), []
    for step in range(400):
        if step % 10 == 0:
            leases = [*leases[-1:], model.call("lease/grant", {"TTL": 600})["ID"]]
            await gateway.call("lease/grant", {"TTL": 600, "ID": leases[-1]})
        path, body = a_call(draw, model, leases)
        try:
            expected = gist(path, model.call(path, body))
        except ValueError as error:
            with pytest.raises(aps.UnavailableError, match=str(error)):
                await gateway.call(path, body)
        else:
            assert gist(path, await gateway.call(path, body)) == expected, (path, body)

    expected, real = model.since(request := JOB | {"start_revision": 5}), []
    assert {event.get("type") for event in expected} == {None, "DELETE"}
    async with contextlib.aclosing(gateway.watch(request)) as events:
        while len(real) < len(expected):
            real.append(await anext(events))

    def ordered(events):  # the keys of one lease go in no particular order
        return sorted((e.get("type", ""), str(entry(e["kv"]))) for e in events)

    assert ordered(real) == ordered(expected)
    revisions = [[event["kv"]["mod_revision"] for event in each] for each in (real, expected)]
    assert revisions[0] == revisions[1]
