"""A key-value store in the manner of MXNet's. `create` has its kinds and its defaults."""

from aps.kvstore.kinds import create

__all__ = ["create"]
