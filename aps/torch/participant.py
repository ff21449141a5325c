"""How a torch model joins a job: the checks beforehand, and the tables that it opens."""

from collections.abc import Callable
from typing import Any

from torch import nn

from aps.base.errors import UnavailableError, UsageError
from aps.clientside.keys.tables import KeyTables
from aps.clientside.models.outages import patience_of
from aps.clientside.models.tables import ModelTables
from aps.clientside.models.training import require_fit, rule_for
from aps.clientside.options import Options, flag
from aps.clientside.participant import Participant
from aps.clientside.session import Session
from aps.spec.algorithms import Algorithm, Averaging, Downpour, require_algorithm
from aps.spec.consistency import Async, Consistency
from aps.torch import groups, hooks, schedules
from aps.torch.edits import Edits
from aps.torch.embeddings import Embeddings
from aps.torch.inventory import Inventory, is_sharded
from aps.torch.island import Island
from aps.torch.link import IslandLink, Link
from aps.torch.model import TorchModel
from aps.torch.modules import BaseEmbedding
from aps.torch.spread import Parts


class ModelParticipant(Participant):
    """The half of `AttachedClient` that runs on the loop, as `aps.Client` is of a blocking one.

    Making it refuses whatever can't work in any job, and changes neither model nor optimizer.
    `on_broken` is called, on any thread, when the model's island can't go on.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        on_broken: Callable[[UnavailableError], None],
        *,
        algorithm: Algorithm,
        overlap: bool,
        scheduler: Any = None,
        group: Any = None,
        reconnect: float | None = None,
        check_finite: bool = True,
        _first_step: int | None = None,  # a trainer's
        **given: Any,
    ) -> None:
        self.inventory = inventory = Inventory(model)
        require_algorithm(algorithm)
        self.patience, self.first_step = patience_of(reconnect, given), _first_step
        options = Options.checked(**given)
        self.algorithm, self.overlap = algorithm, flag("overlap", overlap)
        self.on_servers = algorithm == Downpour()
        self._require_fit(options.consistency)
        self.optimizers = groups.listed(optimizer)
        self.schedules = schedules.by_optimizer(scheduler, self.optimizers)
        sharded = self._require_shareable(in_island=group is not None)
        self._require_trainable(options)
        check_finite = flag("check_finite", check_finite)

        island = None if group is None else Island(group, on_broken)
        if island:
            options = island.as_one_worker(options, counted=given.get("workers") is not None)
        super().__init__(options)
        self.replicas = 1 if island else _replicas(model)
        parts = (
            Parts(island.ranks, inventory.tensors, options.timeout) if island and sharded else None
        )
        self.model = TorchModel(inventory, parts)
        averaging = isinstance(algorithm, Averaging)
        self.tables = ModelTables(self._tables, self.model, check_finite, averaging=averaging)
        linked = self.model, self.tables, Edits(inventory)
        self.link = IslandLink(*linked, island, parts) if island else Link(*linked)
        keys = KeyTables(self._tables, check_finite)
        self.embeddings = Embeddings(model, keys, self.optimizers, readonly=options.readonly)

    async def start(self) -> None:
        await self._member.start(self._begin)

    async def _begin(self, session: Session) -> None:
        self._require_fit(session.consistency)
        trained = {
            name: number if self.on_servers else 0
            for number, optimizer in enumerate(self.optimizers)
            for name in groups.trained(optimizer, self.inventory)
        }
        if self.on_servers or not self.optimizers:
            rules: list[Any] = [groups.rules(optimizer)[0] for optimizer in self.optimizers]
        else:
            rules = [rule_for(self.algorithm, session.consistency)]
        await self.tables.open(session, trained, rules, self.model.origin(self.first_step or 0))

    def _require_trainable(self, options: Options) -> None:
        if self.optimizers and options.readonly:
            raise UsageError("a reader can't train; make the client without readonly=True")
        trained = [
            name for each in self.optimizers for name in groups.trained(each, self.inventory)
        ]
        groups.require_trainable(trained, self.inventory)
        for optimizer in self.optimizers:
            hooks.require_free(optimizer)
            if self.on_servers:
                groups.require_reproducible(optimizer)
        if self.on_servers:
            groups.require_apart(self.optimizers, self.inventory)

    def _require_shareable(self, *, in_island: bool) -> bool:
        """Returns whether any tensor is sharded."""
        tensors, modules = self.inventory.tensors, self.inventory.model.named_modules()
        sharded = next((name for name, tensor in tensors.items() if is_sharded(tensor)), None)
        if sharded and not in_island:
            raise UsageError(
                f"tensor {sharded!r} is sharded over several ranks; call attach() on each of them "
                "with their process group as group=, and they will be one worker",
                tensor=sharded,
            )
        if sharded and self.overlap:
            raise UsageError("overlap=True would gather a sharded model on one rank; leave it out")
        rows = next((name for name, each in modules if isinstance(each, BaseEmbedding)), None)
        if in_island and rows is not None:
            raise UsageError(
                f"embedding {rows!r} has its rows on the servers, which only one rank of group= "
                "reaches; use torch.nn.Embedding, or make each process a worker of its own"
            )
        return sharded is not None

    def _require_fit(self, mode: Consistency | None) -> None:
        if self.overlap and not (self.on_servers and mode in (None, Async())):
            raise UsageError(
                f"overlap=True is for Downpour(every=1) under Async(), not {self.algorithm} "
                f"under {mode or Async()}"
            )
        require_fit(self.algorithm, mode)


def _replicas(model: nn.Module) -> int:
    wrapper = getattr(model, "_orig_mod", model)
    return (
        wrapper.process_group.size()
        if isinstance(wrapper, nn.parallel.DistributedDataParallel)
        else 1
    )
