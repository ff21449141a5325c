"""etcd's JSON gateway. TLS and passwords come from the variables that etcdctl reads."""

import asyncio
import contextlib
import json
import os
import ssl
from collections import deque
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from aps.base.address import Etcd
from aps.base.errors import AuthError, UnavailableError, UsageError

CALL = aiohttp.ClientTimeout(total=2)
WATCH = aiohttp.ClientTimeout(connect=2, sock_read=10)  # a quiet stream may be a dead one
UNAUTHENTICATED, DENIED = 16, 7  # gRPC's codes
FAILURES = aiohttp.ClientError, HttpProcessingError, TimeoutError, ValueError
NO_GATEWAY = 404, 415  # what etcd answers with that off, by its version

Json = dict[str, Any]


class SetupError(UnavailableError):
    """Something answers there, but waiting won't make it an etcd that aps can use."""


class Gateway:
    """Calls and watches on one etcd cluster, for the `Registry`. It knows nothing of aps's keys.

    It keeps to one endpoint until a call there fails, and logs in whenever etcd refuses it.
    """

    def __init__(self, where: Etcd) -> None:
        self._where, self._endpoints = where, deque(where.endpoints)
        secure = where.secure or "ETCDCTL_CACERT" in os.environ
        self._scheme, self._tls = "http" + "s" * secure, _context() if secure else None
        user, _, password = os.environ.get("ETCDCTL_USER", "").partition(":")
        self._login = where.login or (user, password or os.environ.get("ETCDCTL_PASSWORD", ""))
        # A member that is cut off from the others then ends its watches, instead of going quiet.
        self._headers = {"Grpc-Metadata-Hasleader": "true"}
        self._http = aiohttp.ClientSession()

    async def close(self) -> None:
        await self._http.close()
        await asyncio.sleep(0.25 if self._tls else 0)  # aiohttp doesn't wait for TLS to say goodbye

    async def call(self, path: str, body: Json) -> Json:
        """Try each endpoint once. A call that raises may still take effect."""
        failure: Exception = TimeoutError()
        for _ in self._endpoints.copy():
            endpoint = self._endpoints[0]
            try:
                return await self._call(path, body)
            except aiohttp.ClientConnectorCertificateError as error:
                raise AuthError(
                    f"the certificate of etcd at {endpoint} is not trusted "
                    f"({error.certificate_error}); name its CA in ETCDCTL_CACERT"
                ) from None
            except (*FAILURES, SetupError) as error:
                failure = error
                if self._endpoints[0] == endpoint:
                    self._endpoints.rotate(-1)
        if isinstance(failure, SetupError):
            raise failure
        reason = str(getattr(failure, "strerror", None) or failure) or "no answer"
        for_tls = "if it asks clients for a certificate, set ETCDCTL_CERT and ETCDCTL_KEY"
        raise UnavailableError(
            f"can't reach {self._where} ({reason}); check that etcd is running, and "
            f"{for_tls if self._tls else 'for TLS set ETCDCTL_CACERT'}"
        )

    async def watch(self, request: Json) -> AsyncGenerator[Json, None]:
        """Yield events, until the stream breaks, falls quiet or is cancelled by etcd."""
        with contextlib.suppress(*FAILURES):
            async with self._post("watch", {"create_request": request}, WATCH) as response:
                async for line in response.content:
                    result = json.loads(line).get("result")
                    if not result or result.get("canceled"):
                        return
                    for event in result.get("events", ()):
                        yield event

    async def _call(self, path: str, body: Json) -> Json:
        answer = await self._ask(path, body)
        if _refused(answer) and self._login[0]:  # the first call, or its token has expired
            self._headers.pop("Authorization", None)
            name, password = self._login
            answer = await self._ask("auth/authenticate", {"name": name, "password": password})
            if "token" in answer:
                self._headers["Authorization"] = answer["token"]
                answer = await self._ask(path, body)
        if _refused(answer):
            raise AuthError(
                f"{self._where} says {_complaint(answer)!r}; set ETCDCTL_USER=NAME:PASSWORD for a "
                "user who may read and write /aps/"
            )
        if complaint := _complaint(answer):
            raise ValueError(complaint)
        return answer

    async def _ask(self, path: str, body: Json) -> Json:
        async with self._post(path, body, CALL) as response:
            text = await response.read()
        try:
            return msgspec.json.decode(text, type=Json)
        except ValueError:
            said = f"{response.status} {text[:200].decode(errors='replace').strip()!r}"
        if "CommonName" in said:
            raise AuthError(
                f"{self._where} says {said}; with auth on, its gateway takes only a client "
                "certificate that has no common name, and a user in ETCDCTL_USER=NAME:PASSWORD"
            )
        if response.status in NO_GATEWAY:
            raise SetupError(
                f"{self._where} says {said}; name etcd's client port, and start etcd with "
                "--enable-grpc-gateway, which a configuration file leaves off by default"
            )
        raise ValueError(f"it doesn't answer as etcd's client port does, but says {said}")

    def _post(self, path: str, body: Json, timeout: aiohttp.ClientTimeout) -> Any:
        url, tls = f"{self._scheme}://{self._endpoints[0]}/v3/{path}", self._tls
        return self._http.post(
            url,
            json=body,
            headers=self._headers,
            timeout=timeout,
            ssl=tls or True,
            allow_redirects=False,
        )


def _status(answer: Json) -> Json:
    """A streamed call, such as a keep-alive, has its failure one level down."""
    return inner if isinstance(inner := answer.get("error"), dict) else answer


def _complaint(answer: Json) -> str:
    status = _status(answer)
    return str(status.get("message") or answer.get("error") or "")


def _refused(answer: Json) -> bool:
    words = "user name is empty", "authentication failed", "revision of auth store"
    codes = {_status(answer).get(name) for name in ("code", "grpc_code")}
    return bool(codes & {UNAUTHENTICATED, DENIED}) or any(w in _complaint(answer) for w in words)


def _context() -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=os.environ.get("ETCDCTL_CACERT"))
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # on from Python 3.13, unlike in etcdctl
        if certificate := os.environ.get("ETCDCTL_CERT"):
            context.load_cert_chain(certificate, os.environ.get("ETCDCTL_KEY"))
    except OSError as error:
        raise UsageError(
            f"can't use ETCDCTL_CACERT, _CERT or _KEY: {error.strerror}; name PEM files"
        ) from None
    return context
