"""Tokens and TLS: between clients and servers, between servers, and on the dashboard."""

import asyncio
import os
import re
import socket
import ssl
import subprocess
import sys

import aiohttp
import pytest

import aps
from aps.base.access import Access, dashboard_key, presenting, proof, trusting
from aps.base.address import Address, parse
from aps.base.processes import python
from aps.protocol import frames
from aps.protocol import messages as m
from aps.server import Server
from aps.serverside import advertising
from tests.support.browser import dashboard_process
from tests.support.children import server_process
from tests.support.jobs import BLOCK, ones, zeros
from tests.support.wire import wire

TOKEN = "correct horse é"
ADD = {"optimizer": aps.Add()}


@pytest.mark.parametrize(
    ("theirs", "ours", "complaint"),
    [
        (TOKEN, None, "set APS_TOKEN"),
        (TOKEN, "guess", "not this job's"),
        (None, TOKEN, "doesn't have"),
    ],
)
async def test_a_wrong_or_missing_token_is_refused_before_anything_is_made(
    serve, theirs, ours, complaint
):
    job = await serve(2, access=Access(theirs))
    with pytest.raises(aps.AuthError, match=complaint):
        await job.join(zeros(4), token=ours)
    assert not any(server.roles.primary.job or server.store.sessions for server in job.servers)


async def test_the_token_never_crosses_the_wire(serve, proxy, monkeypatch):
    job, seen, read = await serve(2, access=Access(TOKEN)), bytearray(), asyncio.StreamReader.read

    async def overhear(reader, count):
        seen.extend(data := await read(reader, count))
        return data

    monkeypatch.setattr(asyncio.StreamReader, "read", overhear)
    monkeypatch.setenv("APS_TOKEN", f" {TOKEN}\n")  # as it comes out of a file
    address = [(await proxy(each)).address for each in job.addresses]
    await (await job.join(param := zeros(4), ones(4), address=address, **ADD)).step()
    assert (param == 1).all()
    assert b"Challenge" in seen
    assert b"horse" not in seen


async def test_a_proof_is_good_for_one_connection(serve):
    job = await serve(access=Access(TOKEN))
    async with wire(job.address) as first, wire(job.address) as second, wire(job.address) as third:
        challenges = [await each.greet("control", 1) for each in (first, second, third)]
        earned = m.Proof(proof(TOKEN, "client", challenges[0].nonce))
        assert isinstance(await first.ask(earned, 0), m.Welcome)
        assert (await second.ask(earned, 0)).kind == "AuthError"
        assert (await third.ask(m.Stop())).kind == "AuthError"


async def test_an_unproven_caller_gets_no_large_buffer(serve):
    async with wire((await serve(access=Access(TOKEN))).address) as caller:
        await caller.greet("control", 1)
        caller.send(frames.pack(frames.MESSAGE, 0, 0, 0, 0, 2**20, 0))
        assert "the limit is 4,096" in (await caller.receive()).text


async def test_tls_carries_large_steps_through_broken_connections(serve, proxy, pems):
    trust = trusting(pems[0])
    job = await serve(2, access=Access(TOKEN, trust), certificate=presenting(pems[1], None))
    cutter = await proxy(job.addresses[1], lifetime=lambda: 7_000_000)
    param, address = zeros(40 * BLOCK + 3), [job.addresses[0], cutter.address]
    ps = await job.join(param, ones(param.size), address=address, token=TOKEN, tls=trust, **ADD)
    for _ in range(3):
        await ps.step()
    assert (param == 3).all()
    assert cutter.cuts > 2


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("plain client", "only TLS"), ("plain server", "--tls-cert"), ("stranger", "not trusted"),
     ("other name", "not trusted.*localhost")],
)  # fmt: skip
async def test_tls_that_does_not_match_says_how(serve, pems, fault, complaint):
    job = await serve(certificate=None if fault == "plain server" else presenting(pems[1], None))
    tls = {"plain client": None, "stranger": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
    address = (
        job.address.replace("127.0.0.1", "localhost") if fault == "other name" else job.address
    )
    with pytest.raises(aps.AuthError, match=complaint):
        await job.join(zeros(4), address=address, tls=tls.get(fault, trusting(pems[0])))


async def test_the_dashboard_needs_the_key_and_speaks_tls(family, pems, monkeypatch):
    monkeypatch.setenv("APS_TOKEN", TOKEN)
    monkeypatch.setenv("APS_TLS_CA", str(pems[0]))
    _, address = await server_process(family, f"--tls-cert={pems[1]}")
    _, link = await dashboard_process(family, address, f"--tls-cert={pems[1]}")
    root, key = re.fullmatch(r"(https://[\d.:]+/)(\w+)/", link).groups()
    assert key == dashboard_key(TOKEN)
    async with aiohttp.ClientSession() as http:
        for url, bearer, status in [
            (link, "", 200), (root, key, 200), (root, "", 401), (root, "guess", 401),
            (f"{root}{'0' * 32}/", "", 401),
        ]:  # fmt: skip
            for route in "", "metrics", "report.html", "api/status":
                headers = {"Authorization": f"Bearer {bearer}"}
                async with http.get(url + route, headers=headers, ssl=trusting(pems[0])) as answer:
                    assert (answer.status, key in (text := await answer.text())) == (status, False)
            assert ('"state":"up"' in text) == (status == 200)
    with pytest.raises(aps.AuthError):  # the link opens nothing else
        await aps.Client(zeros(4), address=address, token=key).start()


def test_run_makes_a_token_and_shares_it_only_with_its_user(family, pems):
    worker = (
        "import aps, numpy, os, signal\n"
        "aps.blocking.Client(numpy.zeros(4)).start()\n"
        "print(os.environ['APS_ADDRESS']); signal.pause()"
    )
    command = python(
        "aps", "run", "--servers=2", f"--tls-cert={pems[1]}", sys.executable, "-c", worker
    )
    launcher = family.spawn(command, stdout=subprocess.PIPE, text=True)
    status = python("aps", "status", launcher.stdout.readline().split()[1])
    env = os.environ | {"APS_TLS_CA": str(pems[0])}
    assert "1 worker" in subprocess.check_output(status, env=env, text=True)
    folder = pems[0].parent.parent / "cache/aps/tokens"
    assert [file.stat().st_mode & 0o77 for file in folder.iterdir()] == [0, 0]
    stranger = subprocess.run(status, env=env | {"XDG_CACHE_HOME": "/none"}, capture_output=True)
    assert b"set APS_TOKEN" in stranger.stderr
    launcher.terminate()
    launcher.wait()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("command", ["serve", "dashboard 127.0.0.1:1"])
@pytest.mark.parametrize("token", ["", TOKEN])
def test_listening_beyond_loopback_takes_a_token(family, alone, command, token):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [*alone, *python("aps", *command.split(), "--host=0.0.0.0")]
    line = family.spawn(command, env=os.environ | {"APS_TOKEN": token}, **pipes).stdout.readline()
    assert ("--insecure" in line, bool(re.match("serving on|dashboard at", line))) == (
        not token,
        bool(token),
    )


@pytest.mark.parametrize(
    ("host", "bound", "etcd", "expected"),
    [
        ("0.0.0.0", "0.0.0.0", None, None),
        ("0.0.0.0", "0.0.0.0", "10.0.0.9", "10.0.0.5:7"),
        ("0.0.0.0", "0.0.0.0", "127.0.0.1", "10.0.0.5:7"),
        ("myhost", "127.0.1.1", None, None),
        ("myhost", "127.0.1.1", "10.0.0.9", aps.UsageError),
        ("myhost", "10.0.0.5", "10.0.0.9", "myhost:7"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1", "127.0.0.1:7"),
    ],
)
def test_no_address_is_advertised_that_other_hosts_cannot_dial(
    monkeypatch, host, bound, etcd, expected
):
    monkeypatch.setattr(
        advertising, "source_toward", lambda to="far": to if to[:3] == "127" else "10.0.0.5"
    )
    arguments = host, Address(bound, 7), None, etcd and parse(f"etcd://{etcd}/job")
    if expected is aps.UsageError:
        with pytest.raises(expected, match=r"127\.0\.1\.1 here"):
            advertising.public_address(*arguments)
    else:
        assert str(advertising.public_address(*arguments)) == str(expected)


async def test_a_silent_tls_caller_is_dropped(pems, monkeypatch):
    monkeypatch.setattr("aps.base.limits.GREETING_SECONDS", 0.1)
    async with Server(certificate=presenting(pems[1], None)) as server:
        with socket.create_connection(server.address) as sock:
            assert await asyncio.to_thread(sock.recv, 1) == b""
