"""What a server does with its shard when it is told to exit, and the job is not.

It saves the shard if it has a folder, and hands it over if it has a backup, or is getting one.
If it was meant to do either and has done neither, it raises, and so doesn't exit with status 0.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from aps.base.errors import CheckpointError, UnavailableError
from aps.base.loops import ticks
from aps.serverside.backup.standby import Standby
from aps.serverside.connections import Switchboard

if TYPE_CHECKING:  # or every server would load aiohttp
    from aps.serverside.election.tenure import Tenure

log = logging.getLogger("aps")

PATIENCE = 10.0  # seconds in all, in which no backup is catching up and no record changes hands


class Departure:
    """`tenure()` is the server's place in etcd, while it is a primary there."""

    def __init__(self, board: Switchboard, tenure: "Callable[[], Tenure | None]") -> None:
        self.hurried = False  # the user has asked again, so it waits for no other server
        self._board, self._tenure, self._saves = board, tenure, board.saves

    async def run(self) -> None:
        if self._board.standby:
            await self._as_backup(self._board.standby)
        if self._board.serving:
            await self._as_primary()

    async def save(self) -> None:
        """The job's last checkpoint, if it keeps any."""
        if self._saves and (tenure := self._tenure()):
            await tenure.prepare_last_save()
        await self._board.desk.save()

    async def _as_backup(self, standby: Standby) -> None:
        """If its primary has gone unsaved, it takes over first, and then leaves as a primary."""
        frames = standby.frames  # a primary that is alive sends several each second
        while standby.frames == frames and not standby.stream.closed:
            await asyncio.sleep(0.01)
        if not (standby.orphaned and self._board.full):
            return standby.resign()
        waited = 0.0
        async for passed in ticks(0.01):
            if self._board.standby is not standby:
                return None
            if self.hurried or (waited := waited + passed) > PATIENCE:
                break
        standby.resign()
        text = "this backup had the only copy of its shard, and etcd hasn't let it take over"
        if self._saves:
            raise CheckpointError(f"{text} and save; the writes since the last checkpoint are lost")
        return log.warning("%s; the shard is lost", text)

    async def _as_primary(self) -> None:
        failure = await self._save()  # first, since whoever asked may not wait long
        expected = await self._await_backup()
        saved = self._board.desk.saver.sealed or self._board.desk.as_last_saved
        handed_over = self._backed_up() and await self._board.feed.hand_over(saved=saved)
        if handed_over or saved or not self._board.full:
            if failure:
                log.warning("%s", failure)
        elif self._saves:
            if failure := failure or await self._save():  # a failover may have let writes go on
                raise failure
        elif expected and not self._board.feed.dismissed:
            raise UnavailableError(
                "this server had the only copy of its shard, and no backup has caught up, so the "
                "shard is lost; to be safe from that, give the servers --checkpoint-dir"
            )
        elif failure or (self._board.replicated and not self._board.feed.dismissed):
            log.warning("this server has no backup and no folder, so its shard goes with it")

    async def _save(self) -> CheckpointError | None:
        try:
            await self.save()
        except CheckpointError as error:
            return error
        return None

    async def _await_backup(self) -> bool:
        """Until one is listed, or there is no hope of that. Return whether one was to be."""
        feed, waited, pauses = self._board.feed, 0.0, ticks(0.01)
        fed = announced = False
        while self._board.full:
            live = bool(feed.stream and not feed.lost)
            fed |= live
            if (live and feed.whole and self._backed_up()) or self.hurried or waited > PATIENCE:
                return fed or self._has_heir()
            if not (live or self._has_heir()):
                break
            if not announced:
                log.warning("waiting for the backup to catch up; a second signal gives that up")
            announced, passed = True, await anext(pauses)
            waited += 0 if live and not feed.whole else passed
        return fed

    def _backed_up(self) -> bool:
        return bool((tenure := self._tenure()) and tenure.backed_up)

    def _has_heir(self) -> bool:
        """One that has said that it is exiting may linger in etcd."""
        tenure, feed = self._tenure(), self._board.feed
        heir = tenure.wanted if tenure else None
        return bool(heir and not (feed.dismissed and heir.number == feed.node))
