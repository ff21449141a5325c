"""From a device's name to its back end."""

import re
from collections.abc import Callable

from aps.errors import UnavailableError, UsageError
from aps.kernels.base import Backend
from aps.kernels.cpu import CpuBackend


def open_device(name: str, on_failure: Callable[[Exception], None]) -> Backend:
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name.strip().lower())):
        raise UsageError(f"there is no device {name!r}; use cpu, or cuda:N for a GPU")
    if match[0] == "cpu":
        return CpuBackend()
    try:
        from aps.kernels.cuda import CudaBackend
    except ImportError as error:
        raise UnavailableError(
            f"{name} needs CuPy, which can't be imported ({str(error).strip().splitlines()[0]}); "
            "install aps with its cuda12 or cuda13 extra, or use --device cpu"
        ) from None
    return CudaBackend(int(match[1] or 0), on_failure)
