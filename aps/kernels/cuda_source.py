"""A rule as CUDA C++. None of this needs a GPU."""

import linecache
import math
import types
from typing import Any

import cupy
import numpy as np
from cupyx.jit import _compile, _cuda_types

from aps.kernels.source import Variant, formula_source

KERNEL_NAME = "update"
IN_ROW = "_rows[_i / _width] * _width + _i % _width"

# CuPy writes these as statements, and its transpiler takes only expressions.
EXPRESSIONS = {
    "sign": "in0 > 0 ? 1 : in0 < 0 ? -1 : in0 - in0",
    "heaviside": "in0 > 0 ? 1 : in0 < 0 ? 0 : in0 == 0 ? in1 : in0",
    "logaddexp": "fmax(in0, in1) + log1p(exp(-fabs(in0 - in1)))",
    "logaddexp2": "fmax(in0, in1) + log2(1 + exp2(-fabs(in0 - in1)))",
}


def transpile(variant: Variant) -> tuple[str, tuple[str, ...]]:
    """Return a kernel's source, and the options that NVRTC needs for it."""
    source = formula_source(variant)
    filename = f"<aps rule {variant.formula.__qualname__}>"
    # CuPy reads a function's source back through linecache.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    names = {"abs": cupy.absolute} | {k: _on_device(v) for k, v in variant.names().items()}
    exec(compile(source, filename, "exec"), names)
    real, double = _cuda_types.Scalar(variant.dtype), _cuda_types.Scalar(np.float64)
    arguments = [real] * (2 + len(variant.state)) + [double] * len(variant.scalars)
    try:
        formula = _compile.transpile(names["_formula"], ["__device__"], "numpy", arguments, None)
    except Exception as error:  # CuPy raises whichever class fits the offending line
        raise variant.failure(str(error).splitlines()[0]) from error
    kernel = _kernel_source(variant, str(real))
    return f"#include <cupy/carray.cuh>\n{formula.code}\n{kernel}", formula.options


def _on_device(value: Any) -> Any:
    """CuPy's counterpart of NumPy, math or one of their functions."""
    if value is np or value is math:
        ours = {name: _ufunc(name) for name in EXPRESSIONS}
        return types.SimpleNamespace(**vars(cupy) | ours)
    if isinstance(value, np.ufunc) or getattr(value, "__module__", None) == "math":
        return getattr(_on_device(np), value.__name__, value)
    return value


def _ufunc(name: str) -> Any:
    signatures = [f"{code * getattr(np, name).nin}->{code}" for code in "fd"]
    return cupy._core.create_ufunc(f"aps_{name}", signatures, f"out0 = {EXPRESSIONS[name]}")


def _kernel_source(variant: Variant, real: str) -> str:
    """One thread per element. State that isn't live reads as zero, and is dropped."""
    parameters = [f"{real}* {name}" for name in ("_values", "_grad", *variant.live)]
    parameters += ["long long* _rows", "unsigned* _steps", "int _width"] * variant.by_row
    parameters += ["int _count", *(f"double {n}" for n in ("step", "staleness", *variant.hyper))]
    inputs = [f"{name}[_at]" if name in variant.live else "0" for name in variant.state]
    call = ", ".join(["_values[_at]", "_grad[_i]", *inputs, *variant.scalars])
    stores = [
        f"{name}[_at] = {f'STD::get<{place}>(_new)' if variant.state else '_new'};"
        for place, name in enumerate(("_values", *variant.state))
        if place == 0 or name in variant.live
    ]
    return f"""
extern "C" __global__ void {KERNEL_NAME}({", ".join(parameters)}) {{
  int _i = blockIdx.x * blockDim.x + threadIdx.x;
  if (_i >= _count) return;
  {f"auto _at = {IN_ROW}; step = _steps[_i / _width];" if variant.by_row else "int _at = _i;"}
  auto _new = _formula({call});
  {" ".join(stores)}
}}
"""


def gather_source(dtype: np.dtype[Any]) -> str:
    """A kernel that copies rows out, end to end."""
    real = _cuda_types.Scalar(dtype)
    parameters = f"{real}* _values, {real}* _out, long long* _rows, int _width, int _count"
    return f"""
extern "C" __global__ void {KERNEL_NAME}({parameters}) {{
  int _i = blockIdx.x * blockDim.x + threadIdx.x;
  if (_i < _count) _out[_i] = _values[{IN_ROW}];
}}
"""
