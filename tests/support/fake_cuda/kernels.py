"""CuPy's raw kernels: the real CUDA source, built by the C++ compiler and run on the CPU."""

import atexit
import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

SHIM = """
#include <algorithm>
#include <cmath>
#include <tuple>
#define __device__
#define __global__
namespace STD = std;
using std::max, std::min, std::isnan, std::sqrt, std::pow, std::fabs, std::signbit;
struct { int x; } blockIdx, threadIdx, blockDim;
"""
COMPILER = "c++", "-std=c++17", "-O1", "-fPIC"
C_TYPES = {"int": ctypes.c_int32, "double": ctypes.c_double}


class RawKernel:
    def __init__(self, gpus, source, name, options):
        self._gpus, self._source, self._name = gpus, source, name
        self._loaded = set()  # the devices that have it
        self._parameters = re.search(rf"void {name}\((.*)\)", source)[1]

    def compile(self):
        self._loaded.add(self._gpus.call())
        self._launch = _build(self._source, self._name, self._parameters)

    def __call__(self, grid, block, arguments):
        values, device = [], self._gpus.call()
        assert device in self._loaded, "the first launch on a device compiles, and holds the loop"
        for declared, argument in zip(self._parameters.split(", "), arguments, strict=True):
            kind = declared.rsplit(" ", 1)[0]
            if kind.endswith("*"):
                assert argument.device.id == device, "a kernel was given another device's memory"
                assert argument.flags.c_contiguous, "a raw kernel ignores strides"
                values.append(ctypes.c_void_p(argument.memory.ctypes.data))
            else:
                assert argument.dtype == C_TYPES[kind], "a raw kernel doesn't convert scalars"
                values.append(C_TYPES[kind](argument))
        stream = self._gpus.current_stream("cupy", device)
        stream.launch(lambda keep=arguments: self._launch(*grid, *block, *values))


@functools.cache
def _shim():
    """Precompiled, since its headers take far longer than any kernel."""
    header = Path(tempfile.mkdtemp(), "shim.h")
    atexit.register(shutil.rmtree, header.parent)
    header.write_text(SHIM)
    subprocess.run([*COMPILER, "-xc++-header", header, "-o", f"{header}.gch"], check=True)
    return header


@functools.cache
def _build(source, name, parameters):
    arguments = ", ".join(each.rsplit(" ", 1)[1] for each in parameters.split(", "))
    launch = f"""
    extern "C" void launch(int _blocks, int _threads, {parameters}) {{
      blockDim.x = _threads;
      for (blockIdx.x = 0; blockIdx.x < _blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < _threads; threadIdx.x++) {name}({arguments});
    }}"""
    text = re.sub(r"#include .cupy/.*", "", source) + launch
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = [*COMPILER, "-include", _shim(), "-xc++", "-shared", "-", "-o", library]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(str(library)).launch
