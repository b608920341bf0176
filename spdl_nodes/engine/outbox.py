"""Memory for a batch that is being made, from which it reaches the trainer with no copy."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


class _Local(threading.local):
    allocate: Allocate | None = None


_local = _Local()


def install(allocate: Allocate | None) -> None:
    """Make `empty` take this thread's memory from `allocate`."""
    _local.allocate = allocate


def installed() -> bool:
    return _local.allocate is not None


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialised array. A worker's is reused once its last reference is gone."""
    return (_local.allocate or np.empty)(tuple(shape), np.dtype(dtype))
