"""How the calls on an attached model reach its job: straight, or through an island's first rank."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from aps.base.errors import ApsError
from aps.clientside.models.tables import ModelTables
from aps.clientside.models.worker import ModelWorker, Standing
from aps.torch.edits import Edits
from aps.torch.inventory import is_sharded
from aps.torch.island import Island
from aps.torch.model import TorchModel
from aps.torch.spread import Parts

T = TypeVar("T")


class Link:
    """The client, the optimizers' hooks and the sampler all call `run`, on the thread that trains.

    `connect` joins the job. Only the process that did so has a `ModelWorker`. It also holds what
    those callers and the trainers' callbacks tell each other.
    """

    def __init__(self, model: TorchModel, tables: ModelTables, edits: Edits) -> None:
        self.model, self._tables, self.edits = model, tables, edits
        self.trains = False  # optimizers are attached
        self.paused = False  # their steps change nothing, while a trainer goes over old batches
        self.backwards = 0  # passes so far
        self.on_rest: list[Callable[[], None]] = []  # called before a barrier and at the end
        self._worker: ModelWorker | None = None
        self.leads, self.place = True, (0, 1)  # this rank in its island, and the island's size

    @property
    def standing(self) -> Standing:
        assert self._worker
        return self._worker.standing

    def connect(self, join: Callable[[], ModelWorker]) -> None:
        self.model.update()
        self.model.settle()
        self._worker = join()

    def run(
        self,
        call: str,
        action: Callable[[ModelWorker], T],
        *,
        looked: bool = False,
        whole: bool = False,
    ) -> T:
        """With `looked`, the model is just updated. With `whole`, frozen tensors may change."""
        self.model.touched = False
        try:
            return self._carry_out(call, action, looked, whole)
        finally:
            if self.model.touched:
                self.edits.mark_again()

    def any_rank(self, call: str, finding: str | None) -> str | None:
        """This finding, or the first that another rank has."""
        return finding

    def close(self) -> None:
        """This process is leaving, in order or not."""

    def _carry_out(
        self, call: str, action: Callable[[ModelWorker], T], looked: bool, whole: bool
    ) -> T:
        self._tables.member.running()
        assert self._worker
        self.model.stale = not looked
        return action(self._worker)


class IslandLink(Link):
    """Results must be plain data. Every call returns with its transfers done, if it has `parts`."""

    def __init__(
        self,
        model: TorchModel,
        tables: ModelTables,
        edits: Edits,
        island: Island,
        parts: Parts | None,
    ) -> None:
        super().__init__(model, tables, edits)
        self._island, self._parts = island, parts
        self.leads, self.place = island.leads, (island.ranks.rank, island.ranks.size)

    @property
    def standing(self) -> Standing:
        """As of the last call, so that it is the same on every rank."""
        return self._standing

    def connect(self, join: Callable[[], ModelWorker]) -> None:
        def lead() -> None:
            self._worker, self.model.touched = join(), True

        self.model.update()
        self._together("attach", lead, whole=True)

    def any_rank(self, call: str, finding: str | None) -> str | None:
        return next(filter(None, self._island.gather(call, finding)), None)

    def close(self) -> None:
        self._island.close()

    def _carry_out(
        self, call: str, action: Callable[[ModelWorker], T], looked: bool, whole: bool
    ) -> T:
        if not looked:
            self.model.update()
        return self._together(call, lambda: action(cast(ModelWorker, self._worker)), whole)

    def _together(self, call: str, action: Callable[[], T], whole: bool) -> T:
        self.model.settle()
        lead = partial(self._lead, action, whole)
        (result, standing, names), error = self._island.run(call, lead, self._parts)
        self._standing, self.model.touched = Standing(*standing), names is not None
        self._island.share(self.model.inventory.tensors[name] for name in names or ())
        if error:
            raise error
        return cast(T, result)

    def _lead(self, action: Callable[[], Any], whole: bool) -> tuple[Any, ApsError | None]:
        """A call that fails may still have pulled, so the other ranks get the same either way."""
        result = error = None
        try:
            result = action()
            if self._worker and self.model.touched and (self._parts or whole):
                self._worker.wait()
        except ApsError as caught:
            if not self._worker:
                raise
            error = caught
        assert self._worker
        tensors = self.model.inventory.tensors
        moved = tensors if whole else [*self._tables.covered, *self.model.buffers]
        names = [n for n in moved if not is_sharded(tensors[n])] if self.model.touched else None
        return (result, self._worker.standing, names), error
