"""A file that is being streamed, as a format sees it."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from spdl_nodes.io._compression import Decompressed, Readable, read_up_to
from spdl_nodes.io._streams import copy_whole
from spdl_nodes.storage import Location, Stream


class _Direct:
    """Receives into the bytes that it returns, where a raw stream's `read` would copy them."""

    def __init__(self, stream: Stream) -> None:
        self._read = io.BufferedReader(stream).read1

    def read(self, size: int, /) -> bytes:
        return self._read(size)


class Opener:
    """One thread opens streams, each in place of the last. Any may close it, also beforehand."""

    def __init__(self) -> None:
        self._stream: Stream | None = None
        self._closed = False

    def open(self, location: Location, version: str | None, offset: int = 0) -> Stream:
        stream = location.open(offset, version)
        earlier, self._stream = self._stream, stream
        if earlier is not None:
            earlier.close()
        if self._closed:  # Looked at after the stream is stored, so that no close is missed.
            stream.close()
        return stream

    def close(self) -> None:
        self._closed = True
        if (stream := self._stream) is not None:
            stream.close()


class OpenedFile(Opener):
    """One file, and what has been learnt of it."""

    def __init__(
        self,
        location: Location,
        detect: Callable[[bytes], str | None],
        known: tuple[str, bool] | None,
    ) -> None:
        super().__init__()
        self.name, self._location, self._detect = location.name, location, detect
        #: Its version, and whether it is compressed. None until it has first been read.
        self.known = known
        #: Its first bytes as they are stored, once those have been read.
        self.head = b""
        self._aside = Opener()

    def at(self, offset: int) -> Readable:
        """Return the uncompressed bytes from `offset` on. A compressed file is read up to there."""
        if offset and self.known is not None and not self.known[1]:
            return _Direct(self._open(offset))
        stream = self._open(0)
        file = Decompressed(_Direct(stream), self._look_at)
        self.known = stream.version, file.compression is not None
        file.skip(offset)
        return file

    @contextmanager
    def seekable(self, max_bytes: int | None = None) -> Iterator[IO[bytes] | Stream]:
        """Give the uncompressed bytes, at no certain place. Remotely, a far seek is a request."""
        file = self.at(0)
        assert self.known is not None and self._stream is not None
        # Without a size, there is no seeking from the end.
        if not self.known[1] and self._stream.size is not None:
            yield self._stream
            return
        with tempfile.TemporaryFile() as spool:
            copy_whole(file, spool, "The archive", max_bytes)
            yield spool

    def tail(self, size: int) -> bytes:
        """Return the last bytes, or none of a compressed file. The reading under way goes on."""
        assert self.known is not None and self._stream is not None
        if self.known[1] or (end := self._stream.size) is None:
            return b""
        with self._aside.open(self._location, self.known[0], max(end - size, 0)) as stream:
            return read_up_to(stream, size)

    def close(self) -> None:
        super().close()
        self._aside.close()

    def _look_at(self, head: bytes) -> str | None:
        self.head = head
        return self._detect(head)

    def _open(self, offset: int) -> Stream:
        return self.open(self._location, self.known[0] if self.known else None, offset)
