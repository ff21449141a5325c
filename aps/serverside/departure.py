"""What a server does with its shard when it is told to exit, and the job is not.

A lent server has its share moved to the others. Any other saves the shard if it has a folder, and
hands it over if it has a backup, or is getting one. If it was meant to do any of those and hasn't,
it raises, and so doesn't exit with status 0.
"""

import asyncio
import logging
from typing import TYPE_CHECKING

from aps.base.errors import ApsError, CheckpointError, UnavailableError
from aps.base.loops import ticks
from aps.serverside.backup.backup import Backup
from aps.serverside.primary import Primary
from aps.serverside.roles import Roles
from aps.serverside.settings import Settings

if TYPE_CHECKING:  # or every server would load aiohttp
    from aps.serverside.election.election import Election

log = logging.getLogger("aps")

PATIENCE = 10.0  # seconds in all, in which no backup is catching up and no record changes hands


SHARE_LOST = "the job goes back to its last checkpoint"


class Departure:
    """Gets a server's shard to safety before the server exits.

    `Server.wait` calls `run` once, and a request to stop the whole job calls only `save`. The
    election goes on meanwhile, so the server's role may change at any await.
    """

    def __init__(
        self, roles: Roles, settings: Settings, election: "Election | None", hurried: asyncio.Event
    ) -> None:
        self._roles, self._election = roles, election
        self._saves, self._replicated = bool(settings.folder), settings.replicated
        self._hurried = hurried.is_set  # it is to wait for no other server

    async def run(self) -> None:
        if (primary := self._roles.primary) and primary.standing().kind == "lent":
            await self._give_back(primary)
        if self._roles.backup:
            await self._as_backup(self._roles.backup)
        while (primary := self._roles.primary) and not await self._as_primary(primary):
            pass

    async def drain(self, primary: Primary) -> None:
        """Until the lead has moved the share elsewhere. Raises if it can't, or doesn't answer."""
        vitals = primary.vitals
        await vitals.ask_to_leave()
        while (shard := primary.shard) and primary.has_share and not shard.sealed:
            if self._hurried() or self._roles.current is not primary:
                raise UnavailableError("this server was stopped before its share had been moved")
            if _is_lead_silent(primary):
                vitals.leaving = 0
                raise UnavailableError("the lead doesn't answer, so it can't move this share")
            await vitals.ask_to_leave()

    async def save(self) -> None:
        """The job's last checkpoint, if it keeps any."""
        if self._saves and self._election:
            await self._election.prepare_last_save()
        if self._roles.primary:
            await self._roles.primary.save()

    async def _give_back(self, primary: Primary) -> None:
        """The job would go back without its share, so it stays for as long as it is let."""
        while True:
            try:
                return await self.drain(primary)
            except ApsError as error:
                if self._backed_up() or self._roles.current is not primary:
                    return None
                if self._hurried() or _is_lead_silent(primary):
                    raise UnavailableError(f"{error}; {SHARE_LOST}") from None
                primary.vitals.say(f"{error}. This server stays until a second signal")
                await asyncio.sleep(1)

    async def _as_backup(self, backup: Backup) -> None:
        """If its primary has gone unsaved, it takes over first, and then leaves as a primary."""
        frames = backup.frames  # a primary that is alive sends several each second
        while backup.frames == frames and not backup.stream.closed:
            await asyncio.sleep(0.01)
        if not (backup.orphaned and self._roles.full):
            return backup.resign()
        waited = 0.0
        async for passed in ticks(0.01):
            if self._roles.current is not backup:
                return None
            if self._hurried() or (waited := waited + passed) > PATIENCE:
                break
        backup.resign()
        text = "this backup had the only copy of its shard, and etcd hasn't let it take over"
        if self._saves:
            raise CheckpointError(f"{text} and save; the writes since the last checkpoint are lost")
        return log.warning("%s; the shard is lost", text)

    async def _as_primary(self, primary: Primary) -> bool:
        """Returns False if it must begin again."""
        feed, failure = primary.feed, await self._save()  # first: the asker may not wait long
        expected, saved = await self._await_backup(primary), primary.keep_saved()
        handed_over = self._backed_up() and await primary.hand_over(saved=saved)
        if self._roles.current is not primary:
            return False
        if handed_over or saved or not self._roles.full:
            if failure:
                log.warning("%s", failure)
        elif self._saves:
            if failure:
                raise failure
            return False  # another shard's failover has let writes go on since it saved
        elif expected and not feed.dismissed:
            raise UnavailableError(
                "this server had the only copy of its shard, and no backup has caught up, so the "
                "shard is lost; to be safe from that, give the servers --checkpoint-dir"
            )
        elif failure or (self._replicated and not feed.dismissed):
            log.warning("this server has no backup and no folder, so its shard goes with it")
        return True

    async def _save(self) -> CheckpointError | None:
        try:
            await self.save()
        except CheckpointError as error:
            return error
        return None

    async def _await_backup(self, primary: Primary) -> bool:
        """Until one is listed, or there is no hope of that. Return whether one was to be."""
        feed, waited, pauses = primary.feed, 0.0, ticks(0.01)
        fed = announced = False
        while self._roles.full and self._roles.current is primary:
            fed |= feed.live
            ready = feed.live and feed.whole and self._backed_up()
            if ready or self._hurried() or waited > PATIENCE:
                return fed or self._has_heir(primary)
            if not (feed.live or self._has_heir(primary)):
                break
            if not announced:
                log.warning("waiting for the backup to catch up; a second signal gives that up")
            catching_up, announced = feed.live and not feed.whole, True
            passed = await anext(pauses)
            waited += 0 if catching_up else passed
        return fed

    def _backed_up(self) -> bool:
        return bool(self._election and self._election.backed_up)

    def _has_heir(self, primary: Primary) -> bool:
        """One that has said that it is exiting may linger in etcd."""
        heir, feed = self._election and self._election.heir, primary.feed
        return bool(heir and not (feed.dismissed and heir.number == feed.node))


def _is_lead_silent(primary: Primary) -> bool:
    return bool(primary.shard and primary.shard.events.silence > PATIENCE)
