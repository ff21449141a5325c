"""The lead's checks of the network: that it can dial each newcomer, and what each link carries."""

from collections.abc import Callable

from msgspec.structs import replace

from aps.base.errors import ApsError
from aps.base.loops import everyone
from aps.protocol import messages as m
from aps.serverside.contacts import Contacts
from aps.serverside.moves.pool import Candidate, Pool

UNREACHABLE = (
    "the job's servers can't dial it ({error}). If it is behind NAT or a firewall, open a port and "
    "give --port and --advertise; this machine's workers train all the same"
)


async def dial_newcomers(pool: Pool, contacts: Callable[[], Contacts]) -> None:
    async def dial(newcomer: Candidate) -> None:
        try:
            with contacts() as servers:
                await servers.greet(newcomer.server)
            newcomer.dialled, newcomer.why = True, ""
        except ApsError as error:
            cause, _, _ = str(error).partition(";")  # its advice is for a client
            newcomer.set_aside(UNREACHABLE.format(error=cause))

    await everyone(dial(each) for each in pool.outsiders() if each.is_due() and not each.dialled)


async def measure(pool: Pool, outsiders: list[Candidate], contacts: Callable[[], Contacts]) -> None:
    """Of the job's servers and these, one at a time, so that each has the others' links to itself.

    It gives way to a drain.
    """
    known = [*pool.members(), *((each.server, each) for each in outsiders)]
    present = [(server, each) for server, each in known if each and each.present]
    if not links_matter([each for _, each in present]):
        return
    for server, candidate in reversed(present):
        link, machine = candidate.vitals.link, candidate.vitals.machine
        peers = tuple(peer for peer, each in present if each.vitals.machine != machine)
        if (link.doubtful or not link.rate) and candidate.is_due() and not pool.leavers():
            try:
                with contacts() as servers:
                    measured = await servers.ask(server, m.Measure(peers), m.Measured)
                candidate.vitals = replace(candidate.vitals, link=measured.link)
            except ApsError as error:
                candidate.set_aside(f"its link can't be measured: {error}")


def links_matter(candidates: list[Candidate]) -> bool:
    """Only where a server is lent, and the servers are on several machines."""
    lent = any(each.server.kind == "lent" for each in candidates)
    return lent and len({each.vitals.machine for each in candidates}) > 1
