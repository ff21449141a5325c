"""Counting a worker's steps, and meeting the servers as its algorithm says."""

import logging
from functools import partial

from aps.arrays.buffer import Buffer
from aps.base.errors import UsageError
from aps.clientside.binding import Binding, Work
from aps.clientside.drift import Drift
from aps.protocol.messages import Patterns
from aps.spec.algorithms import EASGD, Algorithm, Averaging, DiLoCo, Downpour, outer_rule
from aps.spec.optimizers import Add
from aps.spec.rules import choose, patterns

log = logging.getLogger("aps")


class LocalSteps:
    """Counts a worker's local steps on one table, and says when and how to meet the servers.

    The steppers and the adapters call `step` after each update. Like `Binding`'s, each method runs
    on the caller's thread, and returns what the loop is to do. Every step is in one meeting.
    """

    def __init__(self, binding: Binding, algorithm: Algorithm) -> None:
        self._member = binding.member
        self._member.require_worker("train")
        param = binding.target()
        self._binding, self._algorithm = binding, algorithm
        self._steps = 0  # since the last meeting
        # What the table must do with local updates, until it is known to have those rules
        self._rules = _rules(binding, algorithm, self._member.options.workers)
        backward = isinstance(algorithm, DiLoCo)  # a gradient points against the way taken
        self._drift = Drift(param, binding.spare, backward=backward) if self._rules else None

    @property
    def met(self) -> bool:
        """Was it time, at the last step?"""
        return not self._steps

    def step(self) -> Work[None] | None:
        self._steps += 1
        return self.finish() if self._steps == self._algorithm.every else None

    def finish(self) -> Work[None] | None:
        steps, self._steps = self._steps, 0
        return self.meet(steps) if steps else None

    def meet(self, steps: int) -> Work[None]:
        binding = self._binding
        match self._algorithm:
            case EASGD(alpha=alpha):
                workers = max(self._member.workers, 1)
                return binding.exchange(0.9 / workers if alpha is None else alpha, None)
            case Averaging():
                return binding.average(steps)
        if not self._drift:
            return binding.step()
        binding.target()
        return partial(self._send, self._drift)

    async def _send(self, drift: Drift) -> None:
        await self._require_rules()
        with drift.taken(self._binding.param) as change:
            await self._binding.push_and_pull(change, self._binding.param)

    async def _require_rules(self) -> None:
        if self._rules:
            found = await self._binding.require_rules(self._rules)
            _notice_others(found, self._rules, self._binding.param)
            self._rules = None


def _notice_others(found: Patterns, wanted: Patterns, param: Buffer) -> None:
    """The table's hyperparameters count, and those of plain training would all but stop DiLoCo."""
    names = param.layout.names
    for theirs, ours in zip(choose(found, names), choose(wanted, names), strict=True):
        if differences := [
            f"{name}={value}, not {ours.hyper.get(name)}"
            for name, value in theirs.hyper.items()
            if name != "workers" and value != ours.hyper.get(name)
        ]:
            log.warning(
                "table %r keeps its own %s as the outer rule, with %s; to start afresh from these "
                "weights, load them into a new job or another table=",
                *(param.table, theirs.kind, "; ".join(differences)),
            )
            break


def _rules(binding: Binding, algorithm: Algorithm, workers: int) -> Patterns | None:
    """What the table must do with local updates, if the algorithm sends those."""
    given = binding.rules
    if isinstance(algorithm, DiLoCo):
        wanted = patterns(outer_rule(algorithm, binding.mode), workers)
        if given and algorithm.outer and given != wanted:
            raise UsageError("the client's optimizer= and DiLoCo's outer= differ; give only one")
        return given or wanted
    if not isinstance(algorithm, Downpour) or (algorithm.every == 1 and binding.grad):
        return None
    if kinds := {spec.kind for spec in given.values()} - {"Add"}:
        raise UsageError(
            f"this Downpour adds local updates to the table, so {', '.join(kinds)} can't run "
            "there; leave out optimizer=, or use every=1 and a client with a grad"
        )
    return patterns(Add(), workers)
