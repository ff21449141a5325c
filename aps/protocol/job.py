"""A job is one list of server instances, in one order. Clients and servers both hold to it."""

from collections.abc import Sequence

from aps.base.address import Address, is_loopback, parse_one
from aps.base.errors import EvictedError, MismatchError, UnavailableError, for_good
from aps.protocol.messages import ServerId


def require_same(job: Sequence[ServerId], listed: Sequence[ServerId]) -> None:
    """Raise unless a client's `listed` servers are those of `job`, or there is no job yet."""
    instances = [server.instance for server in job]
    if not job or instances == [server.instance for server in listed]:
        return
    if len(job) == len(listed):
        for ours, theirs in zip(job, listed, strict=True):
            if in_one_place(ours, theirs) and theirs.instance not in instances:
                raise restarted(theirs.address)
    raise mismatch(job, listed)


def in_one_place(old: ServerId, new: ServerId) -> bool:
    """Could the new be a restart of the old? Clients may spell one address in several ways."""
    return old.address == new.address or old.label == new.label != ""


def mismatch(job: Sequence[ServerId], listed: Sequence[ServerId]) -> MismatchError:
    return MismatchError(
        f"this job's servers are {','.join(server.address for server in job)}, but this client "
        f"lists {','.join(server.address for server in listed)}; give every client the same "
        "servers in the same order, or restart them all to begin another job"
    )


def restarted(server: object, *, saves: bool = False) -> UnavailableError:
    if saves:
        return UnavailableError(
            f"server {server} has restarted, so the writes since the job's last checkpoint are "
            "lost; the next call restores that checkpoint, and joins again",
            server=server,
        )
    return for_good(
        f"server {server} has restarted, and its shards are gone; "
        "restart the job's other servers too, and start the job again",
        server=server,
    )


def evicted(reason: str = "it was cut off or silent for too long") -> EvictedError:
    return EvictedError(
        f"the job ended this client's session, since {reason}. Writes that were under way may be "
        "partly applied; the next call joins again"
    )


def index_of(job: Sequence[ServerId], instance: int) -> int | None:
    return next((index for index, server in enumerate(job) if server.instance == instance), None)


def address_of(server: ServerId, lead: Address) -> Address:
    """Where to dial it, given where the lead answers. The job's list may have been made on the
    lead's machine, and then loopback means that machine.
    """
    address = parse_one(server.address)
    local = is_loopback(address.host) and not is_loopback(lead.host)
    return Address(lead.host, address.port) if local else address
