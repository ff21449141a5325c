"""A torch optimizer's parameter groups: what they train, and the rules that would do the same."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from aps.base.errors import UsageError
from aps.spec.optimizers import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop
from aps.spec.rules import Rule

RULES = {
    getattr(torch.optim, rule.__name__): rule
    for rule in (SGD, Adam, AdamW, Adamax, Adagrad, Adadelta, RMSprop)
}
ROUNDING = 1e-12  # a scheduler that ends at 0 can miss it on the wrong side


def unwrapped(optimizer: Any) -> Optimizer:
    if type(optimizer).__name__ == "AcceleratedOptimizer":  # what Hugging Face's Trainer has
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        found = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        raise UsageError(f"attach() takes the model's torch.optim.Optimizer, not {found}")
    return optimizer


def trained(optimizer: Optimizer, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The names of the parameters that a step may change, each with its group's number."""
    names, found = {id(tensor): name for name, tensor in tensors.items()}, {}
    for number, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if not (param.requires_grad or param.grad is not None) or not param.numel():
                continue
            if id(param) not in names:
                raise UsageError(
                    f"the optimizer's group {number} has a parameter of shape {tuple(param.shape)} "
                    "that the attached model lacks; attach a module that holds all its parameters, "
                    "such as a torch.nn.ModuleDict"
                )
            found[names[id(param)]] = number
    return found


def require_trainable(optimizer: Optimizer, tensors: Mapping[str, Tensor]) -> None:
    owners: dict[int, str] = {}
    for name in trained(optimizer, tensors):
        if (twin := owners.setdefault(tensors[name].data_ptr(), name)) != name:
            raise UsageError(
                f"parameters {twin!r} and {name!r} share their memory, so one's updates would be "
                "lost; tie them by giving both modules the same Parameter",
                tensor=twin,
            )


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
