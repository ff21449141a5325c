"""A server's control side: its place in a job, its sessions' requests, and the lead's events."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from aps.census import Census
from aps.control.lead import Lead
from aps.errors import ApsError, LimitError, MismatchError, ProtocolError
from aps.gauges import Gauges
from aps.protocol import messages as m
from aps.protocol.job import evicted, require_same
from aps.replica import EventLog, Follower
from aps.store.store import Store
from aps.store.table import PEER, Table

log = logging.getLogger("aps")

FAILURES_KEPT = 1024
WATCHES = 256


class Desk:
    """`send(session, number, body)` reaches a client, and `on_event` hears of each event."""

    def __init__(
        self,
        store: Store,
        send: Callable[[int, int, m.Message], None],
        on_event: Callable[[m.Event], None],
        *,
        evict_after: float,
        exit_when_done: bool,
    ) -> None:
        self.instance = secrets.randbits(63)
        self.job: tuple[m.Server, ...] = ()
        self.lead: Lead | None = None
        self.events: EventLog | None = None
        self.gauges, self._census = Gauges(store), Census()
        self._follower: Follower | None = None
        self._store, self._send, self._on_event = store, send, on_event
        self._evict_after, self._exit_when_done = evict_after, exit_when_done
        self._applied = 0
        self._failures: dict[int, ApsError] = {}  # by event, for the client that caused it
        self._reaching: dict[tuple[int, int], int] = {}  # (session, request) waits for an event
        self._silence: dict[int, float] = {}  # by session
        self._compiler = ThreadPoolExecutor(1, "aps-compile")
        self._compiling: set[asyncio.Task[None]] = set()
        store.on_cut = self._tell_lead_soon

    def request(self, session: int, number: int, body: m.Message) -> None:
        try:
            self._request(session, number, body)
        except ApsError as error:
            self._refuse(session, number, error)
        self._settle()

    def heartbeat(self, session: int, beat: m.Heartbeat) -> m.Standing:
        if session in self._silence:
            self._silence[session] = 0.0
        self._census.hear(session, beat)
        return self.lead.heartbeat(session) if self.lead else m.Standing()

    def connection(self, session: int, *, up: bool) -> None:
        """Note that a session's control connection has come or gone."""
        if not up:
            self._reaching = {key: e for key, e in self._reaching.items() if key[0] != session}
        if self.lead:
            (self.lead.connected if up else self.lead.disconnected)(session)
            self._settle()

    def tick(self, seconds: float) -> None:
        for session in self._silence:
            self._silence[session] += seconds
        if self.lead:
            self.lead.tick(seconds)
            self._hear(self._report())
            self._census.tick(self.lead)

    async def close(self) -> None:
        if self._follower:
            await self._follower.close()
        for task in self._compiling:
            task.cancel()
        self._compiler.shutdown(cancel_futures=True)

    def _request(self, session: int, number: int, body: m.Message) -> None:
        match body:
            case m.Bind():
                self._bind(body)
                self._send(session, number, m.Done())
            case m.Survey():
                shard = self.gauges.read(sample=body.sample)
                lead = self._census.read(self.lead, body) if self.lead else None
                self._send(session, number, m.Report(self.instance, self.job, shard, lead))
            case _ if not self.job:
                raise ProtocolError("no worker has used this server yet")
            case m.Prepare():
                self._prepare(session, number, body.table)
            case m.Configure(trial=True) | m.Default(trial=True) | m.Equip(trial=True):
                self._prepare(session, number, body)
            case m.Places():
                self._send(session, number, m.Places(self._store.skip_rounds(session, body.rounds)))
            case m.Watch() if session in self._store.sessions:
                self._watch(session, number, body.version, self._store.table(body.table))
            case m.Watch():
                raise evicted()
            case m.Reach():
                self._reaching[session, number] = body.event
            case m.Leave() if self.lead and body.last:
                self._census.hear(session, body.last)
                self.lead.request(session, number, body)
            case _ if self.lead:
                self.lead.request(session, number, body)
            case _:
                raise MismatchError(f"this is not the job's lead; list {self.job[0].address} first")

    def _bind(self, bind: m.Bind) -> None:
        instances = [server.instance for server in bind.job]
        require_same(self.job, bind.job)
        if instances.count(self.instance) != 1:
            raise ProtocolError("this server is not in that job")
        if not self.job:
            self.job = bind.job
            self._store.index, self._store.servers = instances.index(self.instance), len(instances)
            if self._store.index:
                self._follower = Follower(instances[0], self._report, self._follow)
            else:
                self.lead = Lead(len(instances), exit_when_done=self._exit_when_done)
                self.lead.on_news = self._census.on_news
                self.events = EventLog(instances[1:], self._hear)
        if self._follower:
            self._follower.learn(bind.lead, bind.job[0].address)

    def _prepare(self, session: int, number: int, change: m.Table | m.Change) -> None:
        needs = self._store.check(change)

        async def compile_and_answer() -> None:
            try:
                await asyncio.wrap_future(self._compiler.submit(needs.compile, self._store.backend))
            except Exception as error:  # a plugin's code can fail in any way
                self._refuse(session, number, error)
            else:
                self._send(session, number, m.Done())

        task = asyncio.create_task(compile_and_answer())
        self._compiling.add(task)
        task.add_done_callback(self._compiling.discard)

    def _watch(self, session: int, number: int, version: int, table: Table) -> None:
        last = len(table.shard.blocks) - 1  # the last block is the last to change
        if last < 0 or (table.shard.versions[last] > version and table.readable(session, last)):
            self._send(session, number, m.Done())
        else:
            again = partial(self._watch, session, number, version)
            table.watchers[session, number] = again
            requests = [n for s, n in table.watchers if s == session and n != PEER]
            if len(requests) > WATCHES:  # the oldest has most likely been cancelled
                del table.watchers[session, min(requests)]
                refusal = LimitError(f"a client can wait for a table only {WATCHES} times at once")
                self._refuse(session, min(requests), refusal)

    def _refuse(self, session: int, number: int, error: Exception) -> None:
        self._send(session, number, m.Refusal.of(error))

    def _report(self) -> m.Following:
        suspects = [s for s, quiet in self._silence.items() if quiet > self._evict_after]
        news = self._store.hold_ups(), self._store.cut_report()
        return m.Following(self.instance, self._applied, suspects, *news)

    def _tell_lead_soon(self) -> None:
        tell = self._follower.report if self._follower else lambda: self._hear(self._report())
        asyncio.get_running_loop().call_soon(tell)

    def _hear(self, report: m.Following) -> None:
        assert self.lead
        for session in report.suspects:
            if member := self.lead.members.get(session):
                server = next(server for server in self.job if server.instance == report.instance)
                reason = f"server {server.address} heard nothing from it for --evict-after seconds"
                log.warning("evicted %r: %s", member.name, reason)
                self.lead.end(session, reason)
        self.lead.hear(report)
        self._settle()

    def _follow(self, number: int, event: m.Event) -> None:
        if number == self._applied + 1:
            self._apply(event)
            self._settle()

    def _settle(self) -> None:
        """Carry out what the lead has decided, and answer whoever was waiting for it."""
        if self.lead and self.events:
            events, answers = self.lead.take()
            for event in events:
                self.events.append(self._applied + 1, event)
                self._census.on_event(event)
                self._apply(event)
            for answer in answers:
                self._send(*answer)
        for (session, number), event_number in list(self._reaching.items()):
            if event_number <= self._applied:
                del self._reaching[session, number]
                failure = self._failures.get(event_number)
                self._send(session, number, m.Refusal.of(failure) if failure else m.Done())

    def _apply(self, event: m.Event) -> None:
        self._applied += 1
        try:
            self._store.apply(event)
        except (ApsError, MemoryError) as error:
            # Changes are checked first, so this one lost a race with another, or with the system.
            short = LimitError("the server is out of memory; add servers")
            self._failures[self._applied] = error if isinstance(error, ApsError) else short
            if len(self._failures) > FAILURES_KEPT:
                del self._failures[min(self._failures)]
        if isinstance(event, m.Admitted):
            self._silence[event.session] = 0.0
        elif isinstance(event, m.Ended):
            del self._silence[event.session]
            self.gauges.blocked.pop(event.session, None)
        self._on_event(event)
