"""Noticing that a loop drops the state of an optimizer, when that state is on the servers."""

from collections import defaultdict
from typing import Any

from torch.optim import Optimizer


class WatchedState(defaultdict[Any, Any]):
    """It stands in for `optimizer.state`, and is pickled and copied as the plain kind."""

    cleared = False
    edited = False  # for some parameters only

    @classmethod
    def install(cls, optimizer: Optimizer) -> "WatchedState":
        optimizer.state = state = cls(dict, optimizer.state)
        return state

    def plain(self) -> defaultdict[Any, Any]:
        return defaultdict(dict, self)

    def clear(self) -> None:
        self.cleared = True
        super().clear()

    def pop(self, *arguments: Any) -> Any:
        self.edited = True
        return super().pop(*arguments)

    def values(self) -> Any:
        """torch itself has no need of them, so the loop means to change them."""
        self.edited = True
        return super().values()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.edited = True
        super().__setitem__(key, value)

    def __delitem__(self, key: Any) -> None:
        self.edited = True
        super().pop(key, None)

    def __missing__(self, key: Any) -> Any:
        return self.setdefault(key, {})

    def __reduce__(self) -> Any:
        return self.plain().__reduce__()
