"""How a torch model joins a job: the checks beforehand, and the tables that it opens."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from aps.base.errors import UsageError
from aps.clientside.keys.tables import KeyTables
from aps.clientside.models.tables import ModelTables
from aps.clientside.options import Options, flag
from aps.clientside.participant import Participant
from aps.clientside.session import Session
from aps.spec import rules
from aps.spec.algorithms import (
    EASGD,
    Algorithm,
    Averaging,
    DiLoCo,
    Downpour,
    outer_rule,
    require_algorithm,
)
from aps.spec.consistency import Async, Bounded, Consistency, Sync
from aps.spec.optimizers import Add
from aps.torch import groups
from aps.torch.embeddings import Embeddings
from aps.torch.inventory import Inventory
from aps.torch.training import Training


class ModelParticipant(Participant):
    """The half of `AttachedClient` that runs on the loop, as `aps.Client` is of a blocking one.

    Making it refuses whatever can't work in any job, and changes neither model nor optimizer.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        *,
        algorithm: Algorithm,
        overlap: bool,
        check_finite: bool = True,
        **given: Any,
    ) -> None:
        self.inventory = Inventory(model)
        require_algorithm(algorithm)
        super().__init__(options := Options.checked(**given))
        self.algorithm, self.overlap = algorithm, flag("overlap", overlap)
        self._require_fit(options.consistency)
        self.optimizer = None if optimizer is None else groups.unwrapped(optimizer)
        self._rule = self._checked_rule(self.optimizer) if self.optimizer else None
        check_finite = flag("check_finite", check_finite)
        self.tables = ModelTables(self._tables, self.inventory, check_finite)
        keys = KeyTables(self._tables, check_finite)
        self.embeddings = Embeddings(model, keys, self.optimizer, readonly=options.readonly)

    async def start(self) -> None:
        await self._member.start(self._begin)

    async def _begin(self, session: Session) -> None:
        self._require_fit(session.consistency)
        optimizer, rule = self.optimizer, self._rule
        trained = groups.trained(optimizer, self.inventory.tensors) if optimizer else {}
        if optimizer and isinstance(self.algorithm, DiLoCo):
            rule = outer_rule(self.algorithm, session.consistency)
        await self.tables.open(session, trained, rule)
        self.inventory.watch()

    def _checked_rule(self, optimizer: Optimizer) -> rules.Optimizer | None:
        """For the trained tables, unless it depends on the job's consistency or there is none."""
        self._member.require_worker("train")
        groups.require_trainable(optimizer, self.inventory.tensors)
        Training.require_free(optimizer)
        if self.algorithm == Downpour():
            groups.require_reproducible(optimizer)
            return groups.rules(optimizer)[0]
        return Add() if isinstance(self.algorithm, Downpour) else None

    def _require_fit(self, mode: Consistency | None) -> None:
        algorithm = self.algorithm
        if self.overlap and (algorithm != Downpour() or mode not in (None, Async())):
            raise UsageError(
                f"overlap=True is for Downpour(every=1) under Async(), not {algorithm} "
                f"under {mode or Async()}"
            )
        for kind, unfit, fit in (EASGD, Sync, "Bounded"), (Averaging, Bounded, "Sync"):
            if isinstance(algorithm, kind) and isinstance(mode, unfit):
                raise UsageError(f"{kind.__name__} can't run under {mode}; use Async() or {fit}()")
