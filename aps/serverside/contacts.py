"""Requests from one of a job's servers to the others."""

import asyncio
from typing import Self, TypeVar

from aps.base import runtime
from aps.base.address import Address, Place
from aps.base.errors import UnavailableError
from aps.protocol import messages as m
from aps.protocol.job import address_of
from aps.serverside.settings import Settings
from aps.transport.channel import Channel

PATIENCE = 4.0  # for a server that doesn't answer, which may be while the job's writes are held
HERE = Address("localhost", 1)  # the lead's address, as the lead sees it

M = TypeVar("M", bound=m.Message)


def place_of(server: m.ServerId, settings: Settings, lead: Address = HERE) -> Place:
    found = settings.peers and settings.peers.place(server.slot)
    return found or Place(address_of(server, lead))


class Contacts:
    """A channel to each server that is asked something, until the `with` block ends.

    `lead` is where this server finds the lead, which shows what loopback means in an address.
    """

    def __init__(self, settings: Settings, lead: Address = HERE) -> None:
        self._settings, self._lead = settings, lead
        self._channels: dict[int, tuple[Channel, asyncio.Task[None]]] = {}  # by instance

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for channel, opening in self._channels.values():
            opening.cancel()
            channel.close(UnavailableError("this server has given that request up"))

    async def ask(self, server: m.ServerId, request: m.Message, expected: type[M]) -> M:
        return await self._channel(server).expect(request, expected)

    async def greet(self, server: m.ServerId) -> None:
        """Raises unless the server can be dialled."""
        await self.ask(server, m.Filler(), m.Filler)

    def _channel(self, server: m.ServerId) -> Channel:
        if server.instance not in self._channels:
            place = place_of(server, self._settings, self._lead)
            session = runtime.current().random_id()
            channel = Channel(place, self._settings.access, session, PATIENCE)
            self._channels[server.instance] = channel, channel.open_soon(server.instance)
        return self._channels[server.instance][0]
