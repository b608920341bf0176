"""A download that goes on where it broke."""

import os
import threading
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from spdl_nodes.engine.epoch import Scope
from spdl_nodes.engine.running import running
from spdl_nodes.storage.attempts import attempt
from spdl_nodes.storage.cancel import Cancel
from spdl_nodes.storage.client import Body, Client, Version
from spdl_nodes.storage.errors import DownloadError, Failure, PastTheEnd, Transient, changed
from spdl_nodes.storage.options import Storage
from spdl_nodes.storage.stream import Stream
from spdl_nodes.storage.urls import redact

R = TypeVar("R")

BLOCK_BYTES = 1 << 20
_NEVER_CANCELLED = Scope()


class LazyStream(Stream):
    """What remote streams share: they start at the first read, and any thread may close them.

    A stream that a stage is waiting for is closed when that stage is cancelled.
    """

    def __init__(self, url: str, storage: Storage, offset: int, expected: Version | None) -> None:
        self.name = redact(url)
        self._url, self._storage, self._position = url, storage, offset
        self._expected = expected
        #: What the server has said, which matches `_expected`.
        self._found: Version | None = None
        self._cancel, self._busy, self._pid = Cancel(), threading.Lock(), os.getpid()

    def _start(self) -> Version:
        """Find out the version."""
        raise NotImplementedError

    def _read(self, view: memoryview) -> int:
        """Read at `_position`, and leave that as it is."""
        raise NotImplementedError

    def _release(self) -> None:
        raise NotImplementedError

    def found(self) -> Version:
        return self._found or self._guarded(self._start)

    @property
    def version(self) -> str:
        return str(self.found())

    @property
    def size(self) -> int | None:
        return self.found().size

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        count = self._guarded(self._read, view) if len(view) else 0
        self._position += count
        return count

    def readall(self) -> bytes:
        size = self.size
        # Grown as bytes arrive, since a server may claim any size.
        wanted = BLOCK_BYTES if size is None else min(max(size - self._position, 1), BLOCK_BYTES)
        view, pieces = memoryview(bytearray(wanted)), []
        while count := self.readinto(view):
            pieces.append(view[:count].tobytes())
        return b"".join(pieces)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            if (size := self.size) is None:
                raise DownloadError(f"the server does not tell the size of {self.name}")
            offset += size
        elif whence == os.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise OSError(f"cannot seek to {offset} in {self.name}")
        self._position = offset
        return offset

    def close(self) -> None:
        if os.getpid() == self._pid:  # A forked child must leave its parent's connection alone.
            self._cancel.set()
            self._release_unless_busy()
        super().close()

    def _guarded(self, action: Callable[..., R], *arguments: Any) -> R:
        if os.getpid() != self._pid:
            raise RuntimeError(f"{self.name} was opened before a fork; open it in this process")
        scope = running.scope or _NEVER_CANCELLED
        scope.wakers.add(self.close)
        try:
            scope.check()
            with self._busy:
                self._cancel.check()
                return action(*arguments)
        except Exception:
            scope.check()  # Or `on_error` would count the interruption as a failure.
            raise
        finally:
            scope.wakers.discard(self.close)
            if self._cancel.is_set:
                self._release_unless_busy()

    def _release_unless_busy(self) -> None:
        if self._busy.acquire(blocking=False):
            try:
                self._release()
            finally:
                self._busy.release()


class RemoteStream(LazyStream):
    def __init__(self, url: str, storage: Storage, offset: int, expected: Version | None) -> None:
        super().__init__(url, storage, offset, expected)
        self._body: Body | None = None
        #: The offset of the body's next byte.
        self._received = 0
        # If the server gives no tag, only reading it again shows that a file is unchanged. These
        # are the length and CRC of the beginning that was handed out, and the body's CRC so far.
        self._summed, self._sum, self._body_sum = 0, 0, 0
        self._is_summing = offset == 0

    def _start(self) -> Version:
        return attempt(self._connect, self._url, self._storage, self._cancel).version

    def _read(self, view: memoryview) -> int:
        size = self._found.size if self._found else None
        if size is not None and self._position >= size:
            return 0
        # Each read has its own count of retries, so only failures in a row add up.
        return attempt(
            lambda client: self._receive(client, view), self._url, self._storage, self._cancel
        )

    def _release(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            body.close()

    def _connect(self, client: Client) -> Body:
        self._release()
        offset = 0 if self._is_summing else self._position
        try:
            body = client.get(self._url, offset, self._cancel)
        except PastTheEnd:  # That answer does not say which version is so short.
            body = client.get(self._url, 0, self._cancel)
        before = self._found or self._expected
        if before is not None and not before.matches(body.version):
            body.close()
            raise changed(self.name, str(before), str(body.version))
        if body.start > offset:
            body.close()
            raise Failure(f"asked for byte {offset}, the server began at {body.start}")
        self._found = self._found or body.version
        self._is_summing &= not body.version.tag
        self._body, self._received, self._body_sum = body, body.start, 0
        return body

    def _receive(self, client: Client, view: memoryview) -> int:
        if self._position != self._summed:  # After a seek.
            self._is_summing = False
        body = self._body
        try:
            if body is None or not 0 <= self._position - self._received <= BLOCK_BYTES:
                body = self._connect(client)
            if body.version.size is not None and self._position >= body.version.size:
                return 0
            if self._received < self._position and not self._skip(body):
                return 0
            count = self._next(body, view)
        except BaseException:
            self._release()
            raise
        if self._is_summing:
            self._summed, self._sum = self._received, self._body_sum
        return count

    def _skip(self, body: Body) -> bool:
        """Read up to `_position`, and return whether the file is that long."""
        scratch = memoryview(bytearray(min(self._position - self._received, BLOCK_BYTES)))
        while (left := self._position - self._received) and self._next(body, scratch[:left]):
            self._cancel.check()
        if self._is_summing and (left or self._body_sum != self._sum):
            raise changed(self.name, f"CRC {self._sum:08x}", f"CRC {self._body_sum:08x}")
        if left and self._expected is not None:
            raise changed(self.name, f"{self._position} bytes or more", f"{self._received} bytes")
        return not left

    def _next(self, body: Body, view: memoryview) -> int:
        count = body.readinto(view)
        self._received += count
        size = body.version.size or (self._found and self._found.size)
        if not count and size and self._received < size:
            raise Transient(f"the response ended at byte {self._received} of {size}")
        if self._is_summing:
            self._body_sum = zlib.crc32(view[:count], self._body_sum)
        return count
