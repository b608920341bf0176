"""Batch memory that is reused once the last reference to a batch is gone."""

import math
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALL = 1 << 17  # Below this, malloc reuses memory by itself.
_ALIGNMENT = 64
_SPARE_BLOCKS = 4


class BufferPool:
    """Hands out uninitialised arrays. Fresh pages would cost a fault each on the first write."""

    def __init__(self) -> None:
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=_SPARE_BLOCKS)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size < _SMALL:
            return np.empty(shape, dtype)
        block = None
        with suppress(IndexError):
            block = self._spare.pop()
        if block is None or not size <= len(block) - _ALIGNMENT <= 2 * size:
            block = np.empty(size + _ALIGNMENT, np.uint8)
        # Through a memoryview, every view and tensor keeps `lease` alive rather than `block`.
        lease = np.frombuffer(block.data, dtype, count, -block.ctypes.data % _ALIGNMENT)
        weakref.finalize(lease, _give_back, weakref.ref(self), block).atexit = False
        return lease.reshape(shape)


def _give_back(pool: "weakref.ref[BufferPool]", block: NDArray[np.uint8]) -> None:
    if (alive := pool()) is not None:
        alive._spare.append(block)
