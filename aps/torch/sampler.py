"""A `DataLoader`'s batches, shared out by the job's controller."""

import logging
from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from aps.base import limits
from aps.base.errors import UsageError
from aps.clientside.models.worker import ModelWorker
from aps.clientside.options import flag
from aps.spec.plan import Plan, Train
from aps.torch.client import AttachedClient
from aps.torch.link import Link
from aps.torch.orders import AttachedController

log = logging.getLogger("aps")


class ReadAhead:
    """Works out which batches have been trained, from when the loader asks and the loop steps.

    A loader asks for a fixed number of batches beyond those that it has handed to the loop, and
    then once more for each that it hands over, even when there are none left. The first backward
    pass or step shows that number, since the loop has then had at least one batch. If the loop has
    had more, the number is too large, and some batches may be trained twice.
    """

    def __init__(self, link: Link) -> None:
        self.requests = 0
        self.depth: int | None = None if link.trains else 0
        self._link, self._backwards, self._steps = link, link.backwards, link.standing.steps_taken
        self._unsent: deque[tuple[int, int]] = deque()  # steps, each with the requests before it
        self._sent = 0  # requests, before the last step that the job has

    def observe(self) -> None:
        link, standing = self._link, self._link.standing
        if stepped := standing.steps_taken > self._steps:
            self._steps = standing.steps_taken
            self._unsent.append((self._steps, self.requests))
        # An island's ranks must agree, and only their steps are sure to.
        has_trained = stepped or (link.backwards > self._backwards and link.place == (0, 1))
        if self.depth is None and self.requests and has_trained:
            self.depth = self.requests - 1
        self._backwards = link.backwards
        while self._unsent and self._unsent[0][0] <= self._steps - standing.unsent:
            self._sent = self._unsent.popleft()[1]

    @property
    def in_job(self) -> int:
        """The batches whose steps the job has."""
        return max((self._sent if self._link.trains else self.requests) - (self.depth or 0), 0)

    def is_out_of(self, batches: int) -> bool:
        """With this request, will the loop have been handed all these batches?"""
        return self.depth is not None and self.requests + 1 - self.depth >= batches


class BatchSampler(Sampler[list[int]]):
    """For `DataLoader(dataset, batch_sampler=…)`. One pass over it covers all the epochs.

    A batch counts as done once the job has the step that trained on it. If its worker is lost
    before that, another worker gets it. The ranks of an island divide each batch among them.
    """

    def __init__(
        self,
        ps: AttachedClient,
        size: int,
        batch_size: int,
        *,
        epochs: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
    ) -> None:
        if not isinstance(ps, AttachedClient):
            raise UsageError(f"BatchSampler takes what attach() returns, not a {type(ps).__name__}")
        if hasattr(size, "__len__") and not hasattr(size, "__index__"):
            raise UsageError("BatchSampler takes len(dataset), not the dataset itself")
        self._size = limits.whole("the dataset's size", size, 1)
        self._batch_size = limits.whole("batch_size", batch_size, 1)
        self._seed, self._shuffle = limits.whole("seed", seed, 0), flag("shuffle", shuffle)
        batches, rest = divmod(self._size, self._batch_size)
        if not (batches := batches + bool(rest and not flag("drop_last", drop_last))):
            raise UsageError(f"drop_last leaves none of {size} items; use a smaller batch_size")
        order = f"shuffled by seed {self._seed}" if shuffle else "in order"
        label = f"{self._size} items in batches of {self._batch_size}, {order}"
        self._plan, self._link = Plan(epochs, batches, label=label), ps._link
        self._controller = AttachedController(ps._link, self._plan)
        self._order: tuple[int, NDArray[np.int64]] | None = None  # an epoch's
        self.epoch = 0  # of the latest batch
        self.position = 0  # of that batch among all the job's, for a learning rate to follow
        self._finished = False
        self._given = 0  # orders, in this pass
        self._held: deque[Train] = deque()  # the latest of those, which the job may not have
        self._again: deque[Train] = deque()  # that an earlier pass read, and never trained on
        self._begin_pass()
        self._link.on_rest.append(self._report)

    def __len__(self) -> int:
        """The batches of all workers together."""
        return self._plan.epochs * self._plan.batches_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        if self._finished:
            log.warning(
                "this BatchSampler has no batches left; one pass over it covers epochs=%d, so "
                "give it all the epochs, and loop over the DataLoader once",
                self._plan.epochs,
            )
        if self._given:  # the loader has dropped whatever it had read ahead
            self._link.run("BatchSampler", ModelWorker.flush)
            self._observe()
            untrained = list(self._held)[len(self._held) - self._to_keep() :]
            self._again.extendleft(reversed(untrained))
        self._begin_pass()
        return self

    def __next__(self) -> list[int]:
        self._observe()
        order = self._again.popleft() if self._again else self._take()
        self._read.requests += 1
        if not order:
            self._finished = True
            raise StopIteration
        self._finished, self._given = False, self._given + 1
        self._held.append(order)
        return self._items(order)

    def _begin_pass(self) -> None:
        self._read = ReadAhead(self._link)
        self._given = 0
        self._held.clear()

    def _observe(self) -> None:
        self._read.observe()
        while len(self._held) > max(self._given - self._read.in_job, 0):
            self._held.popleft()

    def _to_keep(self) -> int:
        """A loop that has been through all its batches with no training isn't going to train."""
        return 0 if self._finished and self._read.depth is None else len(self._held)

    def _take(self) -> Train | None:
        order = self._controller._take(len(self._held))
        if not order and self._held and self._read.is_out_of(self._given):
            self._link.run("BatchSampler", ModelWorker.flush)
            self._held.clear()
            order = self._controller._take(0)  # it waits, in case another worker is lost
        if not order and not self._held:
            self._link.run("BatchSampler", ModelWorker.come_up_to_date)
        return order

    def _report(self) -> None:
        """The loop is at a barrier or at its end, and has sent all its steps."""
        self._observe()
        self._controller._keep(self._to_keep() + len(self._again))

    def _items(self, order: Train) -> list[int]:
        if not self._order or self._order[0] != order.epoch:
            random = np.random.default_rng([self._seed, order.epoch])
            items = random.permutation(self._size) if self._shuffle else np.arange(self._size)
            self._order = order.epoch, items
        self.epoch, start = order.epoch, order.batches.start * self._batch_size
        self.position = order.epoch * self._plan.batches_per_epoch + order.batches.start
        batch, (rank, ranks) = self._order[1][start : start + self._batch_size], self._link.place
        share: list[int] = np.resize(batch, max(batch.size, ranks))[rank::ranks].tolist()
        return share
