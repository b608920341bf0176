"""Checksums of what an iterable dataset gave, to tell whether reading it again gives the same."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch

#: One of the samples' strings and integers, and one of their bytes, floats and arrays. The first
#: kind mostly says which sample it is; augmentation mostly changes the second. 0 is for none.
Trace = tuple[int, int]

EMPTY: Trace = (0, 0)
_PARTS, _DEPTH, _ELEMENTS, _BYTES = 8, 3, 4, 256


def of_sample(sample: Any) -> Trace:
    """It reads only a few elements of a few parts."""
    names = values = 0
    for part in islice(_parts(sample, _DEPTH), _PARTS):
        if isinstance(part, int | np.integer):
            names = zlib.crc32(b"%x " % int(part), names)
        elif isinstance(part, str):
            names = zlib.crc32(_middle(part).encode(errors="replace"), names)
        else:
            with suppress(Exception):  # Such as a sparse tensor.
                values = zlib.crc32(_excerpt(part), values)
    return names, values


def extended(trace: Trace, more: Trace) -> Trace:
    return (trace[0] * 31 + more[0]) % (2**53 - 111), (trace[1] * 31 + more[1]) % (2**53 - 111)


def is_other_data(saved: Trace, replayed: Trace) -> bool:
    """Other names with the same values are the same data, perhaps in another folder."""
    return saved[0] != replayed[0] and (saved[1] != replayed[1] or not saved[1])


def _parts(value: Any, depth: int) -> Iterator[Any]:
    if not isinstance(value, dict | list | tuple | Mapping):
        yield value
    elif depth:
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(member, depth - 1)


def _middle(text: Any) -> Any:
    start = max(len(text) - _BYTES, 0) // 2
    return text[start : start + _BYTES]


def _excerpt(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(_middle(value))
    if isinstance(value, torch.Tensor) and value.is_cpu:
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        step = value.size // (_ELEMENTS + 1) + 1
        return bytes(value.flat[step - 1 :: step].tobytes())
    return float(value).hex().encode() if isinstance(value, float | np.floating) else b""
