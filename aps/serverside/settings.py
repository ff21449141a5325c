"""What every part of a server is told when it starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from aps.base.access import Access
from aps.base.address import Place
from aps.base.tasks import OnFault
from aps.protocol import messages as m
from aps.serverside.checkpoint.folder import Folder

Reply = Callable[[m.Message], None]


class Peers(Protocol):
    """The job's other servers, as etcd has them."""

    def lead(self) -> Place | None: ...
    async def may_be_alive(self, instance: int) -> bool: ...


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

    # Once it listens
    address: str | None = None  # where other servers can find this one
    label: str = ""

    # With etcd
    peers: Peers | None = None
    node: int = 0  # this server's id there
    replicated: bool = False
