"""How `optimizer.step()` reaches aps: through torch's own hooks, so the object stays as it was."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from aps.base.errors import MismatchError, UsageError
from aps.torch import groups
from aps.torch.link import Link
from aps.torch.neighbours import Neighbour
from aps.torch.schedules import Schedule

log = logging.getLogger("aps")

ATTACHED = "_aps_attached"
FEW = 4  # optimizers. With more, parameters are watched only between whole steps.
BACKWARDS_PER_LOOK = 100  # with no step, since nothing else may ever call aps


class Attachment(NamedTuple):
    """A model that is trained in a job."""

    link: Link
    neighbour: Neighbour
    optimizers: list[Optimizer]
    schedules: dict[Optimizer, Schedule]
    replicas: int  # the ranks of its DistributedDataParallel, if they are not an island
    expected: int  # workers


def closure_of(args: Any, kwargs: Any) -> Any:
    """The one that a step was given, if any. A hook's `args` begin with the optimizer."""
    return args[1] if len(args) > 1 else kwargs.get("closure")


def with_closure_wrapped(args: Any, kwargs: Any, wrapper: Callable[[Any], Any]) -> Any:
    """What a pre-hook returns for the step to call `wrapper(closure)`, after all other hooks."""
    wrapped = torch.compiler.disable(partial(wrapper, closure_of(args, kwargs)))
    return args[:1], kwargs | {"closure": wrapped}


def require_free(optimizer: Optimizer) -> None:
    if hasattr(optimizer, ATTACHED):
        raise UsageError("this optimizer is attached already; stop() that client first")


class Hooks(ABC):
    """What the attached optimizers' steps do. A subclass has them run on the servers, or here.

    `AttachedClient` makes one when it starts, and torch calls it on the thread that trains. With
    several optimizers, a whole step ends when each has had its turn, or when one has another.
    After `detach`, the optimizers are as they were before.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._link, self._neighbour = attachment.link, attachment.neighbour
        self._optimizers, self._schedules = attachment.optimizers, attachment.schedules
        self._replicas, self._expected = attachment.replicas, attachment.expected
        self._edits, self._inventory = self._link.edits, self._link.model.inventory
        self._turns: set[Optimizer] = set()  # in this whole step
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._trained: set[str] = set()  # at any time
        self._warned: set[str] = set()
        self._backwards = 0
        self._handles: list[RemovableHandle] = []
        for optimizer in self._optimizers:
            self._trained.update(groups.trained(optimizer, self._inventory))
            before = optimizer.register_step_pre_hook(torch.compiler.disable(self._on_step))
            after = optimizer.register_step_post_hook(torch.compiler.disable(self._on_stepped))
            # It restores the gradients, so the user's hooks must follow it.
            self._order(optimizer._optimizer_step_post_hooks, after.id)
            self._handles += before, after
            setattr(optimizer, ATTACHED, True)
        tensors = self._inventory.tensors.values()
        if (first := next((each for each in tensors if each.requires_grad), None)) is not None:
            on_backward = torch.compiler.disable(self._on_backward)
            self._handles.append(first.register_post_accumulate_grad_hook(on_backward))
        self._edits.mark()

    def detach(self) -> None:
        for optimizer in self._optimizers:
            delattr(optimizer, ATTACHED)
        for handle in self._handles:
            handle.remove()

    def pause_for_call(self) -> bool:
        """Before a barrier or the end. Returns whether there are edits for the job to be sent."""
        with contextlib.suppress(MismatchError):  # it is raised if a transfer needs the tensor
            self._link.model.update()
            self._notice_edits()
        return False

    @abstractmethod
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any: ...

    @abstractmethod
    def _after(self, optimizer: Optimizer) -> None: ...

    @abstractmethod
    def _on_edit(self, name: str) -> None:
        """A parameter that the job trains has changed outside a step."""

    @abstractmethod
    def _rule_of(self, optimizer: Optimizer) -> int:
        """Its number, among the rules that the tables were opened with."""

    def _order(self, hooks: Any, ours: int) -> None:  # noqa: B027
        """Put our post-hook in its place among the optimizer's."""

    def _on_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._link.paused:
            return self._before(optimizer, args, kwargs)
        if closure_of(args, kwargs):
            return with_closure_wrapped(args, kwargs, partial(self._skip, optimizer))
        return self._skip(optimizer, None)

    def _on_stepped(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        while self._hidden:
            param, grad = self._hidden.pop()
            param.grad = grad
        if not self._link.paused:
            self._after(optimizer)

    def _on_backward(self, param: Tensor) -> None:
        self._backwards += 1
        self._link.backwards += 1
        if not self._backwards % BACKWARDS_PER_LOOK and (edited := self._edits.found()):
            self._on_stray(edited[0])

    def _skip(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss = closure() if closure else None
        self._hide_gradients(optimizer)
        return loss

    def _hide_gradients(self, optimizer: Optimizer) -> None:
        """Then the optimizer's own step finds nothing to do."""
        self._hidden = [(param, param.grad) for param in groups.parameters(optimizer)]
        for param, _ in self._hidden:
            param.grad = None

    def _begin_turn(self, optimizer: Optimizer) -> dict[str, int]:
        """Be ready for this optimizer's step. Returns its parameters' groups, by name."""
        link, self._backwards = self._link, 0
        link.model.update()
        trained = groups.trained(optimizer, self._inventory)
        if not link.standing.steps_taken:
            self._check_first_step()
        self._notice_edits()
        self._edits.clear()
        if not trained.keys() <= self._trained:
            groups.require_trainable(trained, self._inventory)
            link.model.settle()
            self._trained.update(trained)
        rules = dict.fromkeys(trained, self._rule_of(optimizer))
        link.run("step", lambda worker: worker.prepare(rules), looked=True)
        if schedule := self._schedules.get(optimizer):
            schedule.before_step(link.standing)
        return trained

    def _end_turn(self, optimizer: Optimizer) -> None:
        if schedule := self._schedules.get(optimizer):
            schedule.after_step(self._link.standing)
        if not self._turns or len(self._optimizers) <= FEW:
            self._edits.mark()

    def _take_turn(self, optimizer: Optimizer) -> bool:
        """Does it complete a whole step?"""
        self._turns.add(optimizer)
        if complete := len(self._turns) == len(self._optimizers):
            self._turns.clear()
        return complete

    def _check_first_step(self) -> None:
        if self._link.leads:
            self._neighbour.note_step()
        replicas, expected, standing = self._replicas, self._expected, self._link.standing
        way_out = "give attach() its process group as group=, on every rank"
        if replicas > 1 and (
            expected < replicas or (expected == replicas and not standing.gathered)
        ):
            raise UsageError(
                f"not all {replicas} ranks of this DistributedDataParallel are workers of the job, "
                f"so they would drift apart; {way_out}"
            )
        if replicas > 1 and not standing.in_rounds:
            self._warn(f"the ranks of this DistributedDataParallel will drift apart; {way_out}")

    def _notice_edits(self) -> None:
        if edited := self._edits.found():
            others, tensors = self._neighbour.trained_by_others, self._inventory.tensors
            if name := next((name for name in edited if name in self._trained), None):
                self._on_edit(name)
            strays = (n for n in edited if n not in self._trained and id(tensors[n]) not in others)
            if name := next(strays, None):
                self._on_stray(name)

    def _on_stray(self, name: str) -> None:
        self._warn(
            "parameter %r was changed here, but not by an attached optimizer, so the job loses "
            "that; load weights before attach(), give attach() a list with any other or new "
            "optimizer, or follow a change with send_param() and wait()",
            name,
        )

    def _warn(self, text: str, *values: object) -> None:
        """Each text is logged once."""
        if text not in self._warned:
            self._warned.add(text)
            log.warning(text, *values)
