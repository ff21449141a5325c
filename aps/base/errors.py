"""Every error that aps raises.

ApsError
├── UsageError        an option, argument or call that can't be right (a ValueError)
├── MismatchError     a shape, dtype, rule or server list differs from the job's (a ValueError)
├── NonFiniteError    NaN or infinity in something to be written
├── LimitError        past one of the limits in docs/reference/limits.md
├── AuthError         a wrong or missing token, or TLS that doesn't match
├── CheckpointError   a checkpoint can't be saved or restored
└── UnavailableError  a server or device can't be reached (a ConnectionError)
    ├── EvictedError  the job ended this client's session
    ├── StoppedError  the job's servers were stopped
    └── ProtocolError the other end doesn't speak this version of the protocol
"""

import contextlib
from collections.abc import Iterator


class ApsError(Exception):
    """The base of all aps errors.

    `server` ("HOST:PORT"), `table` and `tensor` say what the error is about. Each is a string, or
    None where it doesn't apply.
    """

    # A pickle from a release without these fields sets none of them.
    server: str | None = None
    table: str | None = None
    tensor: str | None = None

    def __init__(
        self,
        *args: object,
        server: object = None,
        table: str | None = None,
        tensor: str | None = None,
    ) -> None:
        super().__init__(*args)
        self.server = None if server is None else str(server)
        self.table, self.tensor = table, tensor


class UsageError(ApsError, ValueError):
    """An option, argument or call that can't be right, whatever the job's state."""


class MismatchError(ApsError, ValueError):
    """A shape, dtype, rule or server list differs from the one that is in use."""


class NonFiniteError(ApsError):
    """A gradient or a value holds NaN or infinity."""


class LimitError(ApsError):
    """A size or count is past one of the stated limits."""


class AuthError(ApsError):
    """A token is wrong or missing, or the two ends disagree about TLS."""


class CheckpointError(ApsError):
    """A checkpoint can't be saved or restored."""


class UnavailableError(ApsError, ConnectionError):
    """A server or a device can't be reached, or the job is over."""

    _passing = True  # so a later try may work


class EvictedError(UnavailableError):
    """The job ended this client's session. The client's next call opens a new one."""


class StoppedError(UnavailableError):
    """The job's servers were stopped."""

    _passing = False


class ProtocolError(UnavailableError):
    """The other end sent something that the protocol doesn't allow."""

    _passing = False


class _SharingError(ProtocolError):
    """A server can't map a client's memory. Only transport="shm" lets a user meet this."""


def for_good(text: str, *, server: object = None, table: str | None = None) -> UnavailableError:
    """One that no later try would mend."""
    error = UnavailableError(text, server=server, table=table)
    error._passing = False
    return error


def is_outage(error: BaseException | None) -> bool:
    """Might the job be there for a later try?"""
    return isinstance(error, UnavailableError) and error._passing


def fields(error: BaseException) -> dict[str, str | None]:
    """As keyword arguments, for an error that restates this one."""
    if not isinstance(error, ApsError):
        return {}
    return {"server": error.server, "table": error.table, "tensor": error.tensor}


def fill_in(error: ApsError, *, table: str | None = None, tensor: str | None = None) -> None:
    """Give an error the fields that the code which raised it didn't know."""
    error.table, error.tensor = error.table or table, error.tensor or tensor


@contextlib.contextmanager
def naming(*, table: str | None = None, tensor: str | None = None) -> Iterator[None]:
    """`fill_in` any error that is raised inside. It is too slow for a step."""
    try:
        yield
    except ApsError as error:
        fill_in(error, table=table, tensor=tensor)
        raise
