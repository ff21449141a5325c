"""The client that `attach` returns. Where `aps.blocking.Client` moves `param`, it moves a model."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

from torch import nn
from torch.optim import Optimizer

from aps import blocking
from aps.base.errors import MismatchError, NonFiniteError, UnavailableError, UsageError
from aps.clientside.binding import Binding, Work
from aps.clientside.models.training import ServerTraining, Training, local_training
from aps.clientside.models.worker import ModelWorker
from aps.clientside.participant import Participant
from aps.spec.algorithms import Algorithm
from aps.spec.plan import Plan
from aps.torch import groups
from aps.torch.hooks import Attachment, Hooks
from aps.torch.local import LocalHooks
from aps.torch.neighbours import Neighbour
from aps.torch.orders import AttachedController
from aps.torch.overlap import OverlappedTraining
from aps.torch.participant import ModelParticipant
from aps.torch.remote import ServerHooks

log = logging.getLogger("aps")

T = TypeVar("T")


class AttachedClient(blocking.Client):
    """A torch model's place in a job, from `attach` until `stop`.

    The user calls it, on the thread that trains. While it runs, the optimizers' hooks take the
    steps, and the calls here act on all the model's tables. Stopping removes every hook. In an
    island, each rank has one, and only the first rank's is in the job.
    """

    def __init__(
        self, model: nn.Module, optimizer: Any, algorithm: Algorithm, overlap: bool, **options: Any
    ) -> None:
        self._thread = None
        super().__init__(model, optimizer, algorithm=algorithm, overlap=overlap, **options)
        made = self._participant
        self._link, self._edits, self._embeddings = made.link, made.link.edits, made.embeddings
        self._neighbour = Neighbour(
            self._member, made.inventory, made.optimizers, local=not made.on_servers
        )
        self._hooks: Hooks | None = None
        self._attached = False

    @property
    def _binding(self) -> Binding:
        return self._participant.tables.main

    @property
    def rank(self) -> int | None:
        return self._link.standing.rank

    @property
    def num_workers(self) -> int:
        return self._link.standing.workers

    @property
    def version(self) -> int:
        return self._link.standing.version

    @property
    def staleness(self) -> int:
        return self._link.standing.staleness

    @property
    def steps_done(self) -> int:
        """Where this worker's loop should resume, in optimizer steps."""
        return self._link.standing.steps_done

    def start(self) -> None:
        self._member.require_idle()
        made, link = self._participant, self._link
        try:
            link.connect(self._join)
            self._attached = True
            made.model.watch()
            self._embeddings.attach(self._repeating, self._queue)
            if made.optimizers:
                self._hooks = self._hook()
            elif not self._member.options.readonly:
                self._edits.mark()
        except BaseException:
            self._detach()
            super().stop()
            link.close()
            raise

    def stop(self, shutdown: bool = False) -> None:
        """Send the steps that are left over, and leave. The optimizer is then its old self."""
        try:
            if self._attached:
                self._send_the_rest()
        finally:
            self._detach()
            try:
                super().stop(shutdown)
            finally:
                self._link.close()

    def wait(self) -> None:
        self._link.run("wait", ModelWorker.wait)
        if self._hooks:
            self._edits.mark_if_clear()

    def ping(self) -> int:
        return super().ping() if self._link.leads else 0

    def barrier(self) -> None:
        edited = self._pause()
        self._link.run("barrier", lambda worker: worker.barrier(edited=edited))
        if self._hooks:
            self._edits.mark()

    def checkpoint(self) -> None:
        self._link.run("checkpoint", ModelWorker.checkpoint)

    def report(self, **numbers: Any) -> None:
        if self._link.leads:
            super().report(**numbers)

    def send_param(self) -> None:
        model = self._link.model
        model.update()
        if broken := self._link.any_rank("send_param", model.spoilt(model.tensors)):
            raise NonFiniteError(
                f"tensor {broken!r} holds NaN or infinity, so nothing was sent; "
                "check where that comes from, or lower the learning rate",
                tensor=broken,
            )
        self._replace("send_param", ModelWorker.send_param)

    def recv_param(self) -> None:
        self._replace("recv_param", ModelWorker.recv_param)
        self._edits.clear()

    def snapshot(self) -> int:
        return self._replace("snapshot", ModelWorker.snapshot)

    def follow(self) -> Iterator[int]:
        version: int | None = self.snapshot()
        while version is not None:
            yield version
            version = self._replace("follow", partial(ModelWorker.newer, version=version))

    def exchange(self, alpha: float, *, server_alpha: float | None = None) -> None:
        self._mix("exchange", lambda binding: binding.exchange(alpha, server_alpha))

    def average(self, weight: float = 1.0) -> None:
        self._mix("average", lambda binding: binding.average(weight))

    def reset_optimizer(self) -> None:
        """Clear the rule's state and step counts on the servers."""
        self._reset(None)
        self._neighbour.new_optimizers.clear()

    def controller(self, plan: Plan) -> AttachedController:
        return AttachedController(self._link, plan)

    def step(self) -> NoReturn:
        raise UsageError("an attached model's gradients are sent by optimizer.step()")

    send_grad = step

    def configure(self, pattern: str = "*", **hyper: Any) -> NoReturn:
        raise UsageError("an attached optimizer's hyperparameters are those of its param_groups")

    def reset(self, param: Any, grad: Any = None) -> NoReturn:
        raise UsageError("this client is attached to its model; stop() it, and attach the other")

    def __enter__(self) -> Self:
        if self._link.leads:
            self._member.running()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not error:
            self.stop()
        self._detach()
        try:
            super().__exit__(kind, error, trace)
        finally:
            self._link.close()

    def _make_inner(self, param: Any, grad: Any, /, **options: Any) -> Participant:
        """The model stands for `param`, and its optimizer for `grad`."""
        self._participant = ModelParticipant(param, grad, self._on_broken, **options)
        return self._participant

    def _starter(self) -> Work[None]:
        return self._inner.start

    def _join(self) -> ModelWorker:
        made, tables = self._participant, self._participant.tables
        if made.optimizers:
            self._neighbour.require_room()
        super().start()
        if not made.optimizers:
            training = Training(tables, self._call)
        elif made.on_servers:
            training = (OverlappedTraining if made.overlap else ServerTraining)(tables, self._call)
        else:
            training = local_training(tables, self._call, made.algorithm)
        if made.optimizers:
            self._neighbour.enter(resuming=bool(made.first_step))
        loop = self._call, self._queue
        return ModelWorker(
            tables, training, made.algorithm, loop, made.patience, made.first_step or 0
        )

    def _hook(self) -> Hooks:
        made, options = self._participant, self._member.options
        for optimizer, schedule in made.schedules.items():
            if self.steps_done > schedule.position and optimizer in self._neighbour.new_optimizers:
                log.warning(
                    "this new optimizer's scheduler is moved to the job's step, %d; for a stage "
                    "with a schedule of its own, leave out scheduler=, or use another table=",
                    self.steps_done,
                )
            schedule.resume(self.steps_done)
        self._link.trains = True
        attachment = Attachment(
            link=self._link,
            neighbour=self._neighbour,
            optimizers=made.optimizers,
            schedules=made.schedules,
            replicas=made.replicas,
            expected=options.workers,
        )
        if not made.on_servers:
            return LocalHooks(attachment, made.algorithm)
        # A trainer restores its own schedulers.
        checks, restarted = made.tables.check_finite, options.restarted and made.first_step is None
        return ServerHooks(attachment, self._reset, check_finite=checks, restarted=restarted)

    def _on_broken(self, error: UnavailableError) -> None:
        if self._thread:
            self._thread.loop.call_soon_threadsafe(self._member.fail, error)

    def _repeating(self, work: Work[T], /) -> T:
        return self._link.run("forward", lambda worker: worker.call(work))

    def _replace(self, call: str, action: Callable[[ModelWorker], T]) -> T:
        """For a call that makes the model and the job's weights the same."""
        self._link.model.settle()
        result = self._link.run(call, action, whole=True)
        self._edits.clear()
        if self._hooks:
            self._edits.mark()
        return result

    def _mix(self, call: str, mix: Callable[[Binding], Work[None]]) -> None:
        self._replace(call, lambda worker: worker.mix(mix))

    def _reset(self, optimizer: Optimizer | None) -> None:
        names = groups.owned(optimizer, self._participant.inventory) if optimizer else None
        self._link.run("reset_optimizer", lambda worker: worker.reset_rules(names))
        self._embeddings.clear_state(optimizer)

    def _pause(self) -> bool:
        edited = bool(self._hooks and self._hooks.pause_for_call())
        if self._link.on_rest and not self._link.run("barrier", lambda worker: worker.given_up):
            self._link.run("barrier", lambda worker: worker.flush(edited=edited))
            for report_progress in self._link.on_rest:
                report_progress()
            return False
        return edited

    def _send_the_rest(self) -> None:
        if not self._hooks:
            with contextlib.suppress(MismatchError):
                self._link.model.update()
                if self._edits.found():
                    log.warning(
                        "this model changed, but was never sent; give attach() the optimizer"
                    )
        edited = self._pause()
        self._link.run("stop", lambda worker: worker.finish(edited=edited))

    def _detach(self) -> None:
        self._attached = False
        self._edits.clear()
        self._embeddings.detach()
        self._neighbour.leave()
        if hooks := self._hooks:
            self._hooks = None
            hooks.detach()
