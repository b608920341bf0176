"""A file's index, as it is stored. Nothing in it is pickled. See docs/stored_formats.md."""

import json
import math
import os
import struct
import zlib
from dataclasses import asdict, dataclass
from typing import BinaryIO

import numpy as np

from spdl_nodes.io._buffers import map_file
from spdl_nodes.sources.file_format import Arrays, Index

VERSION = 1

#: A file's size, and when its contents and its status last changed, in nanoseconds.
Stamp = tuple[int, int, int]

_MAGIC = b"SN-INDEX"
_PREFIX = struct.Struct("<8sIII")  # Then the version, and the header's length and CRC-32.
_MAX_HEADER_BYTES = 1 << 20
_ALIGNMENT = 8
# Processes share what is mapped, but each may have only some 65,000 mappings.
_MAPPED_FROM = 1 << 18


class Unusable(Exception):
    """The stored index is damaged, or of another version."""


@dataclass(frozen=True, slots=True)
class Summary:
    """What is known of a file without loading its index."""

    stamp: Stamp
    #: Its size and a checksum of both its ends, which a copy of the file shares.
    content: str
    count: int
    damage: str | None
    #: The CRC-32 of the arrays.
    checksum: int


def summarize(index: Index, stamp: Stamp, content: str) -> Summary:
    checksum = 0
    for block in _blocks(index.arrays):
        checksum = zlib.crc32(block, checksum)
    return Summary(stamp, content, index.count, index.damage, checksum)


def write_index(file: BinaryIO, summary: Summary, arrays: Arrays) -> None:
    shapes = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    header = json.dumps({**asdict(summary), "arrays": shapes}).encode()
    header += b" " * (-(_PREFIX.size + len(header)) % _ALIGNMENT)
    file.write(_PREFIX.pack(_MAGIC, VERSION, len(header), zlib.crc32(header)) + header)
    for block in _blocks(arrays):
        file.write(block)


def read_summary(path: str) -> Summary:
    with open(path, "rb") as file:
        prefix = file.read(_PREFIX.size)
        return _parse_header(memoryview(prefix + file.read(_header_length(prefix))))[0]


def read_index(path: str) -> tuple[Summary, Arrays]:
    with open(path, "rb") as file:
        is_small = os.fstat(file.fileno()).st_size < _MAPPED_FROM
        data = memoryview(file.read()) if is_small else map_file(path)
    summary, shapes, body = _parse_header(data)
    if zlib.crc32(body) != summary.checksum:
        raise Unusable
    arrays, offset = {}, 0
    try:
        for name, dtype, shape in shapes:
            arrays[name] = np.frombuffer(body, dtype, math.prod(shape), offset).reshape(shape)
            offset += arrays[name].nbytes + -arrays[name].nbytes % _ALIGNMENT
    except (ValueError, TypeError) as error:
        raise Unusable from error
    return summary, arrays


def _blocks(arrays: Arrays) -> list[memoryview]:
    blocks: list[memoryview] = []
    for array in arrays.values():
        blocks += array.ravel().view(np.uint8).data, memoryview(bytes(-array.nbytes % _ALIGNMENT))
    return blocks


def _header_length(data: bytes | memoryview) -> int:
    if len(data) < _PREFIX.size:
        raise Unusable
    magic, version, length, _ = _PREFIX.unpack_from(data)
    if (magic, version) != (_MAGIC, VERSION) or length > _MAX_HEADER_BYTES:
        raise Unusable
    return int(length)


def _parse_header(data: memoryview) -> tuple[Summary, list[tuple[str, str, list[int]]], memoryview]:
    end = _PREFIX.size + _header_length(data)
    text = bytes(data[_PREFIX.size : end])
    if zlib.crc32(text) != _PREFIX.unpack_from(data)[3]:
        raise Unusable
    try:
        header = json.loads(text)
        shapes = header.pop("arrays")
        return Summary(**{**header, "stamp": tuple(header["stamp"])}), shapes, data[end:]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Unusable from error
