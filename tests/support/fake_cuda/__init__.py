"""A strict stand-in for a machine with several GPUs, and for the libraries that reach them.

Nothing given to a stream happens until somebody waits for it, and then only what that wait is
entitled to. Fresh device memory holds NaN. So a missing wait, or a buffer that is reused too
soon, gives wrong values. Every context that a call would open is recorded.

`runtime` is CUDA itself. `cupy_face` and `torch_face` are the libraries, and `kernels` runs the
real generated source. There is no cuBLAS or cuRAND, as in the `cuda12` extra.
"""

import shutil

import pytest

from tests.support.fake_cuda import cupy_face
from tests.support.fake_cuda.runtime import Gpus


def machine(monkeypatch):
    """New GPUs, whose driver is the one that aps asks about contexts."""
    gpus = Gpus()
    monkeypatch.setattr("aps.base.gpu_contexts._driver", gpus.driver)
    return gpus


def install(monkeypatch):
    """Put the double under aps's GPU server."""
    pytest.importorskip("cupy", reason="CuPy, which transpiles the rules, is for Linux only")
    if not shutil.which("c++"):
        pytest.skip("the GPU's test double needs a C++ compiler; install g++")
    gpus = machine(monkeypatch)
    monkeypatch.setattr("aps.kernels.cuda.cupy", cupy_face.module(gpus))
    return gpus
