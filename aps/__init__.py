"""An asyncio parameter server. The names in docs/api.md are public, and all else is private."""

from aps import blocking, schedules, shards
from aps.client import Client
from aps.cluster import LocalCluster
from aps.consistency import Async
from aps.errors import (
    ApsError,
    LimitError,
    MismatchError,
    NonFiniteError,
    UnavailableError,
    UsageError,
)
from aps.optimizers import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Add, Assign, RMSprop
from aps.rules import rule

__all__ = [
    "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Add", "ApsError", "Assign", "Async",
    "Client", "LimitError", "LocalCluster", "MismatchError", "NonFiniteError", "RMSprop",
    "UnavailableError", "UsageError", "blocking", "rule", "schedules", "shards",
]  # fmt: skip
