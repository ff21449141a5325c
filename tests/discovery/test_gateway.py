"""Ways that people set etcd up, and things that others leave in it."""

import asyncio
import base64
import subprocess

import pytest
import trustme
from aiohttp import web

import aps
from aps.base.address import parse
from aps.discovery.gateway import Gateway
from aps.discovery.records import Node
from aps.discovery.registry import Registry
from tests.support.etcd import Etcd
from tests.support.jobs import eventually, free_port, zeros
from tests.support.tools import program

NODE = Node("a", "127.0.0.1:1", 1, 0)


def openssl(folder, *commands):
    for command in commands:
        words = [program("openssl", "openssl"), *command.split()]
        subprocess.run(words, cwd=folder, check=True, capture_output=True)


async def require_login(etcd):
    await etcd.ready()
    await etcd.call("auth/user/add", name="root", password="secret")
    await etcd.call("auth/user/grant", user="root", role="root")
    await etcd.call("auth/enable")


async def test_a_lease_outlives_a_jwt(family, tmp_path, monkeypatch):
    openssl(
        tmp_path, "genrsa -traditional -out jwt.key 2048", "rsa -in jwt.key -pubout -out jwt.pub"
    )
    keys = f"pub-key={tmp_path}/jwt.pub,priv-key={tmp_path}/jwt.key"
    etcd = Etcd(family, tmp_path, 1, f"--auth-token=jwt,{keys},sign-method=RS256,ttl=2s")
    await require_login(etcd)
    monkeypatch.setenv("ETCDCTL_USER", "root:secret")
    async with Registry(parse(etcd.address)) as registry:
        await eventually(lambda: registry.revision)
        lease = await registry.announce(NODE)
        for _ in range(6):
            await asyncio.sleep(0.5)
            assert await registry.renew(lease)


async def test_a_keep_alive_that_is_refused_as_newer_etcds_do_logs_in_again():
    async def answer(request):
        if request.path.endswith("authenticate"):
            return web.json_response({"token": "fresh"})
        if request.headers.get("Authorization") == "fresh":
            return web.json_response({"result": {"TTL": "4"}})
        return web.json_response({"error": {"code": 16, "message": "invalid token"}}, status=401)

    await (runner := web.ServerRunner(web.Server(answer))).setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    gateway = Gateway(parse(f"etcd://root:secret@127.0.0.1:{port}/job"))
    try:
        assert await gateway.call("lease/keepalive", {}) == {"result": {"TTL": "4"}}
    finally:
        await gateway.close()
        await runner.cleanup()


async def test_a_client_certificate_with_a_common_name(family, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    for name, options in ("plain", {}), ("named", {"common_name": "root"}):
        issued = authority.issue_cert("127.0.0.1", **options)
        issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / name)
    pem = tmp_path / "plain"
    tls = f"--cert-file={pem}", f"--key-file={pem}", f"--trusted-ca-file={ca}", "--client-cert-auth"
    etcd = Etcd(family, tmp_path, 1, *tls, scheme="https")
    monkeypatch.setenv("ETCDCTL_CACERT", str(ca))
    monkeypatch.setenv("ETCDCTL_CERT", str(pem))
    await require_login(etcd)
    monkeypatch.setenv("ETCDCTL_CERT", str(tmp_path / "named"))
    with pytest.raises(aps.AuthError, match=r"CommonName of client.*no common name.*ETCDCTL_USER"):
        await aps.Client(zeros(4), address=etcd.address).start()
    monkeypatch.delenv("ETCDCTL_CERT")
    with pytest.raises(aps.UnavailableError, match="set ETCDCTL_CERT"):
        await aps.Client(zeros(4), address=etcd.address, timeout=1).start()


async def test_an_etcd_with_its_gateway_off(family, tmp_path, serve):
    etcd = Etcd(family, tmp_path, 1, "--enable-grpc-gateway=false")
    with pytest.raises(aps.UnavailableError, match=r"says 4\d\d.*--enable-grpc-gateway"):
        await serve(join=parse(etcd.address))


async def test_a_ca_made_by_plain_openssl(family, tmp_path, monkeypatch):
    """It lacks extensions that Python asks for from 3.13, and etcdctl doesn't."""
    (tmp_path / "san").write_text("subjectAltName=IP:127.0.0.1\n")
    new = "-newkey rsa:2048 -nodes"
    openssl(
        tmp_path,
        f"req -x509 {new} -keyout ca.key -out ca.pem -subj /CN=ca",
        f"req {new} -keyout etcd.key -out etcd.csr -subj /CN=etcd",
        "x509 -req -in etcd.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile san -out etcd.pem",
    )
    tls = f"--cert-file={tmp_path}/etcd.pem", f"--key-file={tmp_path}/etcd.key"
    etcd = Etcd(family, tmp_path, 1, *tls, scheme="https")
    monkeypatch.setenv("ETCDCTL_CACERT", f"{tmp_path}/ca.pem")
    await etcd.ready()
    assert await etcd.keys() == []


async def test_a_ca_file_that_isnt_there_is_named_at_once(monkeypatch):
    monkeypatch.setenv("ETCDCTL_CACERT", "/no/such/file")
    with pytest.raises(aps.UsageError, match="ETCDCTL_CACERT"):
        await aps.Client(zeros(4), address="etcd://127.0.0.1:1/job", timeout=1000).start()


@pytest.mark.parametrize(
    "junk", [b"x" * 600_000, b"[" * 100_000, b'{"id": "a", "address": "nowhere"}'], ids=len
)
async def test_the_watch_goes_on_past_a_value_that_isnt_ours(etcd, junk):
    async with Registry(parse(etcd.address)) as watching:
        await eventually(lambda: watching.revision)
        key, value = (base64.b64encode(each).decode() for each in (b"/aps/job/servers/b", junk))
        await etcd.call("kv/put", key=key, value=value)
        await watching.announce(NODE)
        await eventually(lambda: watching.nodes == [NODE])


async def test_the_watch_lists_again_after_any_error(etcd, monkeypatch, caplog):
    watch, errors = Gateway.watch, [KeyError("odd")]

    def failing_once(gateway, request):
        if errors:
            raise errors.pop()
        return watch(gateway, request)

    await etcd.ready()
    monkeypatch.setattr(Gateway, "watch", failing_once)
    async with Registry(parse(etcd.address)) as watching:
        await eventually(lambda: not errors)
        await watching.announce(NODE)
        await eventually(lambda: watching.nodes == [NODE] and not watching.trouble)
    assert "KeyError('odd')" in caplog.text
