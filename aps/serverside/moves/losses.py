"""Noticing that a server of a job that has moved is gone for good, with its share.

Until its first move, a job is the list that its clients give, and they notice a restart. After
that, only the lead knows what the job should be.
"""

import asyncio
import logging
from collections.abc import Callable

from aps.base.errors import ApsError
from aps.base.loops import everyone, ticks
from aps.protocol import messages as m
from aps.serverside.contacts import place_of
from aps.serverside.moves.pool import Candidate, Pool
from aps.serverside.replica import Replica
from aps.serverside.settings import Settings
from aps.transport.dial import greet

log = logging.getLogger("aps")

PERIOD = 0.25
LEAST_PATIENCE = 5.0  # for a silent server. It is half of --evict-after, if that is more.
FAILOVER_PATIENCE = 4  # times that, for one whose backup should take over


class Losses:
    """The `Leader` runs it. `on_loss(reason)` has the job go back to its last checkpoint.

    A server that is merely silent is given up only if it isn't a founder, and only for the time
    in which some client has been kept waiting, which `has_clients` tells.
    """

    def __init__(
        self,
        pool: Pool,
        replica: Replica,
        settings: Settings,
        has_clients: Callable[[], bool],
        on_loss: Callable[[str], None],
    ) -> None:
        self._pool, self._standing, self._settings = pool, replica.standing, settings
        self._store, self._has_clients, self._on_loss = replica.store, has_clients, on_loss
        self._waited: dict[int, float] = {}  # by instance
        self._said = ""

    async def run(self) -> None:
        async for passed in ticks(PERIOD):
            if not self._store.placement.generation:
                continue
            job, waited = self._standing.job, passed if self._has_clients() else 0
            absent = [
                (s, known) for s, known in self._pool.members() if not (known and known.present)
            ]
            self._waited = {s.instance: self._waited.get(s.instance, 0) + waited for s, _ in absent}
            fates = await everyone(self._fate(server, known) for server, known in absent)
            if (fate := next(filter(None, fates), None)) and self._standing.job is job:
                self._lose(fate)

    def _lose(self, fate: str) -> None:
        if self._settings.folder and not self._settings.leaving():
            self._on_loss(fate)
        elif not self._settings.folder and fate != self._said:
            self._said = fate
            log.error("%s, and the job has no checkpoint to go back to; start the job again", fate)

    async def _fate(self, server: m.ServerId, known: Candidate | None) -> str | None:
        """What has become of it, if that is the end of its share."""
        peers, name = self._settings.peers, f"server {server.address}"
        backed_up = known.vitals.backed_up if known else self._settings.replicated
        founder = server.kind == "founder"
        try:
            async with asyncio.timeout(2 * PERIOD):
                welcome = await greet(
                    place_of(server, self._settings).now[0], self._settings.access
                )
        except (OSError, ApsError) as error:
            gone, replaced = isinstance(error, ConnectionRefusedError), False
        else:
            gone = welcome.instance != server.instance
            replaced = gone and not welcome.standby
        if founder:
            restarted = replaced and not (peers and await peers.may_be_alive(server.instance))
            return f"{name} has restarted" if restarted else None
        if gone and not backed_up:
            return f"{name} has vanished"
        patience = max(self._settings.evict_after / 2, LEAST_PATIENCE)
        patience *= FAILOVER_PATIENCE if backed_up and not gone else 1
        if self._waited[server.instance] <= patience:
            return None
        return f"{name} has vanished" if gone else f"{name} has been silent for {patience:g} s"
