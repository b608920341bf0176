"""Recognises gzip, bz2, xz and zstd by content, and inflates them within a limit."""

import io
import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

from spdl_nodes.io import _native_formats as native
from spdl_nodes.io._buffers import as_bytes
from spdl_nodes.io._errors import FormatError

try:
    zlib = import_module("isal.isal_zlib")  # It inflates twice as fast, on x86-64 and Arm.
except ImportError:
    zlib = import_module("zlib")

#: By default one item may inflate to this size, or to `MAX_RATIO` times its compressed size.
MAX_INFLATED_BYTES = 2**30
MAX_RATIO = 100
#: How much of a file `detect_compression` needs.
HEAD_BYTES = 512
BLOCK_BYTES = 2**18

# Each read of a download passes many layers; at 256 KiB they cost as much as the copies.
PLAIN_BLOCK_BYTES = 2**20
_INPUT_BYTES = 2**16
_MAX_WINDOW_LOG = 31  # What `zstd --long=31` writes.
_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # pzstd starts with a skippable frame.
)


class Readable(Protocol):
    """A binary file-like. It may return fewer bytes than were asked for, and none at its end."""

    def read(self, size: int, /) -> bytes: ...


def detect_compression(head: bytes | memoryview) -> str | None:
    """Return "gzip", "bz2", "xz", "zstd" or None, given a file's first `HEAD_BYTES` bytes."""
    match = _SIGNATURES.match(head)
    # A tar starts with a name and a TFRecord with a length, which can look like a signature.
    if match is None or native.starts_tar_or_tfrecord(head):
        return None
    return match.lastgroup


def inflation_limit(packed: int, max_bytes: int | None) -> int:
    """Return the size to which `packed` compressed bytes may inflate."""
    return max(MAX_INFLATED_BYTES, MAX_RATIO * packed) if max_bytes is None else max_bytes


def past_inflation_limit(subject: str, max_bytes: int | None) -> FormatError:
    limit = f"max_bytes={max_bytes}"
    if max_bytes is None:
        limit = f"the limit of {MAX_INFLATED_BYTES} bytes or {MAX_RATIO} times its compressed size"
    return FormatError(f"{subject} inflates past {limit}; if that is intended, raise max_bytes")


class _Inflater:
    """Gives zlib's decompressor the interface that those of bz2, lzma and zstd share."""

    def __init__(self, window_bits: int) -> None:
        self._inner = zlib.decompressobj(window_bits)
        self.needs_input = True

    def decompress(self, data: bytes, max_length: int) -> bytes:
        inner = self._inner
        output: bytes = inner.decompress(data or inner.unconsumed_tail, max_length)
        self.needs_input = not inner.unconsumed_tail and len(output) < max_length
        return output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def _codec(name: str) -> tuple[Callable[[], Any], type[Exception]]:
    """Return what makes a decompressor, and what that raises for damage."""
    if window_bits := {"gzip": 31, "zlib": 15, "deflate": -15}.get(name):
        return lambda: _Inflater(window_bits), zlib.error
    if name == "bz2":
        return import_module("bz2").BZ2Decompressor, OSError
    if name in ("xz", "lzma"):
        lzma = import_module("lzma")
        return lzma.LZMADecompressor, lzma.LZMAError
    zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    options = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG}
    return lambda: zstd.ZstdDecompressor(options=options), zstd.ZstdError


def inflate_exactly(codec: str, packed: memoryview, size: int) -> bytes | None:
    """Return one stream's `size` bytes, or None if it is damaged or holds more or fewer."""
    new_decoder, decoder_error = _codec(codec)
    try:
        data: bytes = new_decoder().decompress(packed, size + 1)
    except decoder_error:
        return None
    return data if len(data) == size else None


class BufferFile:
    """Reads a buffer as a file, without the copy that `io.BytesIO` makes."""

    def __init__(self, view: memoryview) -> None:
        self._view, self._position = view, 0

    def read(self, size: int, /) -> bytes:
        data = self._view[self._position : self._position + size].tobytes()
        self._position += len(data)
        return data

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, /) -> None:
        self._position = position


def read_some(file: Readable, size: int) -> bytes:
    data = file.read(size)
    if type(data) is bytes:
        return data
    if data is None or isinstance(data, str):
        raise TypeError(f"{file!r} must be a blocking binary file; open it with mode 'rb'")
    return bytes(data)


def read_up_to(file: Readable, size: int) -> bytes:
    """Read `size` bytes, or fewer at the file's end. Memory grows only as bytes arrive."""
    output = io.BytesIO()
    while (left := size - output.tell()) and (
        data := read_some(file, min(left, PLAIN_BLOCK_BYTES))
    ):
        if len(data) == size:
            return data
        output.write(data)
    return output.getvalue()


class Decompressed(io.RawIOBase):
    """Reads `file` from where it stands, and inflates it if its content is compressed.

    It never seeks or closes `file`, and reads its first bytes at once. Streams that follow each
    other are joined, as `cat a.gz b.gz` writes them. Damage and an early end raise `FormatError`,
    once all that came before has been read. As with any raw file, `read(n)` may give fewer than
    `n` bytes; wrap it in `io.BufferedReader` for lines.

    Args:
        file: Anything with `read(size)`.
        detect: Names the compression of the first bytes. It may also say "zlib" or "deflate".
    """

    def __init__(
        self, file: Readable, detect: Callable[[bytes], str | None] = detect_compression
    ) -> None:
        self._file = file
        self._input = read_up_to(file, HEAD_BYTES)
        #: None if the file is passed through unchanged.
        self.compression = detect(self._input)
        #: Bytes taken from `file`, and bytes given out.
        self.consumed, self.produced = len(self._input), 0
        if self.compression:
            self._new_decoder, self._decoder_error = _codec(self.compression)
            self._decoder = self._new_decoder()

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.produced

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            return read_up_to(self, sys.maxsize)
        if size and self.compression:
            data = self._inflate(size)
        elif self._input or not size:
            data, self._input = self._input[:size], self._input[size:]
        else:
            data = self._take(size)
        self.produced += len(data)
        return data

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def skip(self, count: int) -> None:
        """Read past `count` bytes, which is how a compressed file is resumed."""
        end = self.produced + count
        while self.produced < end:
            if not self.read(min(end - self.produced, BLOCK_BYTES)):
                raise FormatError(
                    f"The data ends at offset {self.produced}, before offset {end}; "
                    "the file has changed or is cut off"
                )

    def _take(self, size: int) -> bytes:
        data = read_some(self._file, size)
        self.consumed += len(data)
        return data

    def _inflate(self, size: int) -> bytes:
        while not self._decoder.eof or self._start_next_stream():
            starved = self._decoder.needs_input
            data, self._input = self._input or (self._take(_INPUT_BYTES) if starved else b""), b""
            try:
                output: bytes = self._decoder.decompress(data, size)
            except self._decoder_error as error:
                raise self._damage(f"is damaged before offset {self.consumed} ({error})") from None
            if output:
                return output
            if starved and not data and not self._decoder.eof:
                raise self._damage(f"is cut off at offset {self.consumed}")
        return b""

    def _start_next_stream(self) -> bool:
        # Tape blocking, and xz, pad a stream with zeros.
        data = self._decoder.unused_data.lstrip(b"\0")
        while not data:
            if not (data := self._take(_INPUT_BYTES)):
                return False
            data = data.lstrip(b"\0")
        self._input, self._decoder = data, self._new_decoder()
        return True

    def _damage(self, problem: str) -> FormatError:
        return FormatError(f"The {self.compression} data {problem}; fetch or write the file again")


def decompress(buffer: Any, *, max_bytes: int | None = None) -> bytes | memoryview:
    """Inflate a whole gzip, bz2, xz or zstd buffer. Any other comes back as a view of itself.

    Args:
        max_bytes: The most that it may inflate to. By default 1 GiB, or 100 times its size.
    """
    view = as_bytes(buffer)
    if not detect_compression(view[:HEAD_BYTES]):
        return view
    stream = Decompressed(BufferFile(view))
    data = read_up_to(stream, inflation_limit(len(view), max_bytes))
    if stream.read(1):
        raise past_inflation_limit(f"The {stream.compression} data", max_bytes)
    return data
