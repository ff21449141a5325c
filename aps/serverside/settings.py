"""What a server's parts are told when it starts."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aps.base.access import Access
from aps.base.address import Place
from aps.base.tasks import OnFault
from aps.serverside.checkpoint.folder import Folder


@dataclass
class Settings:
    access: Access
    evict_after: float
    exit_when_done: bool
    folder: Folder | None
    checkpoint_every: float
    replicated: bool
    on_fault: OnFault  # hears of background work that has raised
    address: str | None = None  # where other servers can find this one
    label: str = ""
    node: int = 0  # its id in etcd
    lead: Callable[[], Place | None] | None = None  # where etcd has it
    may_be_alive: Callable[[int], Awaitable[bool]] | None = None  # by instance, as etcd has it
