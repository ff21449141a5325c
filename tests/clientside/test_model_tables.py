"""The tables that adapters share, under an adapter for plain NumPy."""

import time

import numpy as np
import pytest

import aps
from aps.clientside.models.table import StepRules
from aps.clientside.models.tables import ModelTables, Origin
from aps.clientside.options import Options
from aps.clientside.participant import Participant
from aps.spec.layout import Layout
from tests.support.jobs import MOMENT, ones, zeros

RULE, TRAINED = aps.SGD(lr=0.5), {"w": 0, "wide": 0}


class Arrays:
    def __init__(self, start):
        self.tensors = {"w": ones(3) * start, "wide": np.ones(2) * start, "mask": np.full(2, start)}
        self.buffers, self.aliases = [], {}

    def dtype(self, name):
        return self.tensors[name].dtype.name

    def layout(self, names):
        return Layout(
            self.dtype(names[0]), tuple(names), tuple(self.tensors[n].shape for n in names)
        )

    def byte_layout(self, names):
        shapes = tuple(self.array(self.tensors[name], as_bytes=True).shape for name in names)
        return Layout("uint8", tuple(names), shapes, tuple(map(self.dtype, names)))

    def array(self, tensor, *, as_bytes):
        return tensor[..., None].view(np.uint8) if as_bytes else tensor

    def placeholder(self, name):
        return np.empty_like(self.tensors[name])

    def look_again(self):
        return False


class Adapter(Participant):
    def __init__(self, model, address):
        super().__init__(Options.checked(address=address))
        self.model, self.tables = model, ModelTables(self._tables, model, check_finite=True)

    async def start(self):
        await self._member.start(
            lambda session: self.tables.open(session, TRAINED, [RULE], Origin())
        )

    async def step(self):
        gradients = {name: np.ones_like(array) for name, array in self.model.tensors.items()}
        for table in self.tables.trained:
            await table.equip(RULE)
            table.gradient_step(gradients, StepRules((RULE.spec(),), {}))()
        await self.wait()


def firsts(model):
    return [array[0] for array in model.tensors.values()]


async def test_another_framework_makes_finds_and_trains_a_model(serve):
    job = await serve(2)
    async with Adapter(Arrays(1), job.address) as maker:
        assert [table.name for table in maker.tables] == ["params", "params/1", "params/frozen"]
        await maker.step()
        async with Adapter(Arrays(7), job.address) as joiner:
            assert firsts(joiner.model) == firsts(maker.model) == [0.5, 0.5, 1]


async def test_a_later_session_reopens_the_tables_and_equips_them_again(serve):
    job = await serve(2)
    async with Adapter(Arrays(1), job.address) as ps:
        await ps.step()
        assert ps.tables.main.is_equipped(aps.SGD(lr=0.1))
        assert not ps.tables.main.is_equipped(aps.SGD(lr=0.1, momentum=0.9))
        await job.evict(ps)
        assert (ps.tables.main.is_equipped(RULE), ps.tables.main.version) == (False, 1)
        await ps.step()
        assert (firsts(ps.model), ps.tables.main.version) == ([0, 0, 1], 2)


async def test_asking_whether_a_session_is_over_changes_nothing(serve):
    job = await serve()
    ps = await job.join(zeros(2), ones(2), optimizer=aps.Add())
    session, push = ps._member.session, ps.send_grad()
    session._thread.loop.call_soon_threadsafe(session._control._fail, aps.UnavailableError("lost"))
    deadline = time.monotonic() + 10 * MOMENT
    while not session.over and time.monotonic() < deadline:  # the loop gets no turn
        pass
    assert (str(session.ending), push.done()) == ("lost", False)
    pull = ps.recv_param()  # which ends that session, and begins another
    with pytest.raises(aps.UnavailableError, match="lost"):
        await push
    await pull
