"""An array's DLPack capsule, and what it allows. CuPy reads none of a capsule's flags."""

import ctypes
from typing import Any

CUDA, CUDA_MANAGED = 2, 13  # kinds of device
LEGACY_STREAM = 1  # CUDA's default stream, which DLPack doesn't call 0
VERSION, VERSIONED = (1, 0), b"dltensor_versioned"
READ_ONLY, IS_COPIED = 1, 2


class _Header(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


# Prototypes of aps's own, since other libraries set the argument types of `pythonapi`'s.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.POINTER(_Header), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export:
    """One capsule of `array`, for NumPy or CuPy to take.

    Asking for it makes the array's library order `stream` after its own work on the array.
    """

    def __init__(self, array: Any, stream: int | None = None) -> None:
        options = {} if stream is None else {"stream": stream}
        try:
            self.capsule = array.__dlpack__(**options, max_version=VERSION)
        except TypeError:  # a library from before DLPack 1
            self.capsule = array.__dlpack__(**options)
        if _is_named(self.capsule, VERSIONED):
            flags = _contents(self.capsule, VERSIONED).contents.flags
        else:  # which has no flags. JAX's immutable arrays come this way.
            flags = 0 if _declared_writable(array) else READ_ONLY
        self.copied = bool(flags & IS_COPIED)
        self.writable = not flags & (READ_ONLY | IS_COPIED)

    def __dlpack__(self, **options: object) -> Any:
        return self.capsule


def _declared_writable(array: Any) -> bool:
    try:
        _, read_only = array.__cuda_array_interface__["data"]
    except (AttributeError, RuntimeError, TypeError):  # libraries differ in how they decline
        return False
    return not read_only
