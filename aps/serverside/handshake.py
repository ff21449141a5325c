"""A server's end of a connection that carries no blocks: a new one, or one for control."""

import hmac
import secrets
from collections.abc import Callable

from aps.base import limits
from aps.base.access import proof
from aps.base.errors import AuthError, ProtocolError
from aps.protocol.messages import Challenge, Hello, Message, Proof
from aps.transport.stream import Handler, Opener


class Caller(Handler):
    def __init__(
        self,
        opener: Opener,
        origin: str,
        token: str | None,
        on_hello: Callable[["Caller", Hello], None],
        on_message: Callable[["Caller", Hello, int, Message], None],
        on_lost: Callable[["Caller", Exception], None],
    ) -> None:
        self.stream = opener(self, limits.GREETING_BYTES)
        self.origin = origin
        self.hello: Hello | None = None  # once it has proved itself
        self.proof = b""  # ours, for the welcome
        self._token = token
        self._challenged: tuple[Hello, bytes] | None = None  # with both nonces
        self._on_hello, self._on_message, self._on_lost = on_hello, on_message, on_lost
        self._silence = 0.0
        self.stream.flush()  # the preamble: a client of another version learns ours from it

    def on_message(self, number: int, body: Message) -> None:
        if self.hello:
            self._on_message(self, self.hello, number, body)
        elif self._challenged and self._token:
            hello, nonces = self._challenged
            expected = proof(self._token, "client", nonces)
            if not (isinstance(body, Proof) and hmac.compare_digest(body.digest, expected)):
                raise AuthError("the token is not this job's; use the servers' APS_TOKEN")
            self.hello, self.proof = hello, proof(self._token, "server", nonces)
            self._on_hello(self, hello)
        elif isinstance(body, Hello) and self._token:
            self.stream.send(Challenge(nonce := secrets.token_bytes(16)))
            self._challenged = body, body.nonce + nonce
        elif isinstance(body, Hello):
            self.hello = body
            self._on_hello(self, body)
        else:
            raise ProtocolError("it didn't begin with hello")

    def on_lost(self, error: Exception) -> None:
        self._on_lost(self, error)

    def tick(self, seconds: float, patience: float) -> None:
        """Close the connection if it never says hello, or later falls silent for too long."""
        self._silence = 0.0 if self.hello and self.stream.heard else self._silence + seconds
        self.stream.heard = False
        if self._silence > limits.GREETING_SECONDS + (patience if self.hello else 0):
            self.stream.fail(TimeoutError())
