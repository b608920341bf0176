"""What reading tars and TFRecords from a file-like has in common."""

import io
from collections import deque
from contextlib import suppress
from typing import IO, Any

from spdl_nodes.io._buffers import as_bytes, map_file
from spdl_nodes.io._compression import (
    BLOCK_BYTES,
    PLAIN_BLOCK_BYTES,
    Decompressed,
    Readable,
    inflation_limit,
    past_inflation_limit,
    read_some,
)
from spdl_nodes.io._file import File

#: This much of an item is inflated before its ratio is judged.
_SAMPLE_BYTES = 2**24
MAX_KEPT_BYTES = 2**26


def buffer_or_file(source: Any) -> memoryview | Readable:
    """Return a view of `source` if it is memory or a `File`, and else the file-like that it is."""
    if isinstance(source, File) and source.is_local:
        return map_file(source)
    try:
        return as_bytes(source)
    except TypeError:
        if not callable(getattr(source, "read", None)):
            raise
    file: Readable = source
    return file


class Rereadable:
    """Reads a file-like from where it stands, and can start over once.

    If the file cannot seek, that works only within its first `MAX_KEPT_BYTES`, which are kept.
    """

    def __init__(self, file: Any) -> None:
        self._file = file
        self._start: int | None = None
        with suppress(AttributeError, OSError):
            self._start = file.tell() if file.seekable() else None
        self._kept: deque[bytes] = deque()
        self._room = MAX_KEPT_BYTES if self._start is None else -1
        self._replaying = False

    def read(self, size: int, /) -> bytes:
        if self._replaying and self._kept:
            data = self._kept.popleft()
            if len(data) > size:
                self._kept.appendleft(data[size:])
            return data[:size]
        data = read_some(self._file, size)
        if data and self._room >= 0 and not self._replaying:
            self._room -= len(data)
            self._kept.append(data)
            if self._room < 0:
                self._kept.clear()
        return data

    @property
    def can_seek(self) -> bool:
        return self._start is not None

    def start_over(self) -> bool:
        """Go back to the start, and return whether that was possible."""
        self._replaying = True
        if self._start is not None:
            self._file.seek(self._start)
        return self._start is not None or self._room >= 0


def inflating(file: Readable) -> Decompressed | None:
    """Return `file` if the limit on inflation applies to it."""
    return file if isinstance(file, Decompressed) and file.compression else None


def block_size(file: Readable, max_bytes: int | None) -> int:
    """Return how much to read at once: so little that no item past `max_bytes` fits a block."""
    if not inflating(file):
        return PLAIN_BLOCK_BYTES
    return BLOCK_BYTES if max_bytes is None else max(1, min(max_bytes, BLOCK_BYTES))


def copy_whole(file: Readable, spool: IO[bytes], subject: str, max_bytes: int | None) -> None:
    """Copy an archive. `max_bytes` is about one member, so it can only raise the limit."""
    stream = inflating(file)
    while data := read_some(file, BLOCK_BYTES):
        spool.write(data)
        if stream and spool.tell() > max(inflation_limit(stream.consumed, None), max_bytes or 0):
            raise past_inflation_limit(subject, None)


def read_item(
    file: Readable, start: memoryview, size: int, subject: str, max_bytes: int | None
) -> bytes:
    """Complete an item of `size` bytes that begins with `start`. It is shorter if `file` ends.

    A header may claim any size, so memory grows only as bytes arrive.
    """
    stream = inflating(file)
    if stream and max_bytes is not None and size > max_bytes:
        raise past_inflation_limit(subject, max_bytes)
    left, consumed = size - len(start), stream.consumed if stream else 0
    data = read_some(file, min(left, _SAMPLE_BYTES)) if left else b""
    if len(data) == left:
        return b"".join((start, data)) if start else data
    output = io.BytesIO()
    output.write(start)
    while data:
        left -= len(data)
        output.write(data)
        if stream and output.tell() > _SAMPLE_BYTES:
            packed = size * (stream.consumed - consumed) // output.tell()
            if size > inflation_limit(packed, max_bytes):
                raise past_inflation_limit(subject, max_bytes)
        data = read_some(file, min(left, BLOCK_BYTES)) if left else b""
    return output.getvalue()
