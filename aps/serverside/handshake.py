"""A server's end of a new connection, until it has said who it is and proved that."""

import hmac
import logging
import secrets
from collections.abc import Callable

from aps.base import limits
from aps.base.access import proof
from aps.base.errors import AuthError, ProtocolError, _SharingError
from aps.protocol.messages import Challenge, Hello, Message, Proof
from aps.transport.stream import Handler, Opener

log = logging.getLogger("aps")


class Handshake(Handler):
    """`on_hello(handshake, hello, proof)` has the server's own proof, for its welcome."""

    def __init__(
        self,
        opener: Opener,
        origin: str,
        token: str | None,
        on_hello: Callable[["Handshake", Hello, bytes], None],
        on_lost: Callable[["Handshake"], None],
    ) -> None:
        self.stream, self.origin = opener(self, limits.GREETING_BYTES), origin
        self._token, self._on_hello, self._on_lost = token, on_hello, on_lost
        self._challenged: tuple[Hello, bytes] | None = None  # with both nonces
        self._greeted = False
        self._age = 0.0
        self.stream.flush()  # the preamble: a client of another version learns ours from it

    def on_message(self, number: int, body: Message) -> None:
        if self._greeted:  # by a spare or a backup, which has nothing more to say
            super().on_message(number, body)
        elif self._challenged and self._token:
            hello, nonces = self._challenged
            expected = proof(self._token, "client", nonces)
            if not (isinstance(body, Proof) and hmac.compare_digest(body.digest, expected)):
                raise AuthError("the token is not this job's; use the servers' APS_TOKEN")
            self._greet(hello, proof(self._token, "server", nonces))
        elif isinstance(body, Hello) and self._token:
            self.stream.send(Challenge(nonce := secrets.token_bytes(16)))
            self._challenged = body, body.nonce + nonce
        elif isinstance(body, Hello):
            self._greet(body, b"")
        else:
            raise ProtocolError("it didn't begin with hello")

    def on_lost(self, error: Exception) -> None:
        note_breach(self.origin, error)
        self._on_lost(self)

    def tick(self, seconds: float) -> None:
        self._age += seconds
        if self._age > limits.GREETING_SECONDS:
            self.stream.fail(TimeoutError())

    def _greet(self, hello: Hello, ours: bytes) -> None:
        self._greeted = True
        self._on_hello(self, hello, ours)


def note_breach(origin: str, error: Exception) -> None:
    """Log why a connection was closed, if the other end was at fault and may not say so itself."""
    if isinstance(error, ProtocolError | AuthError) and not isinstance(error, _SharingError):
        log.warning("closed the connection from %s: %s", origin, error)
