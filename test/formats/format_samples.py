"""What the tests of the parsers share."""

import bz2
import gzip
import io
import lzma
import sys
from importlib import import_module

import numpy as np
import pytest

from spdl_nodes.io import FormatError

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

COMPRESSORS = {
    "gzip": lambda data: gzip.compress(data, 1),
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
}


class Pipe:
    """A file-like that can only read, and gives at most `step` bytes at a time."""

    def __init__(self, data, step=777):
        self._file, self._step = io.BytesIO(data), step

    def read(self, size):
        return self._file.read(min(size, self._step))


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def is_view_of(result, buffer):
    array = result if isinstance(result, np.ndarray) else np.frombuffer(result, np.uint8)
    return np.shares_memory(array, np.frombuffer(buffer, np.uint8))


def spoiled(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def read_until_error(items, match):
    """Return the items that come before the FormatError which must end them."""
    seen = []
    with pytest.raises(FormatError, match=match):
        seen.extend(items)
    return seen


def write_with_hole(path, head, hole, tail):
    """Write a file of gigabytes that takes no room."""
    with open(path, "wb") as file:
        file.write(head)
        file.seek(hole, io.SEEK_CUR)
        file.write(tail)
