"""What lets a process into a job: a shared token, and TLS. See docs/how-to/security.md."""

import contextlib
import fcntl
import hashlib
import hmac
import os
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from aps.base.address import Etcd, Where, is_loopback
from aps.base.errors import UsageError


@dataclass(frozen=True)
class Access:
    """How to dial a job's servers."""

    token: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None
    transport: str = "tcp"  # only a client's data connections have another

    @classmethod
    def of(cls, where: Where | None, token: object = None, tls: object = None) -> "Access":
        """What was given, or else what the environment or a launcher of this user's says."""
        if not isinstance(token, str | None):
            raise UsageError(f"token must be a string, not a {type(token).__name__}")
        if not isinstance(tls, ssl.SSLContext | None):
            raise UsageError(
                f"tls must be an ssl.SSLContext, not {tls!r}; or name a CA file in APS_TLS_CA"
            )
        if not tls and (authority := os.environ.get("APS_TLS_CA", "").strip()):
            tls = trusting(Path(authority))
        token = (os.environ.get("APS_TOKEN", "") if token is None else token).strip()
        return cls(token or (_shared_token(where) if where else None), tls)


def proof(token: str, speaker: str, nonces: bytes = b"") -> bytes:
    """Shows that the speaker has the token. It is no use to another, or with other nonces."""
    return hmac.digest(os.fsencode(token), speaker.encode() + nonces, "sha256")


def dashboard_key(token: str) -> str:
    """It opens the page, and nothing else, so a link can carry it."""
    return proof(token, "dashboard").hex()[:32]


def trusting(authority: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a server's own certificate will do
    try:
        context.load_verify_locations(authority.expanduser())
    except OSError as error:
        text = f"can't trust {authority}: {error.strerror}; name a PEM file in APS_TLS_CA"
        raise UsageError(text) from None
    return context


def presenting(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if not certificate:
        if key:
            raise UsageError("--tls-key needs --tls-cert too")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0  # no client resumes
    try:
        context.load_cert_chain(certificate.expanduser(), key and key.expanduser(), password="")
    except OSError as error:
        raise UsageError(
            f"can't use the certificate {certificate}: {error.strerror}; give --tls-cert a PEM "
            "certificate, and --tls-key its key without a passphrase"
        ) from None
    return context


@contextlib.contextmanager
def sharing(token: str, where: Where) -> Iterator[Path | None]:
    """Let this user's other programs on this machine into the job, while this one lives.

    Yields the file that has the token.
    """
    shared = None
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # with no home, they need APS_TOKEN
            (path := _token_file(where)).parent.mkdir(0o700, parents=True, exist_ok=True)
            file = stack.enter_context(os.fdopen(os.open(path, os.O_CREAT | os.O_RDWR, 0o600), "w"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(path.unlink, missing_ok=True)
            file.truncate()
            print(token, file=file, flush=True)
            shared = path
        yield shared


def _shared_token(where: Where) -> str | None:
    with contextlib.suppress(OSError), _token_file(where).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:  # so its launcher is still running
            return file.read().strip()
    return None


def _token_file(where: Where) -> Path:
    if isinstance(where, Etcd):
        name = hashlib.sha256(str(where).encode()).hexdigest()
    elif is_loopback(where[0].host):
        name = str(where[0].port)
    else:
        name = str(where[0])
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "aps", "tokens", name)
