"""Shared memory that has no name to leak and, once mapped, holds no file descriptor."""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MFD_CLOEXEC = 1

# Python's own mmap keeps a descriptor open for each mapping.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def reserve(size: int) -> int:
    """Return the descriptor of `size` bytes, or raise `OSError` now rather than fault later."""
    # It does not count against /dev/shm. From libc, because conda's Python lacks os.memfd_create.
    descriptor: int = -1
    if hasattr(_libc, "memfd_create"):
        descriptor = _libc.memfd_create(b"spdl_nodes", _MFD_CLOEXEC)
    if descriptor < 0:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
        else:
            os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Mapping:
    """Mapped for as long as it, or any array from it, is referred to."""

    def __init__(self, descriptor: int, size: int, private: bool = False) -> None:
        """Writes to a `private` mapping are copied, so that other processes never see them."""
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"cannot map {size} bytes of shared memory")
        self.address, self.size = address, size
        weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def array(self, size: int, released: Callable[[], object] | None = None) -> NDArray[np.uint8]:
        """Return the first `size` bytes. `released` is called when the last view of them goes."""
        return np.asarray(_Lease(self, size, released))


class _Lease:
    def __init__(self, mapping: Mapping, size: int, released: Callable[[], object] | None) -> None:
        self._mapping, self._released = mapping, released
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (mapping.address, False),
        }

    def __del__(self) -> None:
        if self._released is not None:
            self._released()
