"""The parsers of csrc/formats. Buffers are flat bytes, and columns are packed int64."""

from typing import Any, Literal, TypeAlias

_Bytes: TypeAlias = bytes | memoryview
#: Why reading stopped: the batch is full, the archive ends, a link or a sparse member is next, or
#: the buffer ends inside a header or inside data.
_Stop: TypeAlias = Literal["more", "end", "link", "sparse", "header", "data"]
#: The member at a stop: its name, whether it is a file, and its start, size and end.
_Entry: TypeAlias = tuple[str, int, int, int, int]
#: Its name, what it links to or None if it is sparse, its offset, and the members before it.
_Unreadable: TypeAlias = tuple[str, str | None, int, int]

CRC32C: Literal["hardware", "portable"]
ZIP_TAIL_BYTES: int
ZIP_SYMBOLIC_LINK: int

def map_file(descriptor: int, size: int, /) -> Any:
    """Return a read-only buffer, or None if the file cannot be mapped."""

def starts_tar_or_tfrecord(head: _Bytes, /) -> bool: ...
def tar_index(
    source: _Bytes | int, /
) -> tuple[bytes, bytes, bytes, bytes, bytes, list[_Unreadable], str | None]:
    """Return the names, their offsets, the data's offsets, sizes and ends, and what is wrong."""

def tar_views(
    archive: memoryview, position: int, /
) -> tuple[list[tuple[str, memoryview]], int, _Stop, _Entry | None]:
    """Return the next members, the position after them, and why there are no more."""

def tar_copies(
    block: bytes, position: int, block_offset: int, is_last: bool, /
) -> tuple[list[tuple[str, bytes, int]], int, _Stop, _Entry | None]:
    """The same for a block of a stream, with copies and their resume offsets."""

def tfrecord_index(source: _Bytes | int, /) -> tuple[bytes, bytes, str | None]: ...
def tfrecord_size(header: _Bytes, record_offset: int, /) -> int: ...
def tfrecord_check(data: _Bytes, trailer: _Bytes, record_offset: int, /) -> None: ...
def tfrecord_views(file: memoryview, position: int, offset: int, /) -> tuple[list[memoryview], int]:
    """Return some of the next whole records, and the position after them."""

def tfrecord_copies(
    block: bytes, position: int, block_offset: int, /
) -> tuple[list[tuple[bytes, int]], int]: ...
def example_features(message: memoryview, /) -> list[tuple[str, int, Any]]:
    """Return each name, kind and values: views for kinds 0 and 1, packed numbers for 2 and 3."""

def zip_find_directory(tail: _Bytes, file_size: int, /) -> tuple[int, int, int, int]:
    """Return the directory's offset, size and count, and the shift of its offsets."""

def zip_read_directory(
    directory: _Bytes, offset: int, count: int, shift: int, /
) -> tuple[bytes, bytes, bytes]: ...
def zip_packed_data(member: memoryview, packed_size: int, offset: int, /) -> memoryview:
    """An error's message lacks its subject."""

def npy_header(file: _Bytes, /) -> tuple[str, int, tuple[int, ...], int, int]:
    """Return the dtype's literal, the Fortran flag, the shape, its product and the offset."""

def wav_header(
    file: _Bytes, allow_truncated: bool, /
) -> tuple[int, int, int, int, Literal["pcm", "float", "alaw", "ulaw"], str]: ...
def wav_samples(
    file: memoryview, allow_truncated: bool, first: int, last: int, /
) -> tuple[memoryview | bytearray, str, tuple[int, int]]:
    """Return the samples, their dtype and their shape."""
