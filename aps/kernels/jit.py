"""numba, with the settings that every aps kernel needs."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

# Without error_model, each division is checked for zero and nothing vectorises. fastmath stays
# off, since it lets the compiler assume that there is no NaN.
inlined = numba.njit(error_model="numpy", forceinline=True)


def vector(dtype: Any) -> Any:
    return numba.from_dtype(np.dtype(dtype))[::1]


def compiled(function: Callable[..., Any], *types: Any) -> Any:
    """Compile `function` for these argument types, or load it from numba's cache."""
    try:
        dispatcher = numba.njit(function, error_model="numpy", cache=True)
    except RuntimeError:  # no folder is writable
        dispatcher = numba.njit(function, error_model="numpy")
    dispatcher.compile(types)
    dispatcher.disable_compile()
    return dispatcher
