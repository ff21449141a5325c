"""How `optimizer.step()` reaches aps: through torch's own hooks, so the object stays as it was."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from aps.base.errors import UsageError
from aps.blocking.facade import Call
from aps.clientside.membership import Membership
from aps.clientside.models.tables import ModelTables
from aps.torch import groups
from aps.torch.inventory import Inventory

ATTACHED = "_aps_attached"


class Attachment(NamedTuple):
    """A model in its job."""

    member: Membership
    tables: ModelTables
    inventory: Inventory
    call: Call


def closure_of(args: Any, kwargs: Any) -> Any:
    """The one that a step was given, if any. A hook's `args` begin with the optimizer."""
    return args[1] if len(args) > 1 else kwargs.get("closure")


def with_closure_wrapped(args: Any, kwargs: Any, wrapper: Callable[[Any], Any]) -> Any:
    """What a pre-hook returns for the step to call `wrapper(closure)`, after all other hooks."""
    wrapped = torch.compiler.disable(partial(wrapper, closure_of(args, kwargs)))
    return args[:1], kwargs | {"closure": wrapped}


class Training(ABC):
    """What an attached optimizer's steps do. Each kind of algorithm is a subclass.

    `AttachedClient` makes one when it starts, and torch calls its hooks on the caller's thread. An
    optimizer has at most one, and after `detach` it is as it was before.
    """

    def __init__(self, attachment: Attachment, optimizer: Optimizer) -> None:
        self._member, self._tables, self._inventory, self._call = attachment
        self._optimizer = optimizer
        self._hooks = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after)),
        ]
        setattr(optimizer, ATTACHED, True)

    @staticmethod
    def require_free(optimizer: Optimizer) -> None:
        if hasattr(optimizer, ATTACHED):
            raise UsageError("this optimizer is attached already; stop() that client first")

    def detach(self) -> None:
        delattr(self._optimizer, ATTACHED)
        for hook in self._hooks:
            hook.remove()

    def flush(self) -> None:  # noqa: B027
        """Complete what the steps so far have kept back."""

    def finish(self) -> None:
        """No more steps will follow."""
        self.flush()

    def require_current(self) -> None:  # noqa: B027
        """Raise if sending the model's weights would undo a step."""

    @abstractmethod
    def forget(self) -> None:
        """The model and the job's weights are about to be made the same, one way or the other."""

    @abstractmethod
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any: ...

    @abstractmethod
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None: ...

    def _prepare(self) -> dict[str, int]:
        """Give each parameter that is now trained a table. Return their groups, by name."""
        tables = self._tables
        tables.refresh()
        trained = groups.trained(self._optimizer, self._inventory.tensors)
        if not trained.keys() <= tables.covered.keys():
            groups.require_trainable(self._optimizer, self._inventory.tensors)
            self._inventory.settle()
            self._call(partial(tables.extend, trained))
        return trained
