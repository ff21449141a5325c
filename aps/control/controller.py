"""A plan's batches, handed to whichever worker asks. Batches count on across epochs here."""

from collections import deque
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from aps.base.errors import MismatchError
from aps.protocol import messages as m
from aps.protocol.reports import Progress
from aps.spec.plan import Plan


class Assignee(Struct):
    """A worker that takes orders."""

    adjust: bool
    spans: tuple[tuple[int, int], ...] = ()  # the batches of its unfinished orders, oldest first
    validating: int | None = None  # the epoch, if its latest order is to validate
    reads_ahead: bool = False  # so it can't finish its orders before it goes to a barrier
    request: int | None = None  # that waits for an order
    number: int = 0  # of its latest order
    told: m.Told | None = None  # that order, for a request that is repeated

    @property
    def batches(self) -> list[range]:
        return [range(*span) for span in self.spans]


class DispatcherImage(Struct, frozen=True):
    state: m.PlanState
    assignees: dict[int, Assignee] = {}
    first: int | None = None  # the batch that its rate counts from
    seconds: float = 0.0


class Dispatcher:
    """The lead's end of a controller: it turns one plan into orders.

    A `Group` keeps one for each plan, and the `Lead` passes on its workers' requests. A worker's
    request finishes its earlier orders, but for those that it keeps. A batch whose worker is lost
    goes to another. A worker that keeps any never waits, so workers can't wait for each other.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.assignees: dict[int, Assignee] = {}  # by session
        self._total = plan.epochs * plan.batches_per_epoch
        self._first = self._given = self._done = plan.start_epoch * plan.batches_per_epoch
        self._returned: deque[range] = deque()
        self._validations: deque[int] = deque()
        self._seconds = 0.0

    @classmethod
    def of(cls, image: DispatcherImage) -> "Dispatcher":
        state, self = image.state, cls(image.state.plan)
        self._returned = deque(range(*each) for each in state.returned)
        self._validations, self._given = deque(state.validations), state.given
        self.assignees = {session: replace(each) for session, each in image.assignees.items()}
        undone = [*self._returned, *(b for each in self.assignees.values() for b in each.batches)]
        self._done = state.given - sum(map(len, undone))
        self._first, self._seconds = (
            self._done if image.first is None else image.first,
            image.seconds,
        )
        return self

    def image(self, group: str) -> DispatcherImage:
        returned = [(each.start, each.stop) for each in self._returned]
        state = m.PlanState(group, self.plan, self._given, returned, list(self._validations))
        return DispatcherImage(state, self.assignees, self._first, self._seconds)

    def saved(self, group: str) -> m.PlanState:
        """As it would be if every worker were lost now."""
        twin = Dispatcher.of(self.image(group))
        for session in self.assignees:
            twin.dismiss(session)
        return twin.image(group).state

    @property
    def finished(self) -> bool:
        validating = any(assignee.validating for assignee in self.assignees.values())
        return self._done == self._total and not self._validations and not validating

    @property
    def progress(self) -> Progress:
        rate = (self._done - self._first) / max(self._seconds, 0.1)
        epoch = self._done // self.plan.batches_per_epoch
        return Progress(
            epoch, self.plan.epochs, len(self.assignees), rate, self._total - self._done
        )

    def follows(self, plan: Plan) -> bool:
        """Is this the same work? A worker that restarts may have its own idea of where it is."""
        return replace(plan, start_epoch=0) == replace(self.plan, start_epoch=0)

    def require(self, plan: Plan) -> None:
        if not self.follows(plan):
            raise MismatchError(
                f"the controller is part of the way through {self.plan}, but this worker brings "
                f"{plan}; give every worker the same plan"
            )

    def consult(self, session: int, request: int, body: m.Consult) -> m.Told | None:
        """The answer, unless `orders` is to give it."""
        if session not in self.assignees:
            self.assignees[session] = Assignee(adjust=False)
            self._regrouped()
        assignee = self.assignees[session]
        if body.wish == "look":
            return m.Told(self.progress)
        if body.number == assignee.number and assignee.told:  # its answer was lost
            return assignee.told
        assignee.reads_ahead = body.keep is not None
        self._complete(assignee, body.keep or 0)
        if body.wish == "done":
            return m.Told(self.progress)
        assignee.request, assignee.number, assignee.told = request, body.number, None
        return None

    def orders(self, away: Collection[int] = ()) -> list[tuple[int, int, m.Told]]:
        """Answer every waiting request that can be: (session, request, order).

        The worker of longest standing validates, unless it is `away` at a barrier.
        """
        answers, validator = [], next((s for s in self.assignees if s not in away), None)
        for session, assignee in self.assignees.items():
            if assignee.request is not None and (
                told := self._order(assignee, session == validator, away)
            ):
                answers.append((session, assignee.request, told))
                assignee.request, assignee.told = None, told
        return answers

    def dismiss(self, session: int) -> None:
        """Hand on whatever the worker had not finished."""
        if assignee := self.assignees.pop(session, None):
            self._returned.extend(assignee.batches)
            if assignee.validating:
                self._validations.appendleft(assignee.validating)
            self._regrouped()

    def tick(self, seconds: float) -> None:
        if self.assignees and self._first < self._given and self._done < self._total:
            self._seconds += seconds

    def _complete(self, assignee: Assignee, keep: int) -> None:
        before, done = self._done // self.plan.batches_per_epoch, max(len(assignee.spans) - keep, 0)
        self._done += sum(stop - start for start, stop in assignee.spans[:done])
        assignee.spans, assignee.validating = assignee.spans[done:], None
        if (epoch := self._done // self.plan.batches_per_epoch) > before:
            self._validations.append(epoch)
            for each in self.assignees.values():
                each.adjust = True

    def _regrouped(self) -> None:
        if self._done < self._total:
            for assignee in self.assignees.values():
                assignee.adjust = True

    def _order(self, assignee: Assignee, validator: bool, away: Collection[int]) -> m.Told | None:
        progress, per_epoch = self.progress, self.plan.batches_per_epoch
        if validator and self._validations:
            assignee.validating = self._validations.popleft()
            return m.Told(progress, "validate", assignee.validating)
        if assignee.adjust:
            assignee.adjust = False
            return m.Told(progress, "adjust", progress.epoch)
        if self._returned:
            batches = self._returned.popleft()
        elif self._given < self._total:
            count = min(self.plan.batches_per_order, per_epoch - self._given % per_epoch)
            batches, self._given = range(self._given, self._given + count), self._given + count
        else:
            # Workers stay until all is done, in case one dies with its part unfinished.
            holders = {s: each for s, each in self.assignees.items() if each.spans}
            waits_for_us = any(each.reads_ahead and s in away for s, each in holders.items())
            return m.Told(progress) if self.finished or assignee.spans or waits_for_us else None
        assignee.spans += ((batches.start, batches.stop),)
        epoch, first = divmod(batches.start, per_epoch)
        return m.Told(progress, "train", epoch, (first, first + len(batches)))
