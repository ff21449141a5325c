"""A torch optimizer's parameter groups: what they train, and the rules that would do the same."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from aps.base.errors import UsageError
from aps.spec.layout import FLOATS, PARTS
from aps.spec.optimizers import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop
from aps.spec.rules import Rule
from aps.torch.inventory import Inventory, dtype_of, local

RULES = {
    getattr(torch.optim, rule.__name__): rule
    for rule in (SGD, Adam, AdamW, Adamax, Adagrad, Adadelta, RMSprop)
}
WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer"}
ROUNDING = 1e-12  # a scheduler that ends at 0 can miss it on the wrong side


def listed(given: Any) -> list[Optimizer]:
    """`attach`'s optimizer, which may be None, one or several."""
    several = isinstance(given, list | tuple)
    optimizers = [_unwrapped(each) for each in (given if several else [given]) if each is not None]
    if several and not optimizers:
        raise UsageError("the list of optimizers is empty; give None to publish or follow a model")
    if len(set(map(id, optimizers))) < len(optimizers):
        raise UsageError("an optimizer is in the list twice; list each once")
    return optimizers


def _unwrapped(optimizer: Any) -> Optimizer:
    # What Hugging Face's Trainer and Lightning have
    if {kind.__name__ for kind in type(optimizer).__mro__} & WRAPPERS:
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        found = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        raise UsageError(f"attach() takes the model's torch.optim.Optimizer, not {found}")
    return optimizer


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def owned(optimizer: Optimizer, inventory: Inventory) -> set[str]:
    """The names of its parameters, frozen or not."""
    return {name for param in parameters(optimizer) if (name := inventory.names.get(id(param)))}


def trained(optimizer: Optimizer, inventory: Inventory) -> dict[str, int]:
    """The names of the parameters that a step may change, each with its group's number."""
    names, found = inventory.names, {}
    for number, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if not (param.requires_grad or param.grad is not None):
                continue
            if id(param) in names:
                found[names[id(param)]] = number
            elif param.numel():
                raise inventory.refusal_of(param) or UsageError(
                    f"the optimizer's group {number} has a parameter of shape {tuple(param.shape)} "
                    "that the attached model lacks; attach a module that holds all its parameters, "
                    "such as a torch.nn.ModuleDict"
                )
    return found


def require_trainable(names: Iterable[str], inventory: Inventory) -> None:
    owners: dict[int, str] = {}
    for name in names:
        tensor = inventory.tensors[name]
        if (dtype := dtype_of(tensor)) not in (*FLOATS, *PARTS):
            raise UsageError(
                f"parameter {name!r} is {dtype}, which aps can't train; keep it in "
                f"{', '.join(FLOATS)} or a complex type, or freeze it",
                tensor=name,
            )
        address = local(tensor).data_ptr()
        if address and (twin := owners.setdefault(address, name)) != name:
            raise UsageError(
                f"parameters {twin!r} and {name!r} share their memory, so one's updates would be "
                "lost; tie them by giving both modules the same Parameter",
                tensor=twin,
            )


def require_apart(optimizers: Sequence[Optimizer], inventory: Inventory) -> None:
    owners: dict[str, int] = {}
    for number, optimizer in enumerate(optimizers):
        for name in sorted(owned(optimizer, inventory)):
            if owners.setdefault(name, number) != number:
                raise _refusal(f"two optimizers that both step {name!r}", "give it to one of them")


def require_reproducible(optimizer: Optimizer) -> None:
    kind = type(optimizer)
    if kind not in RULES:
        known = ", ".join(rule.__name__ for rule in RULES.values())
        raise _refusal(f"{kind.__module__}.{kind.__name__}", f"use torch.optim's {known}")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise _refusal("a differentiable optimizer", "leave out differentiable=True")
    # Only Adagrad has any state before its first step.
    if any(state and state.get("step", 1) for state in optimizer.state.values()):
        what = f"the state that this {kind.__name__} has from earlier steps"
        raise _refusal(what, "drop it with optimizer.state.clear()")


def rules(optimizer: Optimizer) -> list[Rule]:
    """Each group's, with its hyperparameters of this moment."""
    kind, made = RULES[type(optimizer)], list[Rule]()
    names = [field.name for field in dataclasses.fields(kind)]
    for group in optimizer.param_groups:
        hyper = {name: group[name] for name in names if name in group}
        if -ROUNDING < hyper["lr"] < 0:
            hyper["lr"] = 0.0
        made.append(kind(**hyper))
    return made


def _refusal(what: str, fix: str) -> UsageError:
    return UsageError(
        f"the servers can't reproduce {what}; {fix}, or keep the optimizer here with "
        "algorithm=aps.Downpour(every=2) or more, aps.DiLoCo(every), aps.EASGD(every) or "
        "aps.Averaging(every)"
    )
