"""The algorithms whose optimizers stay here, and meet the servers every few steps."""

from typing import Any

from torch.optim import Optimizer

from aps.spec.algorithms import Algorithm, DiLoCo
from aps.torch.hooks import Attachment, Hooks


class LocalHooks(Hooks):
    """An edit to a trained parameter travels with the next meeting, as a step's change does."""

    def __init__(self, attachment: Attachment, algorithm: Algorithm) -> None:
        super().__init__(attachment)
        self._algorithm = algorithm
        self._stepping: set[Optimizer] = set()
        self._edited: str | None = None  # since the last step
        self._edited_before = False  # between two steps, as by a loop that clamps its weights

    def pause_for_call(self) -> bool:
        super().pause_for_call()
        if self._turns:
            self._count()
        edited, self._edited = self._link.any_rank("barrier", self._edited), None
        if not edited or self._link.standing.unsent or isinstance(self._algorithm, DiLoCo):
            return False
        # A single edit may be the run's best weights, which the job isn't meant to have.
        if not self._edited_before:
            self._on_stray(edited)
        return self._edited_before

    def _rule_of(self, optimizer: Optimizer) -> int:
        return 0

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._begin_turn(optimizer)
        self._edited_before |= bool(self._edited and self._link.standing.steps_taken)
        self._edited = None
        if optimizer in self._turns:
            self._count()
        self._stepping.add(optimizer)

    def _after(self, optimizer: Optimizer) -> None:
        # A subclass that calls its parent's step has the hooks run twice.
        if optimizer not in self._stepping:
            return
        self._stepping.remove(optimizer)
        if self._take_turn(optimizer):
            self._count()
        self._end_turn(optimizer)

    def _count(self) -> None:
        self._turns.clear()
        lr = self._optimizers[0].param_groups[0].get("lr")
        self._link.run("step", lambda worker: worker.count_local_step(lr))

    def _on_edit(self, name: str) -> None:
        self._edited, standing = name, self._link.standing
        if isinstance(self._algorithm, DiLoCo):
            effect = "so the job's outer rule takes that change for a gradient"
        elif not standing.steps_taken and (standing.workers > 1 or standing.version):
            effect = "so it will be mixed into the job's weights as if training had made it"
        else:
            return
        self._warn(
            f"parameter %r was changed here, but not by an attached optimizer, {effect}; load "
            "weights before attach(), or follow a change with send_param() and wait()",
            name,
        )
