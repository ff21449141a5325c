"""From a device's name to its back end."""

import importlib
import re
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from aps.base.errors import UnavailableError, UsageError

if TYPE_CHECKING:  # which loads numba
    from aps.kernels.base import Backend


def expand(name: str) -> list[str]:
    """The devices that a name stands for."""
    if name.strip().lower() == "cuda:all":
        return [f"cuda:{index}" for index in range(_cuda(name).count_gpus(name))]
    return [name]


def open_device(
    name: str, on_failure: Callable[[Exception], None], on_ready: Callable[[], None]
) -> "Backend":
    """`on_ready` is called whenever the back end stops being `busy`."""
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name.strip().lower())):
        raise UsageError(f"there is no device {name!r}; use cpu, cuda:N for a GPU, or cuda:all")
    if match[0] == "cpu":
        from aps.kernels.cpu import CpuBackend

        return CpuBackend()
    backend: Backend = _cuda(name).CudaBackend(int(match[1] or 0), on_failure, on_ready)
    return backend


def _cuda(name: str) -> ModuleType:
    try:
        return importlib.import_module("aps.kernels.cuda")
    except ImportError as error:
        raise UnavailableError(
            f"{name} needs CuPy, which can't be imported ({str(error).strip().splitlines()[0]}); "
            "install aps with its cuda12 or cuda13 extra, or use --device cpu"
        ) from None
