"""`Downpour(every=1)`: the optimizers run on the servers, and those here find nothing to do."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from aps.clientside.models.table import StepRules
from aps.clientside.models.worker import ModelWorker
from aps.torch import groups
from aps.torch.hooks import Attachment, Hooks, with_closure_wrapped
from aps.torch.inventory import first_non_finite, is_sharded, local
from aps.torch.model import as_reals
from aps.torch.state import WatchedState


class ServerHooks(Hooks):
    """Each step pushes the gradients with the optimizer's hyperparameters, and pulls the weights.

    Each optimizer has tables of its own. The gradients are hidden while the optimizer's own step
    runs, and are put back before the user's hooks see them. `reset(optimizer)` clears that one's
    state on the servers.
    """

    def __init__(
        self,
        attachment: Attachment,
        reset: Callable[[Optimizer], None],
        *,
        check_finite: bool,
        restarted: bool,
    ) -> None:
        super().__init__(attachment)
        self._reset, self._check_finite = reset, check_finite
        self._states = {each: WatchedState.install(each) for each in self._optimizers}
        self._handles += [
            each.register_load_state_dict_post_hook(self._on_load) for each in self._optimizers
        ]
        self._stepped: dict[Optimizer, None] = {}  # in the order of their first steps
        self._to_skip: set[Optimizer] = set()
        self._absences = 0
        resumed = restarted and self._link.standing.version
        self._first_lrs = {each: _lr(each) for each in self._optimizers if resumed}
        self._started_over: set[Optimizer] = set()

    def detach(self) -> None:
        super().detach()
        for optimizer, state in self._states.items():
            if optimizer.state is state:
                optimizer.state = state.plain()

    def _order(self, hooks: Any, ours: int) -> None:
        hooks.move_to_end(ours, last=False)

    def _rule_of(self, optimizer: Optimizer) -> int:
        return self._optimizers.index(optimizer)

    def _on_edit(self, name: str) -> None:
        self._on_stray(name)

    def _on_load(self, optimizer: Optimizer) -> None:
        groups.require_reproducible(optimizer)
        self._states[optimizer] = WatchedState.install(optimizer)
        if optimizer in self._stepped and _has_state(optimizer):
            self._warn(
                "load_state_dict() doesn't reach this optimizer's state, which is on the servers; "
                "reset_optimizer() clears that"
            )

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        # In the closure, the step comes after the user's own closure and all of their hooks.
        return with_closure_wrapped(args, kwargs, partial(self._close, optimizer))

    def _after(self, optimizer: Optimizer) -> None:
        state = self._states[optimizer]
        state.cleared = state.edited = False

    def _close(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            trained = self._begin_turn(optimizer)
            try:
                self._notice_resets(optimizer)
                self._notice_old_schedule(optimizer)
                self._stepped[optimizer] = None
                if not self._sits_out(optimizer):
                    self._step(optimizer, trained)
            finally:
                self._end_turn(optimizer)
        self._hide_gradients(optimizer)
        return loss

    def _step(self, optimizer: Optimizer, trained: Mapping[str, int]) -> None:
        link, tensors = self._link, self._inventory.tensors
        gradients = self._gradients(optimizer, trained)
        broken = None
        if gradients is not None and self._check_finite:
            own = {name: local(gradient) for name, gradient in gradients.items()}
            broken = link.any_rank("step", first_non_finite(own))
        lent = None if gradients is None or broken else link.model.lend("grad", gradients)
        rules, names = groups.rules(optimizer), self._names_of(optimizer)
        missed = 0 if optimizer in self._schedules else link.standing.missed
        specs = tuple(rule.spec() for rule in rules)
        step_rules = StepRules(specs, trained, missed, optimizer in self._started_over)
        again = optimizer in self._turns
        buffers = self._take_turn(optimizer) or again

        def push(worker: ModelWorker) -> None:
            worker.push(names, lent, rules, step_rules, buffers=buffers)
            if broken:
                raise worker.refused(broken)

        try:
            link.run("step", push, looked=True)
        finally:
            link.model.lend("grad", {})
        # As after torch's own step, a backward pass through an older graph is then an error.
        torch.autograd.graph.increment_version(tensors[name] for name in trained)

    def _gradients(
        self, optimizer: Optimizer, trained: Mapping[str, int]
    ) -> dict[str, Tensor] | None:
        """None if a GradScaler has found an overflow, which it leaves to a fused optimizer."""
        if getattr(optimizer, "found_inf", None):
            return None
        tensors = self._inventory.tensors
        found = {name: grad for name in trained if (grad := tensors[name].grad) is not None}
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            for grad in found.values():
                local(grad).div_(scale.to(grad.device))
        return {name: _plain(grad, tensors[name]) for name, grad in found.items()}

    def _names_of(self, optimizer: Optimizer) -> set[str] | None:
        """Those whose tables it steps. The first takes any that only other workers train."""
        if len(self._optimizers) == 1:
            return None
        if optimizer is not self._optimizers[0]:
            return groups.owned(optimizer, self._inventory)
        others = (groups.owned(each, self._inventory) for each in self._optimizers[1:])
        return set(self._inventory.tensors).difference(*others)

    def _sits_out(self, optimizer: Optimizer) -> bool:
        """Rounds take a worker back at the start of a whole step, so it skips the rest of one."""
        if (standing := self._link.standing).absences != self._absences:
            self._absences = standing.absences
            self._to_skip = set(self._optimizers if standing.in_rounds else ())
            self._turns.clear()
        if optimizer is next(iter(self._stepped)):
            self._to_skip.clear()
        skips = optimizer in self._to_skip
        self._to_skip.discard(optimizer)
        return skips

    def _notice_resets(self, optimizer: Optimizer) -> None:
        state, stepped = self._states[optimizer], optimizer in self._stepped
        if replaced := optimizer.state is not state:
            self._states[optimizer] = WatchedState.install(optimizer)
        if not stepped:
            if optimizer in self._neighbour.new_optimizers and _has_state(optimizer):
                self._warn(
                    "this optimizer is new, but goes on from the last one's state, which is on the "
                    "servers; to begin afresh, call reset_optimizer() after attach()"
                )
        elif state.cleared or (replaced and not optimizer.state):
            self._reset(optimizer)
            if _has_state(optimizer):
                self._warn(
                    "optimizer.state was cleared, so its state on the servers is reset, for every "
                    "worker; reset_optimizer() does the same without this warning"
                )
        elif (state.edited or replaced) and _has_state(optimizer):
            self._warn(
                "the loop has reached into optimizer.state, but the servers have that state and "
                "keep it; reset_optimizer() clears all of it"
            )

    def _notice_old_schedule(self, optimizer: Optimizer) -> None:
        if optimizer in self._schedules or "initial_lr" not in optimizer.param_groups[0]:
            return  # a scheduler adds that key
        standing = self._link.standing
        if self._first_lrs.pop(optimizer, None) == _lr(optimizer):
            self._started_over.add(optimizer)
            self._warn(
                "this worker has resumed at version %d with lr %g; if its scheduler has started "
                "over, give that to attach() as scheduler=, since its rate may apply to the job",
                *(standing.version, _lr(optimizer)),
            )


def _lr(optimizer: Optimizer) -> float:
    return float(optimizer.param_groups[0]["lr"])


def _has_state(optimizer: Optimizer) -> bool:
    return any(rule.live_state() for rule in groups.rules(optimizer))


def _plain(gradient: Any, param: Any) -> Tensor:
    if not is_sharded(gradient):
        return as_reals(gradient.to_dense())
    placed: Tensor = gradient.redistribute(placements=param.placements)
    return placed
