"""DiLoCo in fragments, which take turns and travel while the worker takes its next steps.

A fragment comes back to a worker that has moved on. The worker keeps that further way, on top of
what has come back, and it is part of the fragment's next push. So no local step is lost or doubled.
"""

import asyncio
import contextlib
from functools import partial
from typing import NamedTuple

from aps.base.errors import ApsError
from aps.clientside.binding import Binding, Work
from aps.clientside.drift import Drift, Loan
from aps.clientside.local_steps import LocalSteps
from aps.clientside.table import RemoteTable
from aps.clientside.writes_and_reads import Fragment, Write
from aps.coq import Operation
from aps.protocol.frames import GRAD
from aps.spec.algorithms import Algorithm, DiLoCo, require_algorithm, streams


class Flight(NamedTuple):
    operation: Operation
    loan: Loan


class FragmentedSteps(LocalSteps):
    """`LocalSteps` that sends one fragment at a time. At most one is on its way."""

    _drift: Drift

    def __init__(self, binding: Binding, algorithm: DiLoCo) -> None:
        super().__init__(binding, algorithm)
        self._fragments = min(algorithm.fragments, binding.stripes)
        self._flight: Flight | None = None
        self._turn = 0  # which fragment goes next, modulo their number
        # The session's id, barriers and orders when `_turn` was last set to this worker's round.
        # A change in any of them may have moved the worker to another round.
        self._aligned: tuple[int, int, int] | None = None

    @property
    def met(self) -> bool:
        """The fragments' turns are spread evenly over `every` steps. Did one fall due?"""
        every, fragments = self._algorithm.every, self._fragments
        turns_due = self._steps * fragments // every
        turns_due_before = (self._steps - 1) * fragments // every
        return turns_due > turns_due_before

    @property
    def travelling(self) -> bool:
        return self._flight is not None

    def step(self) -> Work[None] | None:
        self._steps += 1
        if not (self.met or (self._flight and self._flight.operation.done())):
            return None
        self._binding.target()
        return self._take_turn if self.met else self._land

    def meet(self, steps: int) -> Work[None]:
        return partial(self._send_all, super().meet(steps))

    async def _send_all(self, send: Work[None]) -> None:
        await self._land()
        self._aligned = None
        await send()

    async def _take_turn(self) -> None:
        await self._land()
        await self._require_rules()
        binding, table = self._binding, self._binding.live()
        fragment = Fragment(await self._next_turn(table) % self._fragments, self._fragments)
        operation = table.begin(2)
        loan = self._drift.lend(binding.param, table.spans(fragment))
        write = Write(GRAD, loan.buffer, table.paced, binding.terms(), fragment=fragment)
        table.write(operation, write, check_finite=binding.check_finite)
        table.pull(operation, loan.buffer, fragment=fragment)
        self._flight = Flight(operation, loan)
        await asyncio.sleep(0)

    async def _next_turn(self, table: RemoteTable) -> int:
        """Workers in rounds must send the same fragment, whenever they have joined."""
        session = table.session
        now = session.id, session.barriers, session.orders
        if table.paced and self._aligned != now:
            self._turn, self._aligned = await table.rounds_passed(), now
        self._turn += 1
        return self._turn - 1

    async def _land(self) -> None:
        if not (flight := self._flight):
            return
        self._flight, binding = None, self._binding
        try:
            await flight.operation
        except BaseException as error:  # begin again from the table, if it can be had
            try:
                with contextlib.suppress(ApsError):
                    if isinstance(error, ApsError):
                        await binding.pull()()
            finally:
                self._drift.restart(binding.param)
            raise
        self._drift.merge(binding.param, flight.loan)


def local_steps_for(binding: Binding, algorithm: Algorithm) -> LocalSteps:
    require_algorithm(algorithm)
    return (
        FragmentedSteps(binding, algorithm)
        if streams(algorithm)
        else LocalSteps(binding, algorithm)
    )
