"""The lead's checks of the network: that all can dial each newcomer, and what each link carries."""

from collections.abc import Callable

from msgspec.structs import replace

from aps.base import limits, runtime
from aps.base.errors import ApsError, UnavailableError
from aps.base.loops import everyone
from aps.protocol import messages as m
from aps.serverside.contacts import Contacts
from aps.serverside.moves.pool import OPEN_A_PORT, Candidate, Pool


async def dial_newcomers(
    pool: Pool, contacts: Callable[[], Contacts], tell_clients: Callable[[m.Message], None]
) -> None:
    async def dial(newcomer: Candidate) -> None:
        try:
            with contacts() as servers:
                await servers.greet(newcomer.server)
        except UnavailableError as error:
            cause, _, _ = str(error).partition(";")  # its advice is for a client
            newcomer.set_aside(f"the job's servers can't dial it ({cause}). {OPEN_A_PORT}")
        except ApsError as error:
            newcomer.set_aside(f"the lead can't use it: {error}")
        else:
            newcomer.dialled, newcomer.why, newcomer.shunned = runtime.now(), "", False
            newcomer.dialled_from = {runtime.current().machine()}
            tell_clients(m.Newcomer(newcomer.server))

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


def is_within_reach(newcomer: Candidate, machines: set[str]) -> bool:
    """Of the clients on those machines. One that is frozen never says, and is not waited for."""
    overdue = runtime.now() > newcomer.dialled + limits.DIAL_SECONDS + 1
    return bool(newcomer.dialled) and (machines <= newcomer.dialled_from or overdue)
