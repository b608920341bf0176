"""Picks values from Arrow arrays: numbers, and lists of them, faster than Arrow does."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spdl_nodes.io._arrow import Array
from spdl_nodes.io._native_tables import copy_runs, take_values


def take(array: Array, order: NDArray[np.int64]) -> Array:
    """Return the values at the places in `order`, which must exist."""
    kind, count = array.type, len(order)
    if count and type(array) in (pa.ListArray, pa.LargeListArray):
        return _take_lists(array, order)
    if not (count and _is_fixed(kind)):
        return pc.take(array, pa.array(order), boundscheck=False)
    out = pa.allocate_buffer(count * kind.byte_width)
    if not array.null_count:
        take_values(_values(array), b"", 0, order, out, bytearray())
        return pa.Array.from_buffers(kind, count, [None, out], 0)
    bits = pa.allocate_buffer(-(-count // 8))
    take_values(_values(array), array.buffers()[0], array.offset, order, out, bits)
    return pa.Array.from_buffers(kind, count, [bits, out])


def take_runs(
    array: Array, starts: NDArray[np.int64], lengths: NDArray[np.int64]
) -> tuple[NDArray[np.int64], Array]:
    """Return `lengths[i]` values from each `starts[i]`, end to end, after their new offsets."""
    offsets = np.zeros(len(starts) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    kind, count = array.type, int(offsets[-1])
    if not (count and _is_fixed(kind)) or array.null_count:
        return offsets, take(array, np.arange(count) + (starts - offsets[:-1]).repeat(lengths))
    out = pa.allocate_buffer(count * kind.byte_width)
    copy_runs(_values(array), kind.byte_width, starts, lengths, out)
    return offsets, pa.Array.from_buffers(kind, count, [None, out], 0)


def _take_lists(array: Array, order: NDArray[np.int64]) -> Array:
    stored = array.offsets.to_numpy()
    starts = stored.take(order).astype(np.int64, copy=False)
    offsets, values = take_runs(array.values, starts, stored[1:].take(order) - starts)
    mask = array.is_null().take(order) if array.null_count else None
    narrowed = pa.array(offsets, array.offsets.type)
    return type(array).from_arrays(narrowed, values, array.type, mask=mask)


def _is_fixed(kind: Any) -> bool:
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return bool(is_number or (pa.types.is_temporal(kind) and kind.bit_width <= 64))


def _values(array: Array) -> Any:
    return array.buffers()[1].slice(array.offset * array.type.byte_width)
