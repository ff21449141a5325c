"""Messages between the ranks of an island, over a gloo group that is aps's own.

So they never mix with the model's collectives, whatever back end those use. Closing the group is
how a rank that fails tells the others, just as its death would.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch import Tensor, distributed

from aps.base.errors import UnavailableError, UsageError, for_good

GATHERING = timedelta(minutes=10)  # for every rank to come to `attach`
FOR_EVER = timedelta(days=3650)


class Ranks:
    """Each rank of `group` makes one. A rank's messages reach another in the order sent.

    `on_close` is called once, on whichever thread closes it or finds that another rank has.
    """

    def __init__(self, group: Any, on_close: Callable[[UnavailableError], None]) -> None:
        self._on_close = on_close
        if not (distributed.is_initialized() and isinstance(group, distributed.ProcessGroup)):
            raise UsageError(
                "group must be a process group that this rank is in, such as "
                f"torch.distributed.group.WORLD after init_process_group(), not {group!r}"
            )
        self.members = distributed.get_process_group_ranks(group)  # their ranks in the world
        self.rank, self.size = group.rank(), group.size()
        store = distributed.distributed_c10d._get_default_store()
        prefix = f"aps/{self.members}"
        attempt = store.add(f"{prefix}/attempts of {self.rank}", 1)
        own = distributed.PrefixStore(f"{prefix}/{attempt}", store)  # type: ignore[attr-defined]
        try:
            self._gloo: Any = distributed.ProcessGroupGloo(own, self.rank, self.size, GATHERING)
        except RuntimeError as error:
            raise for_good(
                f"not every rank of group= has come; call attach() on each of them ({error})"
            ) from None

    def close(self, rank: int | None = None) -> UnavailableError:
        """Returns the error for whatever is left to do. `rank` is at fault, or else this one."""
        if self._gloo:
            self._gloo = None
            self._ending = for_good(
                f"rank {self.members[self.rank if rank is None else rank]} of this island has "
                "died, failed or stopped, so the island has left the job; start all its ranks again"
            )
            self._on_close(self._ending)
        return self._ending

    def tell(self, rank: int, message: object, seconds: float | None = None) -> None:
        body = torch.frombuffer(bytearray(msgspec.msgpack.encode(message)), dtype=torch.uint8)
        self.send(rank, torch.tensor([len(body)], device="cpu"), seconds)
        self.send(rank, body, seconds)

    def hear(self, rank: int, kind: Any) -> Any:
        self.receive(rank, length := torch.zeros(1, dtype=torch.int64, device="cpu"))
        self.receive(rank, body := torch.empty(int(length), dtype=torch.uint8, device="cpu"))
        return msgspec.msgpack.decode(body.numpy().data, type=kind)

    def send(self, rank: int, tensor: Tensor, seconds: float | None = None) -> None:
        self._move("send", rank, tensor, seconds)

    def receive(self, rank: int, tensor: Tensor, seconds: float | None = None) -> None:
        self._move("recv", rank, tensor, seconds)

    def _move(self, way: str, rank: int, tensor: Tensor, seconds: float | None) -> None:
        if not self._gloo:
            raise self.close()
        try:
            patience = timedelta(seconds=seconds) if seconds else FOR_EVER
            getattr(self._gloo, way)([tensor], rank, 0).wait(patience)
        except RuntimeError:
            raise self.close(rank) from None
