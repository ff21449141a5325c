"""Another library's array, which aps can reach only through DLPack.

Each wraps an array of NumPy, of CuPy or of the GPU's test double, and hands out real capsules.
"""

import contextlib
import ctypes

READ_ONLY, COPIED = 1, 2
FLAGS_AT = 8 + 2 * ctypes.sizeof(ctypes.c_void_p)  # past the version, the context and the deleter
MANAGED = 13

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exporter:
    """Speaks DLPack 1, and sets `flags`. Its library works on `own_stream`."""

    def __init__(self, array, flags=0, own_stream=None):
        self._array, self._flags = array, flags
        self._stream = own_stream or contextlib.nullcontext()

    def __dlpack_device__(self):
        kind, index = self._array.__dlpack_device__()
        return kind, 0 if kind == MANAGED else index  # as DLPack specifies

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        capsule = self._capsule(stream, max_version)
        if self._flags:
            address = _pointer(capsule, b"dltensor_versioned") + FLAGS_AT
            ctypes.c_uint64.from_address(address).value |= self._flags
        return capsule

    def _capsule(self, stream, max_version):
        with self._stream:
            return self._array.__dlpack__(stream=stream, max_version=max_version)


class Unversioned(Exporter):
    """Knows only the first DLPack, whose capsules have no flags."""

    def __dlpack__(self, stream=None):
        return self._capsule(stream, None)


class UnversionedMutable(Unversioned):
    """Says through the CUDA array interface that its memory may be written."""

    @property
    def __cuda_array_interface__(self):
        return {"data": (0, False)}


class Jax(Exporter):
    """Takes `max_version`, yet gives a capsule with no flags. Its arrays are immutable."""

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return self._capsule(stream, None)

    @property
    def __cuda_array_interface__(self):
        return {"data": (0, True)}
