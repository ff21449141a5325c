"""numba, with the settings that every aps kernel needs."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

# Without error_model, each division is checked for zero and nothing vectorises. fastmath stays
# off, since it lets the compiler assume that there is no NaN.
inlined = numba.njit(error_model="numpy", forceinline=True)


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Have an element brought into cache. It is only a hint, so any index is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [byte], kind)
        place = builder.bitcast(builder.gep(data, [arguments[1]]), byte)
        builder.call(hint, [place, word(0), word(3), word(1)])  # to read, to keep, and as data

    return numba.void(array, index), emit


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
