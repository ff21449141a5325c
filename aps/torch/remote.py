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
from aps.clientside.transfer import Write
from aps.protocol import messages as m
from aps.protocol.frames import GRAD
from aps.spec.consistency import Sync
from aps.spec.rules import Rule
from aps.torch import groups
from aps.torch.buffers import share_buffers
from aps.torch.inventory import first_non_finite
from aps.torch.part import Part
from aps.torch.tables import Tables
from aps.torch.training import Call, Training, with_closure_wrapped

log = logging.getLogger("aps")

Gradients = Mapping[str, Tensor]


class Remote(Training):
    def __init__(self, tables: Tables, optimizer: Optimizer, call: Call) -> None:
        super().__init__(tables, optimizer, call)
        _, after = self._hooks  # it restores the gradients, so the user's hooks must follow it
        hooks: Any = optimizer._optimizer_step_post_hooks
        hooks.move_to_end(after.id, last=False)
        self._hooks.append(
            optimizer.register_load_state_dict_post_hook(groups.require_reproducible)
        )
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._equipped: set[tuple[int, Part, tuple[str, ...]]] = set()  # by session and state
        self._edits = self._count_edits()
        self._warned = False
        resumed = tables.member.options.restarted and tables.main.binding.version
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
        trained, tables = self._prepare(), self._tables
        self._notice_edits()
        if self._first_lr is not None:
            self._notice_rewind()
        gradients = self._gradients(trained)
        broken = gradients and tables.check_finite and first_non_finite(gradients)
        rules = groups.rules(self._optimizer)
        self._equip(rules)
        specs, rank = tuple(rule.spec() for rule in rules), tables.member.session.rank or 0
        terms = {
            part: m.Terms(
                rules=specs, groups=tuple(trained.get(n, 0) for n in part.layout.names), rank=rank
            )
            for part in tables.trained
        }
        try:
            self._transfer(None if broken else gradients, terms)
        finally:
            self._edits = self._count_edits()
        if broken:
            tables.member.session.queue.meter.refused += 1
            raise NonFiniteError(
                f"the gradient of {broken!r} holds NaN or infinity, so nothing was sent; "
                "skip this step, or lower the learning rate"
            )

    def _gradients(self, trained: Mapping[str, int]) -> Gradients | None:
        """None if a GradScaler has found an overflow, which it leaves to a fused optimizer."""
        if getattr(self._optimizer, "found_inf", None):
            return None
        tensors = self._tables.inventory.tensors
        found = {name: grad for name in trained if (grad := tensors[name].grad) is not None}
        if (scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            for grad in found.values():
                grad.div_(scale.to(grad.device))
        return {name: grad.to_dense() for name, grad in found.items()}

    def _transfer(self, gradients: Gradients | None, terms: Mapping[Part, m.Terms]) -> None:
        tables = self._tables
        moves = [
            (part, self._write(part, gradients, terms[part]), part.binding.target())
            for part in terms
        ]
        share = share_buffers(tables, in_step=isinstance(tables.main.mode, Sync))

        async def step() -> None:
            pulls = [part.push_and_pull(write, target) for part, write, target in moves]
            try:
                await share()
                await tables.member.wait()
            except asyncio.CancelledError:
                for pull in pulls:
                    pull.cancel()
                raise

        self._call(step)
        # As after torch's own step, a backward pass through an older graph is then an error.
        torch.autograd.graph.increment_version(tables.inventory.tensors[n] for n in tables.covered)

    @staticmethod
    def _write(part: Part, gradients: Gradients | None, terms: m.Terms) -> Write:
        """With no gradients it is a refusal, which lets the other workers' round go on."""
        owed = bool(part.binding.table and part.binding.table.paced)
        return Write(GRAD, part.gradients(gradients or {}), owed, terms, refused=gradients is None)

    def _equip(self, rules: Sequence[Rule]) -> None:
        """Have the servers compile what is new, such as a momentum that was 0 until now."""
        session = self._tables.member.session
        for state, rule in {rule.live_state(): rule for rule in rules}.items():
            for part in self._tables.trained:
                if session.monitor.error or (session.id, part, state) not in self._equipped:
                    self._call(partial(_change, part, m.Equip(0, "push", (rule.spec(),))))
                    self._equipped.add((self._tables.member.session.id, part, state))

    def _count_edits(self) -> dict[str, int]:
        tensors = self._tables.inventory.tensors
        return {name: tensors[name]._version for name in self._tables.covered}

    def _notice_edits(self) -> None:
        tensors = self._tables.inventory.tensors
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
                self._tables.main.binding.version,
                first,
            )


async def _change(part: Part, change: m.Equip) -> None:
    await part.binding.live().change(change)
