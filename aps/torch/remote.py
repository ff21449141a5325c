"""`Downpour(every=1)`: the optimizer runs on the servers, and the one here finds nothing to do."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from aps.base.errors import NonFiniteError
from aps.clientside.models.table import StepRules
from aps.spec.rules import Rule
from aps.torch import groups
from aps.torch.buffers import share_buffers
from aps.torch.inventory import first_non_finite
from aps.torch.training import Attachment, Training, with_closure_wrapped

log = logging.getLogger("aps")

Gradients = Mapping[str, Tensor]


class ServerTraining(Training):
    """Each step pushes the gradients with the optimizer's hyperparameters, and pulls the weights.

    The gradients are hidden while the optimizer's own step runs, so it changes nothing, and are
    put back before the user's hooks see them.
    """

    def __init__(self, attachment: Attachment, optimizer: Optimizer) -> None:
        super().__init__(attachment, optimizer)
        _, after = self._hooks  # it restores the gradients, so the user's hooks must follow it
        hooks: Any = optimizer._optimizer_step_post_hooks
        hooks.move_to_end(after.id, last=False)
        self._hooks.append(
            optimizer.register_load_state_dict_post_hook(groups.require_reproducible)
        )
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._edits = self._count_edits()
        self._warned = False
        resumed = self._member.options.restarted and self._tables.main.version
        self._first_lr = float(optimizer.param_groups[0]["lr"]) if resumed else None

    def finish(self) -> None:
        self._notice_edits()
        super().finish()

    def forget(self) -> None:
        self._edits = {}

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        # In the closure, the step comes after the user's own closure and all of their hooks.
        return with_closure_wrapped(args, kwargs, self._close)

    def _close(self, closure: Callable[[], Any] | None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            self._step()
        params = (param for group in self._optimizer.param_groups for param in group["params"])
        self._hidden = [(param, param.grad) for param in params]
        for param, _ in self._hidden:
            param.grad = None
        return loss

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        while self._hidden:
            param, grad = self._hidden.pop()
            param.grad = grad

    def _step(self) -> None:
        trained = self._prepare()
        self._notice_edits()
        if self._first_lr is not None:
            self._notice_rewind()
        gradients = self._gradients(trained)
        broken = gradients and self._tables.check_finite and first_non_finite(gradients)
        rules = groups.rules(self._optimizer)
        self._equip(rules)
        step_rules = StepRules(tuple(rule.spec() for rule in rules), trained)
        try:
            self._transfer(None if broken else gradients, step_rules)
        finally:
            self._edits = self._count_edits()
        if broken:
            self._member.count_refusal()
            raise NonFiniteError(
                f"the gradient of {broken!r} holds NaN or infinity, so nothing was sent; "
                "skip this step, or lower the learning rate",
                table=self._tables.main.name,
                tensor=broken,
            )

    def _gradients(self, trained: Mapping[str, int]) -> Gradients | None:
        """None if a GradScaler has found an overflow, which it leaves to a fused optimizer."""
        if getattr(self._optimizer, "found_inf", None):
            return None
        tensors = self._inventory.tensors
        found = {name: grad for name in trained if (grad := tensors[name].grad) is not None}
        if (scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            for grad in found.values():
                grad.div_(scale.to(grad.device))
        return {name: grad.to_dense() for name, grad in found.items()}

    def _transfer(self, gradients: Gradients | None, rules: StepRules) -> None:
        tables, main = self._tables, self._tables.main
        steps = [table.gradient_step(gradients, rules) for table in tables.trained]
        share = share_buffers(tables, self._inventory, in_step=main.mode.gathers)

        async def step() -> None:
            pulls = [queue() for queue in steps]
            try:
                await share()
                await self._member.wait()
            except asyncio.CancelledError:
                for pull in pulls:
                    pull.cancel()
                raise

        self._call(step)
        # As after torch's own step, a backward pass through an older graph is then an error.
        torch.autograd.graph.increment_version(self._inventory.tensors[n] for n in tables.covered)

    def _equip(self, rules: Sequence[Rule]) -> None:
        """Have the servers compile what is new, such as a momentum that was 0 until now."""
        for rule in {rule.live_state(): rule for rule in rules}.values():
            for table in self._tables.trained:
                if not table.is_equipped(rule):
                    self._call(partial(table.equip, rule))

    def _count_edits(self) -> dict[str, int]:
        tensors = self._inventory.tensors
        return {name: tensors[name]._version for name in self._tables.covered}

    def _notice_edits(self) -> None:
        tensors = self._inventory.tensors
        for name, edits in self._edits.items():
            if tensors[name]._version != edits and not self._warned:
                self._warned = True
                log.warning(
                    "parameter %r was changed here, but not by the attached optimizer, so the job "
                    "loses that; load weights before attach(), attach() any new optimizer, or "
                    "follow a change with send_param() and wait()",
                    name,
                )

    def _notice_rewind(self) -> None:
        group, first, self._first_lr = self._optimizer.param_groups[0], self._first_lr, None
        if "initial_lr" in group and group["lr"] == first:  # a scheduler adds that key
            log.warning(
                "this worker has resumed at version %d with lr %g; if its scheduler has started "
                "over, step that forward by ps.version, since its rate applies to the whole job",
                self._tables.main.version,
                first,
            )
