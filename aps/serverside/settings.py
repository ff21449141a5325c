"""What every part of a server is told when it starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from aps.base.access import Access
from aps.base.address import Address, Place
from aps.base.tasks import OnFault
from aps.protocol import messages as m
from aps.serverside.checkpoint.folder import Folder

Reply = Callable[[m.Message], None]


class Peers(Protocol):
    """The job's other servers, as etcd has them."""

    def place(self, slot: int) -> Place | None: ...
    async def may_be_alive(self, instance: int) -> bool: ...


@dataclass(frozen=True)
class Offer:
    """How a server comes to a job that is already running."""

    kind: m.Kind
    lead: Address | None = None  # unless etcd has that
    ranks: tuple[int, ...] = ()  # of workers that must fit the job before it gets a share


@dataclass(frozen=True, kw_only=True)
class Settings:
    access: Access
    evict_after: float
    exit_when_done: bool
    folder: Folder | None
    checkpoint_every: float
    on_fault: OnFault  # background work has raised
    on_stop: Callable[[m.Stop, Reply | None], None]  # the job is to end
    on_change: Callable[[], None]  # a backup has caught up, or a feed has ended
    on_drain: Callable[[Reply], None]  # this server is to give up its share, and exit
    leaving: Callable[[], bool]  # it has begun to exit
    offer: Offer | None = None
    launched: bool = False  # by `aps run`, whose workers get the first ranks

    # Once it listens
    address: str | None = None  # where other servers can find this one
    label: str = ""

    # With etcd
    peers: Peers | None = None
    node: int = 0  # this server's id there
    replicated: bool = False
