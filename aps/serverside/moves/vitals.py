"""What a primary tells the lead about itself, and what the lead says of its share."""

import asyncio
import logging

from aps.base import runtime
from aps.protocol import messages as m
from aps.serverside.backup.ops import Standing
from aps.serverside.moves.link_meter import LinkMeter
from aps.serverside.settings import Settings
from aps.store.store import Store

log = logging.getLogger("aps")


class Reporter:
    """A `Primary` has one, which outlasts its shares. Each of its reports to the lead reads it."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.link_meter = LinkMeter()
        self.leaving = 0  # its wish to be drained
        self._store, self._settings = store, settings
        self._machine = runtime.current().machine()
        self._refusal: m.Refusal | None = None
        self._said = ""

    def read(self, standing: Standing, *, backed_up: bool) -> m.Vitals:
        settings, store = self._settings, self._store
        names = settings.address or "", settings.label
        return m.Vitals(
            server=m.ServerId(standing.instance, *names, standing.kind, standing.slot),
            machine=self._machine,
            memory=store.max_memory,
            link=self.link_meter.link,
            backed_up=backed_up,
            leaving=self.leaving,
            ranks=settings.offer.ranks if settings.offer else (),
        )

    def hear(self, verdict: m.Verdict) -> None:
        if verdict.refusal and verdict.refusal[0] == self.leaving:
            self.leaving, self._refusal = 0, verdict.refusal[1]
        elif verdict.why and not self.leaving:
            self.say(f"this server has no share, since {verdict.why}")

    def say(self, text: str) -> None:
        """Log it, unless it is what was logged last."""
        if text != self._said:
            log.warning("%s", text)
            self._said = text

    async def ask_to_leave(self) -> None:
        """Call it again and again. It raises if the lead has refused."""
        if refusal := self._refusal:
            self._refusal = None
            raise refusal.kind_of_error()(f"it can't be drained, since {refusal.text}")
        self.leaving = self.leaving or runtime.current().random_id() | 1
        await asyncio.sleep(0.01)
