"""The client that `aps.jax.attach` returns."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self, TypeVar

from aps.arrays.host import on_host
from aps.base.errors import UsageError
from aps.blocking.client import Controller
from aps.blocking.facade import Facade
from aps.clientside import orders
from aps.clientside.binding import Work
from aps.clientside.models.outages import patience_of
from aps.clientside.models.table import StepRules
from aps.clientside.models.tables import ModelTables, Origin
from aps.clientside.models.training import (
    ServerTraining,
    Training,
    local_training,
    require_fit,
    rule_for,
)
from aps.clientside.models.worker import ModelWorker
from aps.clientside.options import Options, flag
from aps.clientside.participant import Participant
from aps.clientside.session import Session
from aps.jax.model import TreeModel
from aps.spec import rules
from aps.spec.algorithms import Algorithm, Downpour, require_algorithm
from aps.spec.layout import PARTS
from aps.spec.plan import Plan

T = TypeVar("T")

THE_TABLES_OWN = StepRules((), {})


class TreeParticipant(Participant):
    """The half of `AttachedClient` that runs on the loop."""

    def __init__(
        self,
        model: TreeModel,
        rule: rules.Optimizer | None,
        algorithm: Algorithm,
        *,
        check_finite: bool = True,
        **given: Any,
    ) -> None:
        super().__init__(options := Options.checked(**given))
        require_algorithm(algorithm)
        require_fit(algorithm, options.consistency)
        if rule is not None:
            _require_rule(rule, algorithm, model)
            self._member.require_worker("train")
        self._model, self._rule, self._algorithm = model, rule, algorithm
        self.trained = {} if options.readonly else dict.fromkeys(model.trained, 0)
        self.tables = ModelTables(self._tables, model, flag("check_finite", check_finite))

    async def start(self) -> None:
        await self._member.start(self._begin)

    async def _begin(self, session: Session) -> None:
        require_fit(self._algorithm, session.consistency)
        rule = self._rule or (
            rule_for(self._algorithm, session.consistency) if self.trained else None
        )
        pairs = tuple(name for name in self._model.trained if self._model.dtype(name) in PARTS)
        await self.tables.open(session, self.trained, [rule], Origin(pairs=pairs))


class AttachedClient(Facade):
    """A pytree's place in a job, from `attach` until `stop`.

    Call it outside `jax.jit`, on the thread that trains. No call changes a pytree or an array: one
    that brings new weights leaves another pytree in `params`.
    """

    def __init__(
        self,
        params: Any,
        optimizer: rules.Optimizer | None,
        algorithm: Algorithm,
        reconnect: float | None,
        **options: Any,
    ) -> None:
        self._model, self._patience = TreeModel(params), patience_of(reconnect, options)
        self._on_servers, self._algorithm = optimizer is not None, algorithm
        self._participant = TreeParticipant(self._model, optimizer, algorithm, **options)
        super().__init__(self._participant)

    @property
    def params(self) -> Any:
        """The job's weights, as of the last call that brought any, with the steps since."""
        return self._model.params

    @property
    def version(self) -> int:
        return self._worker.standing.version

    @property
    def staleness(self) -> int:
        return self._worker.standing.staleness

    @property
    def steps_done(self) -> int:
        """Where this worker's loop should resume."""
        return self._worker.standing.steps_done

    def start(self) -> None:
        self._member.require_idle()
        self._model.look_again()
        super().start()
        tables, loop = self._participant.tables, (self._call, self._queue)
        try:
            if not self._participant.trained:
                training = Training(tables, self._call)
            elif self._on_servers:
                training = ServerTraining(tables, self._call)
            else:
                training = local_training(tables, self._call, self._algorithm)
            self._worker = ModelWorker(tables, training, self._algorithm, loop, self._patience)
        except BaseException:
            super().stop()
            raise
        self._model.hand_out()

    def stop(self, shutdown: bool = False) -> None:
        """Send the steps that are left over, and leave."""
        try:
            if self._thread:
                self._do(ModelWorker.finish)
        finally:
            super().stop(shutdown)

    def step(self, grads: Any) -> Any:
        """Push the gradients for the rule on the servers. Returns the new weights."""
        if not self._on_servers:
            raise UsageError(
                "step() needs a rule on the servers, as in attach(params, aps.Adam(lr=0.001)); "
                "after a step of your own, call after_step(params)"
            )
        gradients, broken = self._model.gradients(grads), None
        if self._participant.tables.check_finite:
            broken = next((n for n, g in gradients.items() if not on_host(g).finite()), None)

        def push(worker: ModelWorker) -> None:
            worker.prepare(self._participant.trained)
            self._model.blank = True
            worker.push(None, None if broken else gradients, (), THE_TABLES_OWN)

        self._do(push)
        if broken:
            raise self._worker.refused(broken)
        return self.params

    def after_step(self, params: Any) -> Any:
        """Count a local step, and meet the servers if it is time. Go on from what it returns."""
        self._member.require_worker("train")
        if self._on_servers:
            raise UsageError(
                "this client's rule runs on the servers, so call step(grads); to step with optax, "
                "attach without an optimizer"
            )
        self._model.offer(params)
        self._do(ModelWorker.count_local_step)
        return self.params

    def send_param(self, params: Any) -> None:
        """Replace the job's weights, as a learner does that publishes its policy."""
        self._model.offer(params)

        def send(worker: ModelWorker) -> None:
            worker.send_param()
            worker.wait()

        self._do(send)

    def snapshot(self) -> int:
        """Put one whole version in `params`, and return its number."""
        self._model.blank = True
        return self._do(ModelWorker.snapshot)

    def follow(self) -> Iterator[int]:
        """A `snapshot` of each new version, until the job stops."""
        version: int | None = self.snapshot()
        while version is not None:
            yield version
            version = self._do(partial(ModelWorker.newer, version=version))

    def barrier(self) -> None:
        self._model.blank = self._on_servers
        self._do(ModelWorker.barrier)

    def checkpoint(self) -> None:
        self._do(ModelWorker.checkpoint)

    def wait(self) -> None:
        self._do(ModelWorker.wait)

    def configure(self, pattern: str = "*", **hyper: Any) -> None:
        """Change the hyperparameters of the arrays whose names match."""
        tables = self._participant.tables
        matching = [t for t in tables.trained if any(rules.matches(n, pattern) for n in t.names)]
        for table in matching or [tables.main]:  # which then says that none does
            self._repeating(partial(table.configure, pattern, hyper))

    def reset_optimizer(self) -> None:
        """Clear the rule's state and step counts on the servers."""
        self._do(ModelWorker.reset_rules)

    def controller(self, plan: Plan) -> Controller:
        inner = self._repeating(partial(orders.Controller.join, self._member, plan))
        return Controller(self._repeating, inner)

    def __enter__(self) -> Self:
        self._member.running()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not error:
            self.stop()
        super().__exit__(kind, error, trace)

    def _repeating(self, work: Work[T], /) -> T:
        return self._do(lambda worker: worker.call(work))

    def _do(self, action: Callable[[ModelWorker], T]) -> T:
        self._member.running()
        try:
            result = action(self._worker)
        except BaseException:
            self._model.discard()
            raise
        self._model.hand_out()
        return result


def _require_rule(rule: Any, algorithm: Algorithm, model: TreeModel) -> None:
    if hasattr(rule, "init") and hasattr(rule, "update"):
        raise UsageError(
            "the servers can't run an optax optimizer; give one of aps's rules, such as "
            "aps.Adam(lr=0.001), or attach without one, and follow each step with after_step()"
        )
    if algorithm != Downpour():
        raise UsageError(
            f"{algorithm} steps in the worker; attach without an optimizer, step with optax, and "
            "call after_step(params)"
        )
    rules.choose(rules.patterns(rule, 1) or {}, model.trained)
