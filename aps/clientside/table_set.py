"""A client's tables, by name: the one place where they are found, made, reopened and equipped.

Nothing here knows what the arrays are. `Binding` puts one set of arrays on a table, `KeyTables`
gives each key a table, and `ModelTables` spreads a model over several.
"""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from aps.arrays.buffer import Buffer
from aps.base.errors import ApsError, for_good
from aps.clientside.membership import Membership
from aps.clientside.row_table import RemoteRows
from aps.clientside.session import Session
from aps.clientside.table import RemoteTable
from aps.protocol import messages as m
from aps.spec.layout import Layout
from aps.spec.rules import Rule

AT_ONCE = 32  # tables being made or looked up

FirstValues = Callable[[Layout], Buffer]  # gives a new table's values, in that layout's order


class TableSet:
    """Every `Participant` has one. It gives the same handle for a name, for the client's life."""

    def __init__(self, member: Membership) -> None:
        self.member = member
        self._handles: dict[str, TableHandle] = {}
        self._room = asyncio.Semaphore(AT_ONCE)

    def handle(self, name: str) -> "TableHandle":
        """The job need not have that table yet, and no server is asked."""
        if name not in self._handles:
            self._handles[name] = TableHandle(self.member, name, self._room)
        return self._handles[name]

    async def describe(
        self, session: Session, name: str, *, patient: bool = False
    ) -> m.Attached | None:
        """The job's table of that name, without opening it. `patient` waits until there is one."""
        return await _describe(session, name, patient)


class TableHandle:
    """One table, through all of a client's sessions.

    `declare` and `find` open it in a session. In a later session, `live` opens a declared table
    again without waiting. It is opened at most once in a session, and `remote` is never a table
    that lacks its first values. Any thread may read its properties and call `is_equipped`; all
    else runs on the client's loop.
    """

    def __init__(self, member: Membership, name: str, room: asyncio.Semaphore) -> None:
        self.name = name
        self.remote: RemoteTable | None = None  # in the latest session that opened it
        self._member, self._room = member, room
        self._declaration: m.Declaration | None = None
        self._opening = asyncio.Lock()

    @property
    def version(self) -> int:
        """At the last pull."""
        return min(self.remote.versions) if self.remote else 0

    @property
    def staleness(self) -> int:
        return self.remote.staleness if self.remote else 0

    def is_open_in(self, session: Session) -> bool:
        return self.remote is not None and self.remote.session is session

    async def declare(
        self,
        session: Session,
        declaration: m.Declaration,
        first_values: FirstValues | None,
        before_ready: Callable[[], Awaitable[None]] | None = None,
    ) -> bool:
        """Open the job's table if it fits `declaration`, or make it. Returns whether it was made.

        Other workers wait for the maker, which does `before_ready` and then writes `first_values`.
        A table of rows needs none, since the servers draw them.
        """
        async with self._opening, self._room:
            attached = await _attach(session, declaration)
            self._declaration = declaration
            if self.is_open_in(session):
                return False
            table = _remote(session, self.name, attached)
            table.open(attached.table)
            if attached.initialise:
                if before_ready:
                    await before_ready()
                if isinstance(table, RemoteRows):
                    await table.fill()
                else:
                    assert first_values
                    await table.initialise(first_values(attached.layout))
            self.remote = table
            return attached.initialise

    async def find(self, session: Session) -> bool:
        """Open the job's table, whatever its layout. Returns whether there is one."""
        async with self._opening, self._room:
            if not self.is_open_in(session):
                if not (attached := await _describe(session, self.name, patient=False)):
                    return False
                await session.reach(attached.event)
                self.remote = _remote(session, self.name, attached)
                self.remote.open(attached.table)
        return True

    def live(self) -> RemoteTable:
        """The table in the live session. It takes work at once, even if both are still opening."""
        session = self._member.live()
        assert self.remote
        if self.remote.session is not session:
            earlier = self.remote
            self.remote = _remote(session, self.name, earlier.attached)
            self.remote.assume_version(min(earlier.versions))
            session.background(self._reopen(session, self.remote))
        return self.remote

    def is_equipped(self, rule: Rule) -> bool:
        """Can a push bring this rule now? A new session must `equip` the table again."""
        if not (table := self.remote):
            return False
        session = table.session
        return not session.over and table.is_equipped("push", rule)

    async def equip(self, rule: Rule) -> None:
        """Have the servers compile a rule that pushes will bring."""
        await self.live().equip("push", rule)

    async def require_rules(self, rules: m.Patterns) -> m.Patterns:
        """Give the table these rules, unless it has some of the same kinds. Returns the table's."""
        table = self.live()
        await table.opened()
        assert self._declaration
        attached = await _attach(table.session, replace(self._declaration, rules=rules))
        return attached.rules or {}

    async def _reopen(self, session: Session, table: RemoteTable) -> None:
        assert self._declaration, "a table that was only found must be found again"
        await session.opened()
        attached = await _attach(session, self._declaration)
        if attached.initialise:  # ending the session drops the table again
            raise for_good(
                f"table {self.name!r} is newer than the checkpoint that the job went "
                "back to; start this worker again",
                table=self.name,
            )
        table.open(attached.table)


def _remote(session: Session, name: str, attached: m.Attached) -> RemoteTable:
    return (RemoteRows if attached.layout.by_row else RemoteTable)(session, name, attached)


async def _describe(session: Session, name: str, patient: bool) -> m.Attached | None:
    answer = await session.ask(m.Find(name, patient), m.Message)
    return answer if isinstance(answer, m.Attached) else None


async def _attach(session: Session, declaration: m.Declaration) -> m.Attached:
    """Have the lead find the table, or make it. Waits while another worker initialises it."""
    options = session.options
    if not options.readonly:
        await session.ask_all(m.Prepare(declaration.within(options.group, session.consistency)))
    attached = await session.ask(m.Attach(declaration), m.Attached)
    try:
        await session.reach(attached.event)
    except ApsError:
        if attached.initialise and not session.over:
            await session.decide(m.Initialised(attached.table, failed=True))
        raise
    return attached
