"""Where a job's servers are, as one client knows it."""

from collections.abc import Sequence
from typing import NamedTuple

from aps.base.address import Place
from aps.protocol import messages as m
from aps.spec.placement import Placement


class JobMap(NamedTuple):
    """It is replaced whole at each move, so any thread may read it. The lead comes first."""

    job: tuple[m.ServerId, ...]  # empty until the client has joined
    placement: Placement
    places: Sequence[Place]

    @classmethod
    def listed(cls, places: Sequence[Place], job: tuple[m.ServerId, ...] = ()) -> "JobMap":
        return cls(job, Placement(len(places)), places)
