"""Shared memory, straight from the C library.

Python's own `mmap` keeps a descriptor per mapping, and can't remap one. A Python that was built
against old headers, as conda's is, has neither `os.memfd_create` nor the names of the seals.
"""

import ctypes
import fcntl
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

MAP_FIXED = 0x10
MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_ADD_SEALS, F_GET_SEALS = 1033, 1034
F_SEAL_SHRINK = 2

_libc = ctypes.CDLL(None, use_errno=True)
HAS_MEMFD = hasattr(_libc, "memfd_create")


def memory_file(name: str) -> int:
    """A new, empty file that is in no file system, and that takes seals."""
    text = ctypes.create_string_buffer(name.encode())
    return _call("memfd_create", ctypes.addressof(text), MFD_CLOEXEC | MFD_ALLOW_SEALING)


def forbid_shrinking(file: int) -> None:
    fcntl.fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK)


def can_shrink(file: int) -> bool:
    return not fcntl.fcntl(file, F_GET_SEALS) & F_SEAL_SHRINK


def address(view: memoryview) -> int:
    where: int = np.frombuffer(view, np.uint8).__array_interface__["data"][0]
    return where


def mapped(
    file: int,
    offset: int,
    size: int,
    *,
    writable: bool,
    on_free: Callable[[int], None] = lambda where: None,
) -> NDArray[np.uint8]:
    """Part of a file, shared. It is unmapped with its last view, just after `on_free(address)`."""
    protection = mmap.PROT_READ | mmap.PROT_WRITE * writable
    where = _call("mmap", 0, size, protection, mmap.MAP_SHARED, file, offset)

    def unmap() -> None:
        on_free(where)
        _call("munmap", where, size)

    pages = _Pages(where, size, writable)
    weakref.finalize(pages, unmap).atexit = False
    return np.asarray(pages)


def discard(where: int, size: int) -> None:
    """Give a shared mapping's pages back to the system. They then read as zeros."""
    _call("madvise", where, size, mmap.MADV_REMOVE)


def make_private(where: int, size: int, file: int, offset: int) -> None:
    """From now on, keep this process's writes to a shared mapping to itself."""
    flags = mmap.MAP_PRIVATE | MAP_FIXED
    _call("mmap", where, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file, offset)


class _Pages:
    def __init__(self, where: int, size: int, writable: bool) -> None:
        data = where, not writable
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}


def _call(name: str, *arguments: int) -> int:
    function = getattr(_libc, name)
    function.restype = ctypes.c_ssize_t if name == "mmap" else ctypes.c_int
    if (result := int(function(*map(ctypes.c_ssize_t, arguments)))) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
