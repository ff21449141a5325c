"""Opening a connection to a server: connect, say hello, and try again until a deadline."""

import asyncio
import contextlib
import dataclasses
import hmac
import itertools
import logging
import os
import secrets
from typing import Self

from msgspec.structs import replace

from aps.base import limits
from aps.base.access import Access, proof
from aps.base.address import Address, Place
from aps.base.errors import ApsError, AuthError, ProtocolError, UnavailableError, _SharingError
from aps.base.loops import patience
from aps.base.machine import lack_of_descriptors
from aps.protocol.frames import PING, Header
from aps.protocol.job import restarted
from aps.protocol.messages import (
    OUTSIDE,
    Challenge,
    Hello,
    Message,
    Placed,
    Proof,
    Refusal,
    Welcome,
)
from aps.transport.connect import connect
from aps.transport.stream import Handler, Opener, Stream

log = logging.getLogger("aps")

ATTEMPT_SECONDS = 10.0  # a connection made during a partition may never recover
RETURN_SECONDS = 2.0  # for a server to answer where it was, when another has been given its place
QUICK_ATTEMPTS = 50  # for about a second, since a backup takes over sooner than that
PAUSES = 0.02, 0.25


async def dial(
    place: Place,
    access: Access,
    hello: Hello,
    handler: Handler,
    timeout: float,
    instance: int | None = None,
) -> tuple[Stream, Welcome]:
    """Return a stream that reports to `handler`. With `instance`, no other will do."""
    reason, shortage = "no answer", None
    with contextlib.suppress(TimeoutError):
        async with patience(timeout):
            for attempt in itertools.count() if timeout > 0 else ():
                try:
                    return await _attempt(place, access, hello, handler, instance)
                except _SharingError as error:
                    give_up_sharing(place, access, error)
                except ApsError:  # an answer, and trying again would get the same
                    raise
                except OSError as error:
                    shortage = lack_of_descriptors(error)
                    reason = _explain(error) or reason
                await asyncio.sleep(PAUSES[attempt > QUICK_ATTEMPTS])
    if shortage:
        raise UnavailableError(
            f"can't connect to server {place.now[0]}, since {shortage}", server=place.now[0]
        )
    raise UnavailableError(
        f"can't reach server {place.now[0]} ({reason}); check that `aps serve` is running there",
        server=place.now[0],
    )


def give_up_sharing(place: Place, access: Access, error: _SharingError) -> None:
    """Use TCP from now on, unless the user has asked for shared memory alone."""
    if access.transport != "auto":
        raise ProtocolError(
            f'{error}; use transport="auto" or "tcp"', server=error.server
        ) from None
    place.shares_memory = False
    log.warning("%s, so TCP is used instead", error)


def _explain(error: OSError) -> str:
    if error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return error.strerror or str(error)


async def greet(address: Address, access: Access) -> Welcome:
    """What a server says of itself. It is tried once."""
    greeting = await _Greeting.answered(address, access, Hello("replica"))
    greeting.stream.close()
    return greeting.welcome


async def _attempt(
    place: Place, access: Access, hello: Hello, handler: Handler, instance: int | None
) -> tuple[Stream, Welcome]:
    address, epoch = now = place.now
    access = access if place.shares_memory else dataclasses.replace(access, transport="tcp")
    async with patience(ATTEMPT_SECONDS, lambda: place.now != now):
        greeting = await _Greeting.answered(address, access, hello)
        welcome = greeting.welcome
        try:
            if hello.role != "feed" and (welcome.standby or welcome.epoch < epoch):
                raise ConnectionRefusedError("it is a backup or a spare; use the etcd:// address")
            if instance is None and not place.is_served_by(welcome.instance):
                raise ConnectionRefusedError("it no longer has the shard that etcd gives it")
            if hello.role == "data" and welcome.generation != hello.generation:
                raise ConnectionRefusedError("the job has moved")
            if welcome.generation == OUTSIDE and instance not in (None, welcome.instance):
                raise ConnectionRefusedError("it has restarted")  # the lead says what follows
            if instance in (None, welcome.instance) and greeting.error:
                raise greeting.error
        except BaseException:
            greeting.stream.close()
            raise
    if instance is not None and instance != welcome.instance:
        greeting.stream.close()
        # An etcd that has lost its keys may name an empty server, while the full one is alive.
        if (before := place.reached.get(instance, address)) != address:
            try:
                async with patience(RETURN_SECONDS):
                    return await _attempt(Place(before), access, hello, handler, instance)
            except OSError as error:
                if isinstance(error, TimeoutError):  # it may be frozen, so try again
                    raise
        raise restarted(address, saves=welcome.saves)
    place.reached[welcome.instance] = address
    greeting.stream.hand_to(handler)
    return greeting.stream, welcome


class _Greeting(Handler):
    """Waits for the welcome, and adds to it any move that is announced right behind it.

    Other notices are repeated with each heartbeat.
    """

    welcome: Welcome

    def __init__(self, opener: Opener, address: Address, token: str | None, hello: Hello) -> None:
        self.stream = opener(self, limits.MESSAGE_BYTES)
        self._address, self._token = address, token
        self._nonces = secrets.token_bytes(16)  # ours, and then the server's
        self._answered = asyncio.Event()
        self._welcome: Welcome | None = None
        self.error: Exception | None = None
        self.stream.send(replace(hello, nonce=self._nonces))

    @classmethod
    async def answered(cls, address: Address, access: Access, hello: Hello) -> Self:
        greeting = cls(await connect(address, access), address, access.token, hello)
        try:
            greeting.welcome = await greeting._checked_welcome()
        except BaseException:
            greeting.stream.close()
            raise
        return greeting

    async def _checked_welcome(self) -> Welcome:
        await self._answered.wait()
        if not (welcome := self._welcome):
            raise self.error or ConnectionResetError()
        token = self._token
        if token and not hmac.compare_digest(welcome.proof, proof(token, "server", self._nonces)):
            raise AuthError(
                f"server {self._address} doesn't have this client's token; "
                "start it with the same APS_TOKEN, or unset that here",
                server=self._address,
            )
        return welcome

    def on_message(self, number: int, body: Message) -> None:
        if isinstance(body, Challenge) and self._token:
            self._nonces += body.nonce
            return self.stream.send(Proof(proof(self._token, "client", self._nonces)))
        if isinstance(body, Challenge):
            text = f"server {self._address} asks for its job's token; set APS_TOKEN, or pass token="
            self.error = AuthError(text, server=self._address)
        elif isinstance(body, Welcome):
            self._welcome = body
        elif isinstance(body, Placed) and self._welcome:
            self._welcome = replace(self._welcome, placed=body)
        elif isinstance(body, Refusal):
            self.error = body.error(self._address)
        return self._answered.set()

    def on_frame(self, header: Header) -> None:
        if header[0] != PING:
            super().on_frame(header)

    def on_lost(self, error: Exception) -> None:
        if isinstance(error, ApsError):
            error = type(error)(
                f"{self._address} is no server for this aps: {error}", server=self._address
            )
        self.error = self.error or error
        self._answered.set()
