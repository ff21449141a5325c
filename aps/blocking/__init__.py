"""The API without `await`. Transfers run on a thread of their own."""

from aps.blocking.client import Client, Stepper
from aps.blocking.kvstore import KVStore

__all__ = ["Client", "KVStore", "Stepper"]
