"""A rule as CUDA C++. None of this needs a GPU."""

import linecache
import math
from typing import Any

import cupy
import numpy as np
from cupyx.jit import _compile, _cuda_types

from aps.kernels.source import Variant, formula_source

KERNEL_NAME = "update"


def transpile(variant: Variant) -> tuple[str, tuple[str, ...]]:
    """Return a kernel's source, and the options that NVRTC needs for it."""
    source = formula_source(variant)
    filename = f"<aps rule {variant.formula.__qualname__}>"
    # CuPy reads a function's source back through linecache.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    names = {"abs": cupy.absolute} | {k: _on_device(v) for k, v in variant.names().items()}
    exec(compile(source, filename, "exec"), names)
    real, double = _cuda_types.Scalar(variant.dtype), _cuda_types.Scalar(np.float64)
    types = [real] * (2 + len(variant.state)) + [double] * len(variant.scalars)
    try:
        formula = _compile.transpile(names["_formula"], ["__device__"], "numpy", types, None)
    except Exception as error:  # CuPy raises whichever class fits the offending line
        raise variant.failure(str(error).splitlines()[0]) from error
    kernel = _kernel_source(variant, str(real))
    return f"#include <cupy/carray.cuh>\n{formula.code}\n{kernel}", formula.options


def _on_device(value: Any) -> Any:
    if value is np or value is math:
        return cupy
    return getattr(cupy, value.__name__) if isinstance(value, np.ufunc) else value


def _kernel_source(variant: Variant, real: str) -> str:
    """One thread per element. State that isn't live reads as zero, and is dropped."""
    pointers = [f"{real}* {name}" for name in ("_values", "_grad", *variant.live)]
    doubles = [f"double {name}" for name in ("step", "staleness", *variant.hyper)]
    inputs = [f"{name}[_i]" if name in variant.live else "0" for name in variant.state]
    call = ", ".join(["_values[_i]", "_grad[_i]", *inputs, *variant.scalars])
    stores = [
        f"{name}[_i] = {f'STD::get<{place}>(_new)' if variant.state else '_new'};"
        for place, name in enumerate(("_values", *variant.state))
        if place == 0 or name in variant.live
    ]
    return f"""
extern "C" __global__ void {KERNEL_NAME}({", ".join([*pointers, "int _count", *doubles])}) {{
  int _i = blockIdx.x * blockDim.x + threadIdx.x;
  if (_i >= _count) return;
  auto _new = _formula({call});
  {" ".join(stores)}
}}
"""
