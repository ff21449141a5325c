"""The ranks of a DDP or FSDP2 model, as one worker.

Every rank makes the same calls. The first alone is in the job, and carries each call out while the
others wait and serve their parts of the model. Then all get its result, or its error.
"""

import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, distributed

from aps.base import errors
from aps.base.errors import ApsError, UnavailableError, UsageError
from aps.clientside.options import Options
from aps.torch.ranks import Ranks
from aps.torch.spread import Access, Parts

Ending = tuple[Any, ApsError | None]  # a result as plain data, and any error that goes with it


class Outcome(Struct, tag=True):
    result: Any = None
    error: tuple[str, str, dict[str, str | None]] | None = None  # its kind, text and fields


class Island:
    """If any rank dies or fails, every other raises `UnavailableError` from then on."""

    def __init__(self, group: Any, on_close: Callable[[UnavailableError], None]) -> None:
        self.ranks, self._group = Ranks(group, on_close), group
        self.leads = not self.ranks.rank

    def as_one_worker(self, options: Options, *, counted: bool) -> Options:
        """torchrun numbers ranks. Islands are numbered only if `aps run` starts each torchrun."""
        numbers = self.gather("attach", os.environ.get("APS_RANK", "").strip())
        numbered = all(number and number == numbers[0] for number in numbers)
        workers = options.workers if counted or numbered else 1
        return dataclasses.replace(
            options, rank=options.rank if numbered else None, workers=workers
        )

    def gather(self, call: str, value: Any) -> list[Any]:
        """Every rank's `value`."""
        values: list[Any] = self._meet(call, value, lambda values: (values, None), None)[0]
        return values

    def run(self, call: str, action: Callable[[], Ending], parts: Parts | None) -> Ending:
        """The first rank does `action`. An error that it raises is raised on every rank."""
        return self._meet(call, None, lambda _: action(), parts)

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the first one's values. These go by the model's own group."""
        try:
            for tensor in map(Tensor.detach, tensors):
                dense = tensor.contiguous()
                data = dense.reshape(-1).view(torch.uint8)
                distributed.broadcast(data, self.ranks.members[0], self._group)
                if dense is not tensor and not self.leads:
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.copy_(dense)
        except RuntimeError as error:
            self.close()
            raise errors.for_good(
                f"a rank of this island has died or failed; start all its ranks again ({error})"
            ) from None

    def close(self) -> None:
        self.ranks.close()

    def _meet(
        self, call: str, value: Any, action: Callable[[list[Any]], Ending], parts: Parts | None
    ) -> Ending:
        try:
            if self.leads:
                result, error = self._lead(call, value, action)
            else:
                result, error = self._follow(call, value, parts)
        except BaseException:  # this rank is no longer in step with the others
            self.close()
            raise
        if error and result is None:
            raise error
        return result, error

    def _lead(self, call: str, value: Any, action: Callable[[list[Any]], Ending]) -> Ending:
        others = range(1, self.ranks.size)
        arrivals = [(call, value), *(self.ranks.hear(rank, tuple[str, Any]) for rank in others)]
        try:
            self._require_same([name for name, _ in arrivals])
            result, error = action([each for _, each in arrivals])
        except ApsError as raised:
            result, error = None, raised
        told = (type(error).__name__, str(error), errors.fields(error)) if error else None
        for rank in others:
            self.ranks.tell(rank, Outcome(result, told))
        return result, error

    def _follow(self, call: str, value: Any, parts: Parts | None) -> Ending:
        self.ranks.tell(0, (call, value))
        while isinstance(message := self.ranks.hear(0, Access | Outcome), Access):
            assert parts
            parts.serve(message)
        if not message.error:
            return message.result, None
        kind, text, fields = message.error
        return message.result, getattr(errors, kind, ApsError)(text, **fields)

    def _require_same(self, calls: list[str]) -> None:
        for member, call in zip(self.ranks.members, calls, strict=True):
            if call != calls[0]:
                raise UsageError(
                    f"rank {self.ranks.members[0]} of this island is in {calls[0]}(), but rank "
                    f"{member} is in {call}(); make the same calls on every rank of group="
                )
