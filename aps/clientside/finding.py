"""From the address that a client was given to the job's servers, each with an open channel."""

from collections.abc import Callable, Sequence

from aps.base.address import Etcd, Place
from aps.base.errors import ApsError, MismatchError, UnavailableError
from aps.base.loops import everyone, ticks
from aps.clientside.bootstrap import found
from aps.clientside.job_map import JobMap
from aps.discovery.directory import Directory
from aps.protocol import messages as m
from aps.protocol.job import restarted
from aps.transport.channel import Channel

PAUSE = 0.1


class Finder:
    """A `ControlLink` uses one to join. `channel(place)` makes an unopened channel.

    The lead of a job that has moved says where everything is. Any other job is a list of founders,
    which the first client to come binds together.
    """

    def __init__(
        self, directory: Directory, channel: Callable[[Place], Channel], timeout: float
    ) -> None:
        self._directory, self._channel, self._timeout = directory, channel, timeout

    async def founders(
        self, lead: Channel, known: JobMap, identity: int
    ) -> tuple[JobMap, list[Channel], m.Founding]:
        """The other channels are closed, unless it returns them."""
        waited, pauses = 0.0, ticks(PAUSE)
        while True:
            chosen, unbound = self._chosen(lead, known), not lead.welcome.job
            slots = [server.slot for server in chosen] or None
            others = [self._directory.place_of(server) for server in chosen[1:]]
            places = (
                [lead.place, *others] if chosen else await self._directory.listed(self._timeout)
            )
            channels = [lead, *map(self._channel, places[1:])]
            try:
                await everyone(channel.open() for channel in channels[1:])
                if not (busy := next((c for c in channels if _has_moved(c.welcome)), None)):
                    job, founding = await self._found(channels, slots, known, identity)
                    return JobMap.listed(places, job), channels, founding
            except MismatchError:
                _close(channels[1:])
                if not (unbound and await _has_begun(lead)):
                    raise
                continue  # another client was first, and may have known better
            except BaseException:
                _close(channels[1:])
                raise
            _close(channels[1:])
            if (waited := waited + await anext(pauses)) > self._timeout:
                raise _left_behind(busy, lead)
            await lead.greet_again()

    async def _found(
        self, channels: Sequence[Channel], slots: Sequence[int] | None, known: JobMap, identity: int
    ) -> tuple[m.Servers, m.Founding]:
        discovered = isinstance(self._directory.where, Etcd)
        return await found(channels, slots, known.job, identity, discovered=discovered)

    def _chosen(self, lead: Channel, known: JobMap) -> m.Servers:
        """The job's founders, where they aren't simply those that this client was given."""
        welcome, directory = lead.welcome, self._directory
        if welcome.generation and not welcome.placed:
            raise MismatchError(
                f"server {lead.address} is not the job's lead; list {welcome.job[0].address} first",
                server=lead.address,
            )
        alone = not isinstance(directory.where, Etcd) and len(directory.where) == 1
        leads = welcome.job and welcome.job[0].instance == welcome.instance
        if welcome.loss or (alone and welcome.founders):
            return welcome.founders
        if leads and (alone or welcome.regrouped):
            return welcome.job
        if alone and not welcome.job:
            return tuple(server for server in known.job if server.kind == "founder")
        return ()


async def _has_begun(lead: Channel) -> bool:
    await lead.greet_again()
    return bool(lead.welcome.job)


def _has_moved(welcome: m.Welcome) -> bool:
    return bool(welcome.generation or welcome.moving)


def _close(channels: Sequence[Channel]) -> None:
    for channel in channels:
        channel.close(ApsError())


def _left_behind(server: Channel, lead: Channel) -> ApsError:
    if server.welcome.generation == m.OUTSIDE:
        text = (
            f"server {server.address} has only offered itself to a job; list just that job's lead"
        )
        return MismatchError(text, server=server.address)
    if not (lead.welcome.job or lead.welcome.saves):
        return restarted(lead.address)
    text = f"server {server.address} is still part of a job that {lead.address} doesn't lead"
    return UnavailableError(f"{text}; check the list, or restart it", server=server.address)
