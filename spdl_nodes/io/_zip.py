"""ZIP archives, in memory or in a file that can seek."""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import _native_formats as native
from spdl_nodes.io._compression import (
    inflate_exactly,
    inflation_limit,
    past_inflation_limit,
    read_up_to,
    zlib,
)
from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._names import PackedNames
from spdl_nodes.io._streams import buffer_or_file

#: The columns of `ZipIndex.entries`. A member's header and data lie between START and END.
START, END, PACKED_SIZE, SIZE, CRC, METHOD, FLAGS = range(7)

_STORED, _LZMA = 0, 14
_CODECS = {8: "deflate", 12: "bz2", _LZMA: "lzma", 93: "zstd", 95: "xz"}
_ENCRYPTED, _LZMA_HAS_END_MARK = 1, 2


@dataclass(frozen=True, eq=False)
class ZipIndex(PackedNames):
    """The files of a ZIP, in the order of its directory."""

    #: A row of seven numbers a member, for `read_zip_member`.
    entries: NDArray[np.int64]


def _read(source: Any, start: int, end: int) -> memoryview:
    if isinstance(source, memoryview):
        return source[start:end]
    source.seek(start)
    return memoryview(read_up_to(source, end - start))


def read_directory(source: Any) -> tuple[bytes, bytes, bytes]:
    """Return the names as stored, their offsets and the entries, of a view or a file."""
    size = len(source) if isinstance(source, memoryview) else source.seek(0, os.SEEK_END)
    tail_start = max(0, size - native.ZIP_TAIL_BYTES)
    tail = _read(source, tail_start, size)
    start, length, count, shift = native.zip_find_directory(tail, tail_start + len(tail))
    # What is found then is a ZIP that was stored in, or joined to, the one that starts the file.
    if shift and bytes(_read(source, 0, 4)) == b"PK\3\4":
        raise FormatError(
            f"The ZIP is cut off at offset {size}, or is several joined; "
            "fetch or write the file again"
        )
    in_tail = start >= tail_start
    directory = (
        tail[start - tail_start :][:length] if in_tail else _read(source, start, start + length)
    )
    return native.zip_read_directory(directory, start, count, shift)


def decode_names(names: bytes, offsets: bytes) -> list[str]:
    """Many tools write UTF-8 without setting its flag, so the content decides."""
    decoded = []
    for start, end in pairwise(memoryview(offsets).cast("q")):
        try:
            decoded.append(names[start:end].decode())
        except UnicodeDecodeError:
            decoded.append(names[start:end].decode("cp437"))
    return decoded


def index_zip(source: Any) -> ZipIndex:
    """Index a ZIP by its central directory. `source` is a buffer or a seekable binary file."""
    names, offsets, entries = read_directory(buffer_or_file(source))
    if not names.isascii():
        encoded = [name.encode() for name in decode_names(names, offsets)]
        names = b"".join(encoded)
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64).tobytes()
    return ZipIndex(
        np.frombuffer(names, np.uint8),
        np.frombuffer(offsets, np.int64),
        np.frombuffer(entries, np.int64).reshape(-1, FLAGS + 1),
    )


def _inflate(packed: memoryview, method: int, size: int, flags: int) -> bytes:
    if method not in _CODECS:
        kind = "Deflate64" if method == 9 else f"method {method}"
        raise FormatError(f"is compressed by {kind}; unpack the archive, and zip it with deflate")
    if method == _LZMA:
        # The five bytes of properties, and a size, are the header of a .lzma file.
        stated = -1 if flags & _LZMA_HAS_END_MARK else size
        packed = memoryview(b"".join((packed[4:9], struct.pack("<q", stated), packed[9:])))
    data = inflate_exactly(_CODECS[method], packed, size)
    if data is None:
        raise FormatError(f"does not inflate to its {size} bytes; fetch or write the file again")
    return data


def unpack_member(
    member: memoryview, entry: Sequence[int], name: str, verify: bool, max_bytes: int | None
) -> memoryview | bytes:
    """`read_zip_member`, given the file's bytes from the entry's START to its END."""
    start, _, packed_size, size, crc, method, flags = entry
    try:
        if flags & _ENCRYPTED:
            raise FormatError("is encrypted; unpack the archive, and zip it without a password")
        if flags & native.ZIP_SYMBOLIC_LINK:
            raise FormatError("is a symbolic link; write the archive without --symlinks")
        packed = native.zip_packed_data(member, packed_size, start)
        data: memoryview | bytes = packed
        if method != _STORED and (packed_size or size):
            if size > inflation_limit(packed_size, max_bytes):
                raise past_inflation_limit(f"of {size} bytes", max_bytes)
            data = _inflate(packed, method, size, flags)
        if len(data) != size or ((verify or data is not packed) and zlib.crc32(data) != crc):
            raise FormatError(
                f"at offset {start} has a bad checksum; fetch or write the file again"
            )
    except FormatError as error:
        raise FormatError(f"The ZIP member {name!r} {error}") from None
    return data


def read_zip_member(
    source: Any,
    entry: Sequence[int] | NDArray[np.int64],
    name: str,
    *,
    base: int = 0,
    verify: bool = True,
    max_bytes: int | None = None,
) -> memoryview | bytes:
    """Return a member's data: a view if it is stored, and else inflated and checked.

    Args:
        source: A buffer that holds the archive from `base` on, or a binary file that can seek.
        entry: The member's row of `ZipIndex.entries`.
        name: For error messages.
        verify: Whether a stored member's checksum is checked too.
        max_bytes: The most that it may inflate to. By default 1 GiB, or 100 times its packed size.
    """
    numbers = entry.tolist() if isinstance(entry, np.ndarray) else entry
    member = _read(buffer_or_file(source), numbers[START] - base, numbers[END] - base)
    return unpack_member(member, numbers, name, verify, max_bytes)
