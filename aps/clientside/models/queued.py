"""The calls that only queue, such as `send_param`, kept until their work is known to be done."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from aps.clientside.binding import Queue
from aps.coq import Operation

Puts = Sequence[Callable[[], Operation]]  # for the loop to call


@dataclass
class QueuedCall:
    prepare: Callable[[], Puts]
    moves_weights: bool
    puts: int
    operations: list[Operation] = field(default_factory=list)  # as the loop makes them

    @property
    def succeeded(self) -> bool:
        return sum(each.done() and not each.error for each in self.operations) == self.puts


class QueuedCalls:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._calls: list[QueuedCall] = []

    @property
    def unfinished(self) -> bool:
        return not all(call.succeeded for call in self._calls)

    def add(self, prepare: Callable[[], Puts], *, moves_weights: bool) -> None:
        call = QueuedCall(prepare, moves_weights, len(puts := prepare()))
        for put in puts:
            self._queue(partial(_record, put, call))
        self._calls = [*(each for each in self._calls if not each.succeeded), call]

    def repeat_failed(self) -> bool:
        """Call it when the queue is empty. Returns whether any of them moves the weights."""
        failed, self._calls = [call for call in self._calls if not call.succeeded], []
        for call in failed:
            self.add(call.prepare, moves_weights=call.moves_weights)
        return any(call.moves_weights for call in failed)

    def note_step(self) -> None:
        """The weights are no longer those that an earlier call was about."""
        self._calls = [call for call in self._calls if not call.moves_weights]

    def clear(self) -> None:
        self._calls = []


def _record(put: Callable[[], Operation], call: QueuedCall) -> None:
    call.operations.append(put())
