"""The windows of a file of token ids."""

import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib.format import MAGIC_PREFIX
from numpy.typing import NDArray

from spdl_nodes.io import FormatError
from spdl_nodes.io import _native_formats as native
from spdl_nodes.io._compression import Readable, detect_compression, read_up_to
from spdl_nodes.sources.file_format import (
    Arrays,
    FileFormat,
    Index,
    Record,
    RunLayout,
    Spans,
)
from spdl_nodes.sources.opened_file import OpenedFile

_HEAD_BYTES, _READ_BYTES = 4096, 1 << 18
# llm.c and its descendants start a shard with 256 int32: a mark, a version and the token count.
_LLM_C_BYTES = 1024
_LLM_C_TYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
# Each takes in enough of a header that tokens would not start so by chance.
_CONTAINERS = {
    "a ZIP, as numpy.savez and torch.save write": rb"PK\x03\x04[\0-\x3f]\0..[\0\x08]\0",
    "a safetensors file": rb'....\0{4}\{ *"',
    "an HDF5 file": rb"\x89HDF\r\n\x1a\n",
    "a Parquet or Arrow file": rb"PAR1\x15[\0-\x06]\x15|ARROW1\0\0",
}
# Any bytes can be tokens, and as uint16, ids 35615 and 8 are gzip's signature.
_GZIP_HEADER = rb"...[\0-\x1f]....[\0\x02\x04][\0-\x13\xff]"


class _Tokens(NamedTuple):
    """Where a file's tokens start, and how many its header promises, if it has one."""

    dtype: np.dtype[Any]
    offset: int
    promised: int | None


class TokenFormat(FileFormat):
    reader = "read_tokens"
    has_small_records = True

    def __init__(self, length: int, stride: int, dtype: np.dtype[Any] | None) -> None:
        super().__init__()
        self.length, self.stride, self._dtype = length, stride, dtype

    def arguments(self) -> dict[str, Any]:
        dtype = None if self._dtype is None else self._dtype.str
        return {"window": self.length, "stride": self.stride, "dtype": dtype}

    def compression(self, head: bytes) -> str | None:
        found = detect_compression(head)
        return None if found == "gzip" and not re.match(_GZIP_HEADER, head, re.DOTALL) else found

    def nothing_chosen(self, names: Any) -> Exception:
        return ValueError(
            f"no file has the {self.length} tokens of one window, {names[0]} among them; a window "
            "lies within one file, so lower length or join the files"
        )

    def scan(self, file: BinaryIO) -> Index:
        tokens = self._tokens(file.read(_HEAD_BYTES))
        held, damage = _held(tokens, os.fstat(file.fileno()).st_size)
        arrays = {"offset": np.array([tokens.offset]), "type": np.empty(0, tokens.dtype)}
        return Index(max(0, (held - self.length) // self.stride + 1), arrays, damage)

    def layout(self, arrays: Arrays) -> RunLayout:
        return _Windows(self, arrays["type"].dtype, int(arrays["offset"][0]))

    def records(self, file: OpenedFile, resume: int | None) -> Iterator[Record]:
        """`resume` counts the windows given."""
        stream: Readable = file.at(0)
        data = read_up_to(stream, _HEAD_BYTES)
        tokens, number, base = self._tokens(data), resume or 0, 0
        size, step = self.length * tokens.dtype.itemsize, self.stride * tokens.dtype.itemsize
        if number:  # From within the last window given, since the next may lie past the end.
            base = tokens.offset + (number - 1) * step
            stream, data = file.at(base), b""
        while True:
            start = tokens.offset + number * step - base
            is_promised = tokens.promised is None or (
                number * self.stride + self.length <= tokens.promised
            )
            if start + size <= len(data) and is_promised:
                number += 1
                yield _window(data, tokens.dtype, self.length, start), 8 * self.length, number
            elif more := read_up_to(stream, max(_READ_BYTES, size)):
                used = min(start, len(data)) if is_promised else len(data)
                data, base = data[used:] + more, base + used
            else:
                break
        if damage := _held(tokens, base + len(data))[1]:
            raise FormatError(damage)

    def _tokens(self, head: bytes) -> _Tokens:
        for name, start in _CONTAINERS.items():
            if re.match(start, head, re.DOTALL):
                raise FormatError(f"it is {name}; save its tokens with numpy.save or array.tofile")
        if head.startswith(MAGIC_PREFIX):
            tokens = _npy_tokens(head)
        elif (stored := _LLM_C_TYPES.get(head[:8])) and len(head) >= _LLM_C_BYTES:
            tokens = _Tokens(np.dtype(stored), _LLM_C_BYTES, struct.unpack_from("<I", head, 8)[0])
        elif self._dtype is not None:
            return _Tokens(self._dtype, 0, None)
        else:
            raise FormatError(
                "it has no header that says how wide a token is; pass the type that it was written "
                "with, such as dtype='uint16' or dtype='uint32'"
            )
        if self._dtype is not None and self._dtype != tokens.dtype:
            raise FormatError(
                f"its header says {tokens.dtype}, not {self._dtype}; correct or omit dtype="
            )
        return tokens


def _npy_tokens(head: bytes) -> _Tokens:
    descr, is_fortran, shape, count, offset = native.npy_header(memoryview(head))
    name = descr.strip("'\"")
    if name.lstrip("<>|=") not in {kind + width for kind in "iu" for width in "1248"}:
        raise FormatError(f"the array holds {descr[:60]}, not token ids; save it as integers")
    if is_fortran and sum(side > 1 for side in shape) > 1:
        raise FormatError("the array is stored by column; save numpy.ascontiguousarray(tokens)")
    return _Tokens(np.dtype(name), offset, count)


def _held(tokens: _Tokens, size: int) -> tuple[int, str | None]:
    """Return how many tokens a file of `size` bytes has, and what is wrong with that size."""
    held, spare = divmod(size - tokens.offset, tokens.dtype.itemsize)
    if tokens.promised is None:
        problem = (
            f"its {size} bytes are no whole number of {tokens.dtype} tokens; correct dtype=, or "
            "fetch or write the file again"
        )
        return held, problem if spare else None
    problem = (
        f"its header promises {tokens.promised} tokens, but it has {held}; fetch or write it again"
    )
    return min(held, tokens.promised), problem if held != tokens.promised else None


def _window(data: bytes, dtype: np.dtype[Any], length: int, start: int = 0) -> NDArray[np.int64]:
    return np.frombuffer(data, dtype, length, start).astype(np.int64)


class _Windows(RunLayout):
    def __init__(self, windows: TokenFormat, dtype: np.dtype[Any], offset: int) -> None:
        self._dtype, self._offset, self._length = dtype, offset, windows.length
        self._size, self._step = windows.length * dtype.itemsize, windows.stride * dtype.itemsize

    def locate_run(self, numbers: list[int]) -> tuple[Spans, Callable[[list[bytes]], list[Any]]]:
        spans = [(self._offset + number * self._step, self._size) for number in numbers]
        return spans, lambda parts: [_window(p, self._dtype, self._length) for p in parts]
