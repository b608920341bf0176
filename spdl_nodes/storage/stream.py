"""A file that is open for reading."""

import io
import os
import stat
import threading
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from spdl_nodes.storage.errors import changed

T = TypeVar("T")

_SAMPLED_BYTES = 1 << 16


class Stream(io.RawIOBase):
    """A raw binary stream. As with any such, `readinto` may give fewer bytes than fit.

    One thread reads. Any thread may call `close()`, which does not block, and makes a read that
    is waiting for the network or for a retry raise `ValueError`.
    """

    #: For messages. It holds no credential.
    name: str

    @property
    def version(self) -> str:
        """A short text that differs if the file does. Store it beside an offset.

        Before the first read of a remote file, this and `size` make the request.
        """
        raise NotImplementedError

    @property
    def size(self) -> int | None:
        """The length of the whole file, unless the server does not tell."""
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<stream of {self.name}>"


class LocalStream(Stream):
    def __init__(self, path: str, offset: int, version: str | None) -> None:
        self.name = path
        self._version: str | None = None
        self._in_use = threading.Lock()
        self._file = io.FileIO(path)
        try:
            if version is not None and version != self.version:
                raise changed(path, version, self.version)
            if offset:
                self._file.seek(offset)
        except BaseException:
            self.close()
            raise

    @property
    def version(self) -> str:
        # Not the time of the last change: a resumed job often reads a fresh copy of the data.
        if self._version is None:
            size, checksum = self.size, 0
            for start in (0, max(0, size - _SAMPLED_BYTES)) if size else ():
                checksum = zlib.crc32(os.pread(self.fileno(), _SAMPLED_BYTES, start), checksum)
            self._version = f"{size} bytes, {checksum:08x}"
        return self._version

    @property
    def size(self) -> int | None:
        status = os.fstat(self.fileno())
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def readinto(self, buffer: Any) -> int:
        return self._use(self._file.readinto, buffer) or 0

    def readall(self) -> bytes:
        return self._use(self._file.readall)

    def seekable(self) -> bool:
        return self._file.seekable()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._use(self._file.seek, offset, whence)

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        super().close()
        if hasattr(self, "_file") and self._in_use.acquire(blocking=False):
            try:
                self._file.close()
            finally:
                self._in_use.release()

    def _use(self, call: Callable[..., T], *arguments: Any) -> T:
        """Keep the descriptor until the call is over, even if another thread closes the stream.

        Its number could go to the next file that is opened, which would lose bytes to this call.
        """
        try:
            with self._in_use:
                return call(*arguments)
        finally:
            if self.closed:
                self.close()
