"""What else this process has attached to the same table, which is often a mistake."""

import logging
import threading
import weakref
from typing import ClassVar, NamedTuple

from torch import nn
from torch.optim import Optimizer

from aps.base.errors import UsageError
from aps.clientside.membership import Membership
from aps.spec.consistency import Async
from aps.torch.edits import fingerprints
from aps.torch.groups import parameters
from aps.torch.inventory import Inventory

log = logging.getLogger("aps")


class Past(NamedTuple):
    """The last model that was trained in a table, and has stopped."""

    thread: int
    model: "weakref.ref[nn.Module]"
    optimizers: "weakref.WeakSet[Optimizer]"
    weights: dict[str, bytes]  # their fingerprints


class Neighbour:
    """One `attach` with an optimizer. Workers that differ in `name=` are taken to be deliberate."""

    _live: ClassVar[list["Neighbour"]] = []
    _last: ClassVar[dict[tuple[int, str, str], Past]] = {}

    def __init__(
        self, member: Membership, inventory: Inventory, optimizers: list[Optimizer], *, local: bool
    ) -> None:
        self.new_optimizers: list[Optimizer] = []  # of a model that this process has trained here
        self.trained_by_others: set[int] = set()  # the ids of parameters, for other tables
        self._member, self._inventory, self._local = member, inventory, local
        self._optimizers, self._thread = optimizers, threading.get_ident()
        self._stepped_in: int | None = None  # a thread
        self._warned = False
        self._brought: dict[str, bytes] = {}  # the model's own weights, before it joined

    @property
    def _seat(self) -> tuple[int, str, str]:
        options = self._member.options
        return self._member.session.founding.identity, options.group, options.name

    def require_room(self) -> None:
        """Before joining. Two workers in rounds would wait for each other, on one thread."""
        options, self._brought = self._member.options, fingerprints(self._inventory)
        for other in list(self._live):
            theirs = other._member.options
            same_table = (theirs.where, theirs.group) == (options.where, options.group)
            in_rounds = other._member.session.consistency != Async()
            if (
                same_table
                and self._shares_with(other)
                and (in_rounds or self._local or other._local)
            ):
                raise UsageError(
                    f"this model is attached to table {options.group!r} already; attach it once, "
                    "with a list of its optimizers, or stop() that client, or use another table=",
                    table=options.group,
                )

    def enter(self, *, resuming: bool) -> None:
        for other in list(self._live):
            self.trained_by_others |= other._parameters() & self._inventory.names.keys()
            other.trained_by_others |= self._parameters() & other._inventory.names.keys()
        self._live.append(self)
        if resuming or not (past := self._last.get(self._seat)):
            return
        if past.model() is self._inventory.model:
            self.new_optimizers = [each for each in self._optimizers if each not in past.optimizers]
            self._notice_lost_weights(past.weights)
        elif past.thread == self._thread:
            log.warning(
                "this process has trained another model in table %r, and those weights have "
                "replaced this model's; to start afresh, give each model a table= of its own",
                self._member.options.group,
            )

    def leave(self) -> None:
        if self in self._live:
            self._live.remove(self)
            if self._stepped_in:
                model, optimizers = self._inventory.model, weakref.WeakSet(self._optimizers)
                self._last[self._seat] = Past(
                    self._thread, weakref.ref(model), optimizers, fingerprints(self._inventory)
                )

    def note_step(self) -> None:
        if self._stepped_in:
            return
        self._stepped_in = thread = threading.get_ident()
        for other in list(self._live) if thread == self._thread and not self._warned else ():
            here = other._thread == thread and other._stepped_in in (None, thread)
            if here and other._seat == self._seat and not self._shares_with(other):
                self._warned = other._warned = True
                log.warning(
                    "this thread has attached two models to table %r, so they are trained as one; "
                    "give each a table= of its own, or stop() the first. If they are meant to be "
                    "two workers, give each a name=",
                    self._member.options.group,
                )
                return

    def _notice_lost_weights(self, left: dict[str, bytes]) -> None:
        taken = fingerprints(self._inventory)
        for name, brought in self._brought.items():
            if brought not in (left.get(name, brought), taken[name]):
                log.warning(
                    "parameter %r has changed here since stop(), and the job's weights have "
                    "replaced it; to start from other weights, use another table=, or load them "
                    "after attach() and call send_param() and wait()",
                    name,
                )
                return

    def _parameters(self) -> set[int]:
        return {id(param) for optimizer in self._optimizers for param in parameters(optimizer)}

    def _shares_with(self, other: "Neighbour") -> bool:
        return not self._parameters().isdisjoint(other._inventory.names)
