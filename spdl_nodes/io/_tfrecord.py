"""TFRecord files and tf.train.Example messages, without TensorFlow."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import _native_formats as native
from spdl_nodes.io._buffers import as_bytes, buffer_or_descriptor
from spdl_nodes.io._compression import (
    HEAD_BYTES,
    BufferFile,
    Decompressed,
    Readable,
    detect_compression,
    read_some,
    read_up_to,
)
from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._streams import block_size, buffer_or_file, read_item

#: A record's data lies between these.
HEADER_BYTES, TRAILER_BYTES = 12, 4

_FEATURE_DTYPES: dict[int, np.dtype[Any]] = {2: np.dtype(np.float32), 3: np.dtype(np.int64)}


@dataclass(frozen=True, eq=False)
class RecordIndex:
    """Where the data of each record of a TFRecord file lies."""

    offsets: NDArray[np.int64]
    sizes: NDArray[np.int64]
    #: Why the index stops early, if it does. The caller must raise or report it.
    damage: str | None

    def __len__(self) -> int:
        return len(self.offsets)


def detect_tfrecord_compression(head: bytes | memoryview) -> str | None:
    """`detect_compression`, which here also knows TensorFlow's "ZLIB"."""
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and (head[0] * 256 + head[1]) % 31 == 0
    if is_zlib and not native.starts_tar_or_tfrecord(head):
        return detect_compression(head) or "zlib"
    return detect_compression(head)


def index_tfrecord(source: Any) -> RecordIndex:
    """Index an uncompressed buffer, open local file or descriptor, without the GIL.

    Only the lengths are checked; `read_record` checks the data.
    """
    offsets, sizes, damage = native.tfrecord_index(buffer_or_descriptor(source))
    return RecordIndex(np.frombuffer(offsets, np.int64), np.frombuffer(sizes, np.int64), damage)


def read_record(buffer: Any, offset: int, size: int, *, base: int = 0) -> memoryview:
    """Check one record of a `RecordIndex`, and return a view of its data.

    `buffer` holds the file from `base` on, up to `TRAILER_BYTES` past the data at least.
    """
    view = as_bytes(buffer)[offset - base :]
    data = view[:size]
    native.tfrecord_check(data, view[size:], offset - HEADER_BYTES)
    return data


def _cut_off(offset: int) -> FormatError:
    return FormatError(f"The TFRecord at offset {offset} is cut off; fetch or write the file again")


def _batches_of_views(view: memoryview) -> Iterator[Iterable[memoryview]]:
    position = 0
    while position < len(view):
        records, position = native.tfrecord_views(view, position, 0)
        if not records:
            raise _cut_off(position)
        yield records


def _batches_of_copies(
    file: Readable, offset: int, max_bytes: int | None
) -> Iterator[Iterable[tuple[bytes, int]]]:
    block, position = b"", 0  # `block` starts at `offset` in the file.
    while True:
        records, position = native.tfrecord_copies(block, position, offset)
        if records:
            yield records
            continue
        offset, rest, position = offset + position, memoryview(block)[position:], 0
        if len(rest) < HEADER_BYTES:
            if not (data := read_some(file, block_size(file, max_bytes))):
                if rest:
                    raise _cut_off(offset)
                return
            block = bytes(rest) + data
            continue
        size, rest = native.tfrecord_size(rest, offset), rest[HEADER_BYTES:]
        data = read_item(file, rest[:size], size, f"The TFRecord at offset {offset}", max_bytes)
        if len(data) < size:
            raise _cut_off(offset)
        trailer = bytes(rest[size:])
        trailer += read_up_to(file, TRAILER_BYTES - len(trailer))
        native.tfrecord_check(data, trailer, offset)
        offset, block = offset + HEADER_BYTES + size + TRAILER_BYTES, b""
        yield [(data, offset)]


def stream_tfrecord(
    file: Readable, offset: int = 0, *, max_bytes: int | None = None
) -> Iterator[tuple[bytes, int]]:
    """Yield `(data, resume_offset)` for each record, checked. The arguments are `stream_tar`'s."""
    return chain.from_iterable(_batches_of_copies(file, offset, max_bytes))


def iter_tfrecord(
    buf_or_file: Any, *, max_bytes: int | None = None
) -> Iterator[memoryview | bytes]:
    """Yield the data of each record of a TFRecord file, after checking both its checksums.

    An uncompressed buffer or `File` gives views. A binary file-like, which need not seek, and a
    file compressed with gzip, zlib, bz2, xz or zstd give `bytes`. Damage raises `FormatError` with
    its offset, after the records before it.

    Args:
        max_bytes: The most that one record of a compressed file may inflate to. By default 1 GiB,
            or 100 times its compressed size.
    """
    source = buffer_or_file(buf_or_file)
    if isinstance(source, memoryview):
        if not detect_tfrecord_compression(source[:HEAD_BYTES]):
            return chain.from_iterable(_batches_of_views(source))
        source = BufferFile(source)
    file = Decompressed(source, detect_tfrecord_compression)
    return map(itemgetter(0), stream_tfrecord(file, max_bytes=max_bytes))


def parse_example(buf: Any) -> dict[str, Any]:
    r"""Return the features of a serialised `tf.train.Example`.

    A bytes feature is a list of views; the others are 1-D float32 or int64 arrays.

    >>> sn.io.parse_example(b"\n\x10\n\x0e\n\x05label\x12\x05\x1a\x03\n\x01\x07")
    {'label': array([7])}
    """
    return {
        name: values if kind < 2 else np.frombuffer(values, _FEATURE_DTYPES[kind])
        for name, kind, values in native.example_features(as_bytes(buf))
    }
