"""An asyncio parameter server. The names in the manual are public, and all else is private."""

from aps import blocking, compression, kvstore, schedules, shards
from aps.algorithms import EASGD, Averaging, DiLoCo, Downpour
from aps.arrays.shared import zeros
from aps.client import Client
from aps.cluster import LocalCluster
from aps.consistency import Async, Bounded, Sync
from aps.errors import (
    ApsError,
    AuthError,
    CheckpointError,
    LimitError,
    MismatchError,
    NonFiniteError,
    UnavailableError,
    UsageError,
)
from aps.keys.store import KVStore
from aps.optimizers import (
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
from aps.plan import AdjustLR, Plan, Train, Validate
from aps.rules import rule
from aps.stepper import Stepper

__all__ = [
    "EASGD", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Add", "AdjustLR", "ApsError",
    "Assign", "Async", "AuthError", "Averaging", "Bounded", "CheckpointError", "Client",
    "DelayedNesterov", "DiLoCo", "Downpour", "KVStore", "LimitError", "LocalCluster",
    "MismatchError", "NonFiniteError", "Plan", "RMSprop", "Stepper", "Sync", "Train",
    "UnavailableError", "UsageError", "Validate", "blocking", "compression", "kvstore", "rule",
    "schedules", "shards", "zeros",
]  # fmt: skip
