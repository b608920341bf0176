"""What the file methods of `Node` do to one item. Worker processes load it without torch."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from spdl_nodes.engine.errors import describe
from spdl_nodes.engine.work import with_field
from spdl_nodes.io import File, FormatError
from spdl_nodes.io._buffers import as_bytes
from spdl_nodes.io._compression import Decompressed, decompress, past_inflation_limit, read_some
from spdl_nodes.storage import saving
from spdl_nodes.storage.listing import address_of
from spdl_nodes.storage.location import Location, RemoteFile
from spdl_nodes.storage.options import Storage, StorageOptions
from spdl_nodes.storage.remote_stream import BLOCK_BYTES
from spdl_nodes.storage.urls import is_web

_HEX = re.compile("[0-9a-f]+")


class Opener:
    def __init__(self, options: StorageOptions) -> None:
        self._storage = Storage(**options)

    def open(self, file: Any) -> io.BufferedReader:
        stream = self._locate(file).open()
        _ = stream.size  # Makes the request here, where the workers and the error policy are.
        return io.BufferedReader(stream, 1 << 16)

    def read(self, file: Any) -> bytes:
        if _is_open(file):
            with file:
                return b"".join(_blocks(file))
        return self._locate(file).read()

    def _locate(self, file: Any) -> Location:
        if isinstance(file, RemoteFile):
            return file.location.using(self._storage)
        if not isinstance(file, str | os.PathLike):
            raise TypeError(
                f"expected a path, a URL or a File, got {type(file).__name__}; "
                "if that is one field of the item, name it with key="
            )
        return Location(address_of(file), self._storage)


def decompressed(max_bytes: int | None, data: Any) -> Any:
    if _is_open(data):
        return io.BufferedReader(_Inflating(data, max_bytes), 1 << 16)
    data = data.read() if isinstance(data, File) else data
    result = decompress(_view(data), max_bytes=max_bytes)
    return result if isinstance(result, bytes) else data


class _Inflating(Decompressed):
    """Owns its file, and keeps that file's name."""

    def __init__(self, file: Any, max_bytes: int | None) -> None:
        self._owned, self._max_bytes, self.name = file, max_bytes, _name_of(file)
        super().__init__(file)

    def read(self, size: int | None = -1, /) -> bytes:
        try:
            data = super().read(size)
            if self.compression and self._max_bytes is not None and self.produced > self._max_bytes:
                raise past_inflation_limit(f"The {self.compression} data", self._max_bytes)
        except FormatError as error:
            if size is not None and size >= 0:  # Else an inner call has added the note.
                error.add_note(f"In {self.name!r}.")
            raise
        return data

    def close(self) -> None:
        self._owned.close()
        super().close()


class HashCheck:
    def __init__(self, expected: Any, algorithm: str, key: Any) -> None:
        if algorithm not in (known := hashlib.algorithms_available) or "shake" in algorithm:
            choices = ", ".join(sorted(name for name in known if "shake" not in name))
            raise ValueError(f"algorithm must be one of {choices}, got {algorithm!r}")
        self._algorithm, self._key, self._expected = algorithm, key, expected
        if isinstance(expected, Mapping):
            self._expected = {
                os.fspath(name).removeprefix("./"): self._digest(digest)
                for name, digest in expected.items()
            }
        elif not callable(expected):
            self._expected = self._digest(expected)

    def __call__(self, item: Any) -> Any:
        data = _data_of(item, self._key)
        name = item[0] if _is_pair(item) else _name_of(data)
        wanted = self._wanted(item, name)
        start = data.tell() if _is_open(data) and data.seekable() else None
        if _is_open(data) and start is None:
            raise TypeError("this stream can be read only once; put .read_files() before the check")
        state = hashlib.new(self._algorithm, usedforsecurity=False)
        for block in _blocks(data):
            state.update(block)
        if start is not None:
            data.seek(start)
        if (found := state.hexdigest()) != wanted:
            raise FormatError(
                f"{name or 'the data'} has the {self._algorithm} hash {found}, where {wanted} is "
                "expected; it is damaged or another file, so fetch it again"
            )
        return item

    def _wanted(self, item: Any, name: str | None) -> str:
        expected = self._expected
        if not isinstance(expected, dict):
            return self._digest(expected(item)) if callable(expected) else str(expected)
        if name is None:
            raise TypeError(
                "bytes have no name to look up a hash by; check before .read_files(), or pass a "
                "function that returns the item's hash"
            )
        parts = (unquote(name) if is_web(name) else name).split("/")
        for ending in (name, *("/".join(parts[start:]) for start in range(len(parts)))):
            if ending in expected:
                return str(expected[ending])
        raise KeyError(f"no hash is given for {name}; add its path, or the end of its path")

    def _digest(self, given: Any) -> str:
        length = 2 * hashlib.new(self._algorithm, usedforsecurity=False).digest_size
        digest = given.strip().lower() if isinstance(given, str) else ""
        if len(digest) != length or not _HEX.fullmatch(digest):
            raise ValueError(
                f"a {self._algorithm} hash is a str of {length} hex digits, got {describe(given)}; "
                "for another kind, pass algorithm="
            )
        return digest


class Saver:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        filename: Callable[[Any], Any],
        overwrite: bool,
        key: Any,
    ) -> None:
        if not callable(filename):
            raise TypeError(f"filename must be a function of the item, got {describe(filename)}")
        self._folder, self._filename = saving.local_destination(folder), filename
        self._overwrite, self._key = overwrite, key

    def __call__(self, item: Any) -> Any:
        path = saving.path_below(self._folder, self._filename(item))
        data = _data_of(item, self._key)
        try:
            saving.save(path, _blocks(data), self._overwrite)
        finally:
            if _is_open(data):
                data.close()
        return File(path) if self._key is None else with_field(item, self._key, File(path))


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def _is_open(data: Any) -> bool:
    return isinstance(data, io.IOBase)


def _data_of(item: Any, key: Any) -> Any:
    if key is not None:
        return item[key]
    return item[1] if _is_pair(item) else item


def _name_of(data: Any) -> str | None:
    if isinstance(data, File):
        return data.path
    name = data if isinstance(data, os.PathLike) else getattr(data, "name", None)
    return os.fsdecode(name) if isinstance(name, str | os.PathLike) else None


def _view(data: Any) -> memoryview:
    if isinstance(data, str | os.PathLike):  # Text from a data set must never choose a file.
        raise TypeError(
            f"expected bytes or a file, got {type(data).__name__}; put .open_files() or "
            ".read_files() first if it is a path or a URL, and encode it if it is text"
        )
    if isinstance(data, Mapping | tuple | list):
        raise TypeError(
            f"expected bytes or a file, got {type(data).__name__}; name the field with key=, "
            "as in key=1 for (name, data)"
        )
    return as_bytes(data)


def _blocks(data: Any) -> Iterator[bytes | memoryview]:
    if isinstance(data, File):
        with data.location.open() if isinstance(data, RemoteFile) else open(data, "rb") as file:
            yield from _blocks(file)
    elif _is_open(data):
        while block := read_some(data, BLOCK_BYTES):
            yield block
    else:
        yield _view(data)
