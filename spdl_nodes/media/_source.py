"""Turns whatever names or holds a media file into what torchcodec opens."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Unpack

import numpy as np
import torch

from spdl_nodes.io import File, FormatError
from spdl_nodes.io._buffers import as_bytes
from spdl_nodes.io._extras import require_torchcodec
from spdl_nodes.media._input import Input, NamedDecoder, NamedDemuxer
from spdl_nodes.storage import Location, RemoteFile, Storage, StorageOptions, Stream, is_url

#: A larger remote file is read in ranges, so that memory stays flat.
_DOWNLOADED_WHOLE = 32 << 20
#: Reading on is quicker than a new request for a gap up to this size.
_READ_THROUGH = 1 << 20


@cache
def require_ffmpeg() -> None:
    """Raise one clear error unless torchcodec has found FFmpeg's libraries."""
    if require_torchcodec().ffmpeg_major_version is None:
        raise RuntimeError(
            "audio and video need FFmpeg's shared libraries, version 4 to 9, and torchcodec found "
            "none. Install them, like 'apt install ffmpeg' or 'conda install ffmpeg'; a static "
            "ffmpeg program is not enough."
        )


class Source:
    """One media file. It is for one thread, and holds no descriptor of its own."""

    def __init__(self, name: str, content: "str | memoryview | _Reader", size: int) -> None:
        #: For messages. It holds no credential.
        self.name = name
        self.size = size
        #: An absolute path, the file's bytes, or a seekable reader.
        self.content = content
        #: What an `Input` has named.
        self.demuxing: NamedDemuxer | None = None
        self.decoding: NamedDecoder | None = None

    @property
    def is_forced(self) -> bool:
        """Whether our own readers and torchcodec's one-call decoders must leave it alone."""
        return self.demuxing is not None or self.decoding is not None

    @property
    def has_known_header(self) -> bool:
        return self.demuxing is None or self.demuxing.has_known_header

    def handle(self) -> Any:
        """Return what a torchcodec decoder or `Demuxer` takes. Call it again for each."""
        require_ffmpeg()
        if isinstance(self.content, memoryview):
            # torch warns of read-only memory, which FFmpeg only reads.
            return torch.from_numpy(np.asarray(_Writable(self.content)))
        return self.content if isinstance(self.content, str) else Cursor(self)

    def read_at(self, offset: int, count: int) -> bytes | memoryview:
        """Return `count` bytes from `offset`, or as many as the file has."""
        count = min(count, self.size - offset)
        if count <= 0:
            return b""
        if isinstance(self.content, memoryview):
            return self.content[offset : offset + count]
        if isinstance(self.content, _Reader):
            return self.content.read_at(offset, count)
        descriptor = os.open(self.content, os.O_RDONLY)
        try:
            return os.pread(descriptor, count, offset)
        finally:
            os.close(descriptor)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn torchcodec's errors into a `FormatError` that names the file.

        A failure of the file-like or of the download is raised as itself.
        """
        try:
            with naming(self.name):
                yield
        except FormatError:
            if isinstance(self.content, _Reader) and self.content.error is not None:
                raise self.content.error from None
            raise


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Turn torchcodec's errors into a `FormatError` that starts with `name`."""
    require_ffmpeg()
    try:
        yield
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        raise FormatError(
            f"{name} is damaged, cut off or in a format that FFmpeg cannot read: {reason_of(error)}"
        ) from error


def reason_of(error: RuntimeError) -> str:
    """Drop the C++ function and line with which torchcodec's messages start."""
    return str(error).rpartition(".cpp:")[2].lstrip("0123456789, ").strip()


def open_source(src: Any, **options: Unpack[StorageOptions]) -> Source:
    """Open a path, URL, `File`, buffer or binary file-like. A `Source` is returned as it is."""
    if isinstance(src, Source):
        return src
    if isinstance(src, Input):
        source = open_source(src._src, **options)
        source.demuxing, source.decoding = src._demuxing, src._decoding
        return source
    storage = Storage(**options) if options else None
    if isinstance(src, RemoteFile):
        source = _remote(src.location if storage is None else src.location.using(storage))
    elif isinstance(src, File) and not src.is_local:
        source = _in_memory(src.read(), repr(src.path))
    elif isinstance(src, str | os.PathLike):
        path = os.fsdecode(src)
        source = _remote(Location(path, storage or Storage())) if is_url(path) else _local(path)
    elif hasattr(src, "read") and not _is_buffer(src):
        source = _file_like(src)
    else:
        try:
            source = _in_memory(src)
        except TypeError:
            raise TypeError(
                "a media file must be a path, a URL, an sn.File, a buffer, a binary file object "
                f"or a media.Input, got {type(src).__name__}"
            ) from None
    if not source.size:
        raise FormatError(f"{source.name} is empty")
    return source


def _is_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def _in_memory(buffer: Any, name: str | None = None) -> Source:
    view = as_bytes(buffer)
    return Source(name or f"the buffer of {len(view)} bytes", view, len(view))


def _local(path: str) -> Source:
    status = os.stat(path)
    # torchcodec takes only paths in UTF-8, and must be able to seek.
    is_utf8 = path.encode(errors="ignore").decode() == path
    if not (stat.S_ISREG(status.st_mode) and is_utf8 and os.access(path, os.R_OK)):
        return _in_memory(File(path), repr(path))
    # Absolute, or FFmpeg would take the start of "12:30.mp4" for a protocol.
    return Source(repr(path), os.path.join(os.getcwd(), path), status.st_size)


def _file_like(file: Any) -> Source:
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file is open for text; open it with 'rb'")
    label = getattr(file, "name", None)
    name = repr(label) if isinstance(label, str) and label else f"the {type(file).__name__}"
    if not (file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")):
        return _in_memory(file.read(), name)
    end = file.seek(0, os.SEEK_END)
    size = file.tell() if end is None else end
    return Source(name, _Reader(file, size), size)


def _remote(location: Location) -> Source:
    name = repr(location.name)
    with location.open() as stream:
        size = stream.size
        if size is None or size <= _DOWNLOADED_WHOLE:
            return _in_memory(stream.readall(), name)
        return Source(name, _Reader(_Ranges(location, stream.version), size), size)


class _Writable:
    """Presents a view's memory to NumPy as writable, and keeps it alive."""

    def __init__(self, view: memoryview) -> None:
        self._array = np.frombuffer(view, np.uint8)
        address = self._array.__array_interface__["data"][0]
        self.__array_interface__ = {**self._array.__array_interface__, "data": (address, False)}


class _Ranges:
    """A remote file that can seek."""

    def __init__(self, location: Location, version: str) -> None:
        self._location, self._version = location, version
        self._stream: Stream | None = None
        self._position = 0

    def seek(self, offset: int, whence: int) -> None:
        if self._stream is not None and 0 <= offset - self._position <= _READ_THROUGH:
            while self._position < offset and self.read(offset - self._position):
                pass
            return
        if self._stream is not None:
            self._stream.close()
        self._stream, self._position = self._location.open(offset, self._version), offset

    def read(self, count: int) -> bytes:
        assert self._stream is not None
        data = self._stream.read(count)
        self._position += len(data)
        return data


class _Reader:
    """Reads a file-like at any offset, and remembers its error: torchcodec keeps only the text."""

    def __init__(self, file: Any, size: int) -> None:
        self._file, self.size = file, size
        self.error: BaseException | None = None

    def read_at(self, offset: int, count: int) -> bytes:
        parts = []
        count = min(count, self.size - offset)
        try:
            if count > 0:
                self._file.seek(offset, os.SEEK_SET)
            while count > 0 and (part := self._file.read(count)):
                parts.append(part)
                count -= len(part)
        except BaseException as error:
            self.error = error
            raise
        return b"".join(parts)


class Cursor:
    """One demuxer's place in a source."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def read(self, count: int) -> bytes:
        data = bytes(self._source.read_at(self._position, count))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position
