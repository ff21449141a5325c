"""What a machine's link can carry.

A probe fills the link to the job's other machines. The machine's own counters then give its rate,
since they include the job's traffic that the probe had to share it with. Afterwards the counters
are still read: a faster burst raises the rate, and a long run of slower ones casts doubt on it.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from aps.base import runtime
from aps.base.loops import everyone
from aps.protocol import messages as m
from aps.serverside.contacts import Contacts

WINDOW = 0.2  # seconds that a rate must last, since a link allows short bursts above its own
PROBE_SECONDS = 0.4, 2.0  # the least, and the most while the rate is still rising
FILLER, LANES = 128 * 1024, 4  # bytes in a message, and messages in flight each way
USAGE_SECONDS = 3.0
DOUBT_SECONDS = 30.0, 960.0  # of slow bursts before the first new probe, and before the last
SLOW, IDLE = 0.6, 100_000  # a part of the rate; bytes per second
OURS = ""  # in the place of an interface's name, for the probe's own bytes


class Sample(NamedTuple):
    began: float
    ended: float
    totals: dict[str, tuple[int, int]]  # received and sent, by interface


class LinkMeter:
    """A primary has one, which costs nothing until the lead first asks it to `measure`."""

    def __init__(self) -> None:
        self._samples: deque[Sample] = deque()
        self._interface: str | None = None
        self._peaks = self._recent = 0.0, 0.0  # since the probe, and since `_watched_from`
        self._ours = [0, 0]
        self._watched_from, self._patience, self._doubt = 0.0, DOUBT_SECONDS[0], False

    @property
    def link(self) -> m.Link:
        if self._interface is None or len(self._samples) < 2:
            return m.Link()
        usage = max(_rates(self._samples[0], self._samples[-1], self._interface))
        return m.Link(min(self._peaks), usage, self._doubt)

    def tick(self) -> None:
        if not self._interface:
            return
        rates, now = self._sample(self._interface), runtime.now()
        self._peaks, self._recent = _higher(self._peaks, rates), _higher(self._recent, rates)
        if now > self._watched_from + self._patience:
            self._doubt |= self.link.usage > IDLE and min(self._recent) < SLOW * min(self._peaks)
            self._recent, self._watched_from = (0.0, 0.0), now

    async def measure(self, peers: Sequence[m.ServerId], contacts: Contacts) -> m.Measured:
        await everyone(map(contacts.greet, peers))
        before, lanes = min(self._peaks), [way for way in (0, 1) for _ in range(LANES)]
        filling = asyncio.ensure_future(
            everyone(self._fill(contacts, peer, way) for peer in peers for way in lanes)
        )
        try:
            self._interface, self._peaks = await self._watch()
            if filling.done():
                filling.result()
        finally:
            filling.cancel()
        confirmed = min(self._peaks) > SLOW * before > 0
        self._patience = (
            min(2 * self._patience, DOUBT_SECONDS[1]) if confirmed else DOUBT_SECONDS[0]
        )
        self._recent, self._watched_from, self._doubt = (0.0, 0.0), runtime.now(), False
        return m.Measured(self.link)

    async def _fill(self, contacts: Contacts, peer: m.ServerId, sending: int) -> None:
        request = m.Filler(bytes(FILLER)) if sending else m.Filler(wanted=FILLER)
        while True:
            await contacts.ask(peer, request, m.Filler)
            self._ours[sending] += FILLER

    async def _watch(self) -> tuple[str, tuple[float, float]]:
        """The interface that carried the probe, and its highest rates. Loopback has no counters."""
        self._samples = deque([first := self._read()])
        peaks, rose = dict.fromkeys(first.totals, (0.0, 0.0)), first.ended
        while True:
            await asyncio.sleep(WINDOW / 4)
            best = max(map(min, peaks.values()))
            self._samples.append(latest := self._read())
            peaks = {name: _higher(old, self._latest(name)) for name, old in peaks.items()}
            rose = latest.ended if max(map(min, peaks.values())) > 1.05 * best else rose
            took, (least, most) = latest.ended - first.ended, PROBE_SECONDS
            if took > most or (took > least and best and latest.ended - rose > WINDOW / 2):
                break
        interface = max(peaks, key=lambda name: min(_rates(first, latest, name)))
        rates = peaks[interface]
        return interface, _higher(rates, (FILLER / most, FILLER / most))  # a very slow one

    def _sample(self, interface: str) -> tuple[float, float]:
        self._samples.append(latest := self._read())
        while self._samples[0].ended < latest.began - USAGE_SECONDS and len(self._samples) > 2:
            self._samples.popleft()
        return self._latest(interface)

    def _latest(self, interface: str) -> tuple[float, float]:
        """Over the shortest span that ends now, and is at least a window."""
        latest = self._samples[-1]
        earlier = (each for each in reversed(self._samples) if latest.began - each.ended >= WINDOW)
        return _rates(start, latest, interface) if (start := next(earlier, None)) else (0.0, 0.0)

    def _read(self) -> Sample:
        began, totals = runtime.now(), runtime.current().traffic()
        return Sample(began, runtime.now(), totals | {OURS: (self._ours[0], self._ours[1])})


def _rates(earlier: Sample, later: Sample, interface: str) -> tuple[float, float]:
    old, new = earlier.totals.get(interface), later.totals.get(interface)
    seconds = max(later.ended - earlier.began, WINDOW)
    return ((new[0] - old[0]) / seconds, (new[1] - old[1]) / seconds) if old and new else (0.0, 0.0)


def _higher(one: tuple[float, float], other: tuple[float, float]) -> tuple[float, float]:
    return max(one[0], other[0]), max(one[1], other[1])
