"""How any shard but the first gets the lead's events: it dials the lead, and follows its log."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable

from aps.base import runtime
from aps.base.address import Address, Place, parse_one
from aps.base.errors import ApsError, UnavailableError
from aps.base.tasks import Tasks
from aps.protocol import messages as m
from aps.serverside.backup.ops import Decided, Standing
from aps.serverside.contacts import HERE
from aps.serverside.event_log import OUT_OF_STEP, PERIOD, give_up, grows
from aps.serverside.replica import Replica
from aps.serverside.settings import Settings
from aps.transport.dial import dial, greet
from aps.transport.gate import Gate
from aps.transport.stream import Handler, Stream

log = logging.getLogger("aps")

PATIENCE = 4.0  # of silence, before the lead is dialled afresh


HEIR_SECONDS = 10.0  # of silence, before a server takes another for the end of its lead


class Follower(Handler):
    """It gives each event to the replica, and sends the lead a `report()` every `PERIOD`.

    A server that has no share follows too, to offer itself, and gets only the lead's verdicts.
    Reports wait at the gate, or the lead would forget events that this shard's backup lacks.
    """

    def __init__(
        self,
        replica: Replica,
        settings: Settings,
        gate: Gate,
        report: Callable[[], m.Following],
        on_verdict: Callable[[m.Verdict], None],
    ) -> None:
        self.silence = 0.0  # since the lead was last heard
        self._replica, self._settings, self._gate, self._report = replica, settings, gate, report
        self._on_verdict, offer = on_verdict, settings.offer
        self._addresses = deque([str(offer.lead) if offer and offer.lead else self._lead.address])
        self._reached: Address | None = None  # where the lead last answered
        self._epoch = 0  # of the lead that it has dialled
        self._stream: Stream | None = None
        self._lost = asyncio.Event()
        self._heard = 0  # messages
        self._since_report = 0.0
        self._tasks = Tasks(settings.on_fault)
        self._tasks.start(self._follow())

    @property
    def lead_address(self) -> Address:
        return self._reached or HERE

    @property
    def _lead(self) -> m.ServerId:
        return self._replica.standing.job[0]

    def complete(self, standing: Standing) -> Standing:
        return standing

    def applied(self, number: int, event: m.Event) -> None:
        """The next report will say so."""

    async def hears(self, instance: int) -> bool:
        return instance == self._lead.instance and await grows(lambda: self._heard, self._stream)

    def learn(self, own: str | None, clients: str) -> None:
        """Note where the lead says it is, and where the latest client found it."""
        self._addresses = deque(dict.fromkeys(filter(None, (own, clients))))

    def report(self) -> None:
        self._since_report = 0.0
        if self._stream:
            self._stream.send(self._report())

    def tick(self, seconds: float) -> None:
        self.silence += seconds
        self._since_report += seconds
        if self._since_report >= PERIOD:
            self.report()
        if stream := self._stream:
            if (place := self._place()) and place.has_deposed(self._lead.instance, self._epoch):
                stream.fail(TimeoutError())
            stream.count_silence(seconds, PATIENCE)

    def close(self) -> None:
        self.report()
        if self._stream:
            self._stream.close()
        self._tasks.cancel()

    def on_message(self, number: int, body: m.Message) -> None:
        if isinstance(body, m.Refusal) and body.text == OUT_OF_STEP:
            return give_up(self._replica, self._settings.on_fault)
        self.silence, self._heard = 0.0, self._heard + 1
        if isinstance(body, m.Verdict):
            self._on_verdict(body)
        elif isinstance(body, m.Stopped) and not number:
            if self._replica.standing.kind != "founder":  # it was there only for that lead's job
                self._settings.on_stop(m.Stop(force=True), None)
        elif isinstance(body, m.Event) and number == self._replica.standing.applied + 1:
            self._replica.apply(Decided([body], None, number))
        return None

    def on_lost(self, error: Exception) -> None:
        self._stream = None
        self._lost.set()

    def _place(self) -> Place | None:
        peers = self._settings.peers
        return peers.place(0) if peers else Place(parse_one(self._addresses[0]))

    async def _follow(self) -> None:
        complained = False
        while True:
            began = runtime.now()
            try:
                await self._dial()
                complained = False
                await self._lost.wait()
            except ApsError as error:
                if not complained:
                    log.warning("can't follow the lead: %s", error)
                complained = True
                self._addresses.rotate()
                await self._check_lead()
            await asyncio.sleep(began + PERIOD - runtime.now())  # after a quick refusal

    async def _dial(self) -> None:
        if not (place := self._place()):
            raise UnavailableError("etcd has no record of it")
        access, hello, claim = self._settings.access, m.Hello("replica"), self._report().claim
        instance = None if claim.generation == m.OUTSIDE else self._lead.instance
        stream, welcome = await dial(place, access, hello, self, PATIENCE / 2, instance)
        stream.gate, self._stream, self._epoch = self._gate, stream, welcome.epoch
        self._reached = place.now[0]
        self._lost.clear()
        self.report()

    async def _check_lead(self) -> None:
        """Once a job has moved, no client can tell its servers that it has to begin again."""
        standing, peers, claim = self._replica.standing, self._settings.peers, self._report().claim
        useless = standing.founding.saves or standing.kind != "founder"  # its share, with no lead
        address = place.now[0] if peers and (place := self._place()) else self._reached
        if not (address and useless and (claim.generation > 0 or claim.frozen)):
            return
        with contextlib.suppress(OSError, ApsError):
            async with asyncio.timeout(PATIENCE / 2):
                welcome = await greet(address, self._settings.access)
            if welcome.standby or welcome.instance == self._lead.instance:
                return
            # An etcd that has lost its keys may name an empty server before the lead's backup.
            if peers and (
                self.silence < HEIR_SECONDS or await peers.may_be_alive(self._lead.instance)
            ):
                return
            self._on_verdict(m.Verdict(claim, member=False))
