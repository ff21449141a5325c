"""Ways to train locally, and to meet the servers only every few steps."""

from dataclasses import KW_ONLY, dataclass
from functools import partial

from aps import limits
from aps.arrays.drift import Drift
from aps.binding import Binding, Work
from aps.client import Client
from aps.errors import UsageError
from aps.optimizers import Add


@dataclass(frozen=True)
class _Periodic:
    every: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", limits.whole("every", self.every, 1))


@dataclass(frozen=True)
class Downpour(_Periodic):
    """Add the local updates of `every` steps to the table, and pull.

    With `every=1` and a client that has a `grad`, push that for the table's rule instead.
    """

    every: int = 1


@dataclass(frozen=True)
class EASGD(_Periodic):
    """One elastic exchange per `every` steps. `alpha` is 0.9 / workers unless it is given."""

    _: KW_ONLY
    alpha: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is not None:
            object.__setattr__(self, "alpha", limits.fraction("alpha", self.alpha))


@dataclass(frozen=True)
class Averaging(_Periodic):
    """Average the workers' parameters once per `every` steps, weighted by their steps."""


Algorithm = Downpour | EASGD | Averaging


def require_algorithm(algorithm: object) -> None:
    if not isinstance(algorithm, Algorithm):
        raise UsageError(f"use aps.Downpour(), EASGD() or Averaging(), not {algorithm!r}")


class Cadence:
    """Counts a worker's steps. Like `Binding`'s, each method returns what the loop is to do."""

    def __init__(self, binding: Binding, algorithm: Algorithm) -> None:
        require_algorithm(algorithm)
        binding.member.require_worker("train")
        param = binding.target()
        self._binding, self._algorithm = binding, algorithm
        self._steps = 0  # since the last meeting
        local = isinstance(algorithm, Downpour) and (algorithm.every > 1 or not binding.grad)
        if local and (kinds := binding.rule_kinds - {"Add"}):
            raise UsageError(
                f"this Downpour adds local updates to the table, so {', '.join(kinds)} can't run "
                "there; leave out optimizer=, or use every=1 and a client with a grad"
            )
        self._drift = Drift(param) if local else None
        self._adds = False  # the table's rule is known to be Add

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
                workers = max(binding.member.session.monitor.workers, 1)
                return binding.exchange(0.9 / workers if alpha is None else alpha, None)
            case Averaging():
                return binding.average(steps)
        if not self._drift:
            return binding.step()
        binding.target()
        return partial(self._send, self._drift)

    async def _send(self, drift: Drift) -> None:
        binding = self._binding
        if not self._adds:
            await binding.require_rule(Add())
            self._adds = True
        with drift.taken(binding.param) as change:
            await binding.push_and_pull(change, binding.param)


class Stepper:
    """Runs an algorithm for a started client: call `step()` after each local update."""

    def __init__(self, client: Client, algorithm: Algorithm) -> None:
        if not isinstance(client, Client):
            raise UsageError("Stepper takes an aps.Client; there is an aps.blocking.Stepper too")
        self._cadence = Cadence(client._binding, algorithm)

    async def step(self) -> bool:
        """Count a step, and meet the servers if it is time. Returns whether it was."""
        if work := self._cadence.step():
            await work()
        return bool(work)

    async def finish(self) -> None:
        """Meet the servers now, if any steps have been taken since the last time."""
        if work := self._cadence.finish():
            await work()
