"""An asyncio parameter server. The names in the manual are public, and all else is private."""

import sys

from aps import blocking, compression, kvstore, schedules, shards
from aps.arrays.shared import zeros
from aps.base.errors import (
    ApsError,
    AuthError,
    CheckpointError,
    EvictedError,
    LimitError,
    MismatchError,
    NonFiniteError,
    StoppedError,
    UnavailableError,
    UsageError,
)
from aps.client import Client
from aps.clientside.keys.store import KVStore
from aps.launch.cluster import LocalCluster
from aps.spec.algorithms import EASGD, Averaging, DiLoCo, Downpour
from aps.spec.consistency import Async, Bounded, Sync
from aps.spec.optimizers import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Add,
    Assign,
    DelayedNesterov,
    RMSprop,
)
from aps.spec.plan import AdjustLR, Plan, Train, Validate
from aps.spec.rules import rule
from aps.stepper import Stepper

__all__ = [
    "EASGD", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Add", "AdjustLR", "ApsError",
    "Assign", "Async", "AuthError", "Averaging", "Bounded", "CheckpointError", "Client",
    "DelayedNesterov", "DiLoCo", "Downpour", "EvictedError", "KVStore", "LimitError",
    "LocalCluster", "MismatchError", "NonFiniteError", "Plan", "RMSprop", "Stepper",
    "StoppedError", "Sync", "Train", "UnavailableError", "UsageError", "Validate", "blocking",
    "compression", "kvstore", "rule", "schedules", "shards", "zeros",
]  # fmt: skip

# Pickles name the modules that these classes were released in.
for _path in (
    "base.errors", "launch.cluster", "spec.algorithms", "spec.consistency", "spec.optimizers",
    "spec.plan", "spec.rules",
):  # fmt: skip
    _name = _path.partition(".")[2]
    globals()[_name] = sys.modules[f"aps.{_name}"] = sys.modules[f"aps.{_path}"]
