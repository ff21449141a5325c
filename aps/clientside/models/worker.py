"""A model's part in its job, whatever the framework: its steps, its other calls, its outages."""

import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from aps.base.errors import EvictedError, NonFiniteError, StoppedError, UsageError
from aps.clientside.binding import Binding, Call, Queue, Work
from aps.clientside.models.buffers import together
from aps.clientside.models.outages import Outages, Return
from aps.clientside.models.queued import QueuedCalls
from aps.clientside.models.step_count import StepCount
from aps.clientside.models.table import ModelTable, StepRules
from aps.clientside.models.tables import ModelTables, Trained
from aps.clientside.models.training import Gradients, LocalTraining, ServerTraining, Training
from aps.spec.algorithms import EASGD, Algorithm
from aps.spec.rules import Rule

log = logging.getLogger("aps")

T = TypeVar("T")


class Standing(NamedTuple):
    """What an adapter may want to know between calls."""

    rank: int | None
    workers: int
    gathered: bool  # all the expected workers have joined
    saves: bool  # the job has a folder
    in_rounds: bool  # under Sync
    version: int
    staleness: int
    steps_done: int
    steps_taken: int  # since the worker attached
    unsent: int  # of those
    missed: int
    absences: int


class ModelWorker:
    """An adapter makes one once its tables are open, and calls it on the thread that trains.

    No call raises for an outage that ends within `patience`. A step that an outage interrupts is
    not sent again, and the model goes on from the job's weights. Every other call is made again.
    """

    def __init__(
        self,
        tables: ModelTables,
        training: Training,
        algorithm: Algorithm,
        loop: tuple[Call, Queue],
        patience: float,
        first_step: int = 0,
    ) -> None:
        self._tables, self.member, self._training = tables, tables.member, training
        self._call, self._queue = loop
        self._algorithm, self._count = algorithm, StepCount(algorithm, first_step)
        self._queued = QueuedCalls(self._queue)
        self._astray = False  # the model may be part of the way through a transfer
        self._outdated = False  # the step under way began at weights that the job has lost
        self._restores = 0
        self._outages = Outages(tables, self._call, patience, self._catch_up)
        self._outages.repeating(self._resume)

    @property
    def standing(self) -> Standing:
        session, main, count = self.member.session, self._tables.main, self._count
        return Standing(
            rank=session.rank,
            workers=session.workers,
            gathered=session.gathered,
            saves=session.founding.saves,
            in_rounds=main.mode.gathers,
            version=main.version,
            staleness=main.staleness,
            steps_done=count.done,
            steps_taken=count.taken,
            unsent=self._training.unsent,
            missed=count.missed,
            absences=count.absences,
        )

    def prepare(self, trained: Trained) -> None:
        """Before a step: be in the job, with a table for each tensor that is now trained."""
        self.member.running()
        restores = self._restores
        if not trained.keys() <= self._tables.covered.keys():
            self.repeating(partial(self._extend, trained))
        elif not self._goes_on_alone():
            self._outages.sit_out()
        self._outages.once(self._training.keep_up)
        self._outdated = self._restores != restores

    def push(
        self,
        names: Collection[str] | None,
        gradients: Gradients | None,
        rules: Sequence[Rule],
        step_rules: StepRules,
        *,
        buffers: bool = True,
    ) -> None:
        """A step on the servers, of the tables that hold `names`, or of all."""
        training = self._training
        assert isinstance(training, ServerTraining)
        tables = self._tables.holding(names)
        self.repeating(partial(training.equip, tables, rules))
        if self._drops_step():
            return
        if self._tables.main in tables:
            self._count_step()
        self._tables.refresh()
        self._send(partial(training.transfer, tables, gradients, step_rules, buffers=buffers))

    def refused(self, tensor: str) -> NonFiniteError:
        """For an adapter that has found a bad gradient, and has pushed None in its place."""
        self.member.count_refusal()
        return NonFiniteError(
            f"the gradient of {tensor!r} holds NaN or infinity, so nothing was sent; "
            "skip this step, or lower the learning rate",
            table=self._tables.main.name,
            tensor=tensor,
        )

    def count_local_step(self, lr: Any = None) -> None:
        """`lr` is for the dashboard, since no server knows it."""
        training = self._training
        assert isinstance(training, LocalTraining)
        if self._drops_step():
            self.repeating(self._pull)
            return
        self._count_step()
        training.count()
        if lr is not None and not self._count.taken % self._algorithm.every:
            self.member.report({"learning rate": lr})
        if not self._goes_on_alone():
            self._outages.sit_out()
            self._send(training.meet_if_due)

    def flush(self, *, edited: bool = False) -> None:
        """Send the steps that are left over. `edited` weights are sent even if there are none."""
        if edited or not self._training.is_settled:
            self._outages.sit_out()
            self._send(partial(self._training.flush, edited=edited))

    def finish(self, *, edited: bool = False) -> None:
        """Before leaving. With nothing left to send, it doesn't wait for a job that is away."""
        if self._outages.given_up:
            if unsent := self._training.unsent:
                log.warning("the job is gone, so it lacks this worker's last %d steps", unsent)
            return
        self.flush(edited=edited)
        if self._queued.unfinished and not self.member.stopped:
            self.wait()

    def wait(self) -> None:
        try:
            self._outages.once(partial(self._call, self.member.wait))
        finally:
            self._queued.clear()
        self._outages.once(self._training.keep_up)

    def barrier(self, *, edited: bool = False) -> None:
        """Afterwards the model has the job's weights, as of every worker's steps before it."""
        self.flush(edited=edited)
        self.wait()
        self._outages.sit_out()
        number = self.member.session.barriers + 1

        def meet() -> None:
            if self.member.session.barriers < number:  # or the others have passed it meanwhile
                self._call(self.member.barrier)

        self.repeating(meet)
        self.come_up_to_date()

    @property
    def given_up(self) -> bool:
        return self._outages.given_up

    def come_up_to_date(self) -> None:
        """For a worker that has sent all its steps, and has been waiting for others."""

        def pull_if_behind() -> None:
            main = self._tables.main
            steps = self._call(main.count_steps)
            if steps.version != main.version:
                self._count.adopt(main, steps)
                if not isinstance(self._algorithm, EASGD):  # whose workers keep their own
                    self._pull()

        if self._training.trains:
            self.repeating(pull_if_behind)

    def checkpoint(self) -> None:
        self.member.running()
        self._outages.sit_out()
        self._queued.add(lambda: [self.member.checkpoint], moves_weights=False)

    def send_param(self) -> None:
        self.member.require_worker("write")
        self._training.require_current()
        self._outages.sit_out()
        self._queued.add(lambda: [each.assign() for each in self._replacing()], moves_weights=True)

    def recv_param(self) -> None:
        self.repeating(self._extend)
        self._queued.add(lambda: [each.pull() for each in self._replacing()], moves_weights=True)

    def snapshot(self) -> int:
        self.repeating(self._snapshot)
        self._outages.once(self._training.keep_up)
        return self._tables.main.version

    def newer(self, version: int) -> int | None:
        """A snapshot past `version`, or None once the job has stopped."""

        def take() -> int | None:
            self._replacing()
            if self._call(self._tables.newer(version)) is None:
                return None
            with contextlib.suppress(EvictedError, StoppedError):
                self._snapshot(but=self._tables.main)
            return self._tables.main.version

        with contextlib.suppress(StoppedError):
            return None if self.member.stopped else self.repeating(take)
        return None

    def mix(self, call: Callable[[Binding], Work[None]]) -> None:
        """An exchange or an average that the user asks for."""
        if not self._training.trains:
            raise UsageError("only trained parameters can be mixed; give attach() the optimizer")
        self._training.require_current()
        self._outages.sit_out()
        self._replacing()
        works = [call(table) for table in self._tables.trained]
        self._send(partial(self._call, partial(together, works)))
        self._outages.once(self._training.keep_up)

    def reset_rules(self, names: Collection[str] | None = None) -> None:
        """Clear the state of the tables that hold `names`, or of all."""
        self.member.require_worker("reset the optimizer")
        self.wait()
        for table in self._tables.holding(names):
            self.call(table.clear_state)

    def repeating(self, action: Callable[[], T]) -> T:
        return self._outages.repeating(action)

    def call(self, work: Work[T], /) -> T:
        """A `Call` for work that is safe to do twice."""
        session = self.member.session
        result = self.repeating(partial(self._call, work))
        if self.member.session is not session:  # the controller joins again by itself
            self._outages.sit_out()
        return result

    def _resume(self) -> None:
        main, options = self._tables.main, self.member.options
        self._count.adopt(main, steps := self._call(main.count_steps))
        late = steps.origin and steps.origin.without_rank_0 and options.rank == 0
        if late and not (steps.of_rank or options.restarted or options.readonly):
            log.warning(
                "rank 0 came so late that another rank's weights began table %r, and those have "
                "replaced its own; if only rank 0 loads weights, give attach() a longer timeout=",
                options.group,
            )
        self._training.keep_up()

    def _goes_on_alone(self) -> bool:
        return self._training.may_go_on_alone and not self._outages.try_in_background()

    def _drops_step(self) -> bool:
        """A step that is dropped counts as an absence, since schedules have to go back over it."""
        outdated, self._outdated = self._outdated, False
        self._count.absences += outdated
        return outdated

    def _count_step(self) -> None:
        self._queued.note_step()
        self._count.count()
        self._tables.main.steps = self._count.done

    def _send(self, steps: Callable[[], None]) -> None:
        def send() -> None:
            self._astray = True
            steps()
            self._astray = False

        self._outages.once(send)

    def _extend(self, trained: Trained | None = None) -> None:
        self._tables.refresh()
        self._call(partial(self._tables.extend, trained))

    def _snapshot(self, but: ModelTable | None = None) -> None:
        self._extend()
        for table in self._replacing():
            if table is not but:
                self._call(table.snapshot())

    def _replacing(self) -> list[ModelTable]:
        """All the tables, for a call that makes the model and the job's weights the same."""
        self._tables.refresh()
        self._training.forget()
        return list(self._tables)

    def _catch_up(self, found: Return) -> None:
        main, training = self._tables.main, self._training
        interrupted = self._astray or (found.lost_work and training.overlaps)
        passed_by = found.session.paced and found.steps.version != main.version
        if behind := interrupted or found.restored or passed_by:
            self._astray = True  # so that another outage meanwhile leaves it behind
        replaced = self._queued.repeat_failed()
        if behind and training.trains and not replaced:
            self._pull()
        self._call(self.member.wait)
        self._astray = False
        self._restores += found.restored
        self._count.come_back(main, found.steps if behind else None)
        main.steps = self._count.done

    def _pull(self) -> None:
        self._replacing()
        tables = self._tables.trained + (self._tables.buffers if self._training.in_step else [])
        for table in tables:
            self._queue(table.pull())
        self._call(self.member.wait)
        self._training.keep_up()
