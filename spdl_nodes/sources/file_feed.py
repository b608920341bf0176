"""Files' records, downloaded, inflated and parsed ahead of their consumer."""

import threading
from collections.abc import Iterator
from itertools import islice
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np

from spdl_nodes.engine.errors import Cancelled, escaped_stop
from spdl_nodes.engine.pool import Pool, Worker
from spdl_nodes.sources.file_format import Record
from spdl_nodes.sources.opened_file import Opener

F = TypeVar("F", bound=Opener)

# What Python needs for a record beyond its bytes, roughly.
_RECORD_BYTES = 400
# Enough for a block of a shuffle of photos, which is taken all at once.
_SHARED_BYTES = 128 << 20
_MOST_FOR_ONE_FILE = 32 << 20
_FIRST_BYTES = 1 << 20
_LARGE_BLOCK_BYTES = 30 << 20


class ReadAhead:
    """The threads and feeds of one reader, which a `Run` owns.

    The `width` oldest feeds that have more to read share the read-ahead. The others only make their
    request and read a little, so that they take no bandwidth from the files that are needed first.
    """

    def __init__(
        self, name: str, width: int, threads: int, shared_bytes: int | None = None
    ) -> None:
        self._shared_bytes = shared_bytes or _SHARED_BYTES
        self.name, self.pool, self._width = name, Pool(name, threads), width
        self._unread: dict[FileFeed[Any], None] = {}
        # Once it has freed a block this large, glibc keeps freed memory for reuse. Else each round
        # of read-ahead would be faulted in anew, which is a fifth of the cost of a download.
        np.empty(_LARGE_BLOCK_BYTES, np.uint8)

    def open(self, file: F, records: Iterator[Record]) -> "FileFeed[F]":
        feed = FileFeed(self, file, records)
        self._unread[feed] = None
        self._share()
        feed.wake()
        return feed

    def forget(self, feed: "FileFeed[Any]") -> None:
        """Start no thread here: the garbage collector may be the caller."""
        self._unread.pop(feed, None)

    def retire(self, feed: "FileFeed[Any]") -> None:
        self.forget(feed)
        self._share()

    def close(self) -> None:
        self.pool.close()
        for feed in self._unread.copy():
            feed.cancel()

    def join(self, deadline: float) -> bool:
        return self.pool.join(deadline)

    def _share(self) -> None:
        budget = min(self._shared_bytes // self._width, _MOST_FOR_ONE_FILE)
        for feed in islice(self._unread.copy(), self._width):
            feed.budget = budget
            feed.wake()


class FileFeed(Generic[F]):
    """Its thread goes back to the pool whenever `budget` bytes are waiting.

    So a feed that nobody reads holds no thread, and can starve no other.
    """

    def __init__(self, ahead: ReadAhead, file: F, records: Iterator[Record]) -> None:
        self.file, self.budget = file, _FIRST_BYTES
        self._ahead = ahead
        self._records = records
        self._buffer: SimpleQueue[Record | BaseException | None] = SimpleQueue()
        self._made = self._taken = 0  # Each has one writer, so they need no lock.
        #: Held by whoever fills the buffer, and for good at the end. Nobody ever waits for it.
        self._filling = threading.Lock()
        self._cancelled = False

    def take(self) -> Record | None:
        """Return the next record, or None at the end. An error follows the records before it."""
        self.wake()
        record = self._buffer.get()
        if self._cancelled:
            raise Cancelled
        if isinstance(record, tuple):
            self._taken += record[1] + _RECORD_BYTES
        elif record is not None:
            raise record
        return record

    def cancel(self) -> None:
        """Stop reading, from any thread, and wake the consumer."""
        self._cancelled = True
        self.file.close()
        self._buffer.put(None)
        self._ahead.forget(self)

    def _claim(self) -> bool:
        is_low = 2 * (self._made - self._taken) <= self.budget
        return is_low and self._filling.acquire(blocking=False)

    def wake(self) -> None:
        if not self._cancelled and self._claim():
            self._ahead.pool.submit(self._fill)

    def _fill(self, worker: Worker) -> None:
        try:
            for record in () if self._cancelled else self._records:
                if self._cancelled:
                    break
                self._made += record[1] + _RECORD_BYTES
                self._buffer.put(record)
                if self._made - self._taken >= self.budget:
                    self._filling.release()
                    if not self._claim():  # The consumer may have drained it just now.
                        return
        except BaseException as error:
            self._end(escaped_stop(error) if isinstance(error, Exception) else error)
        else:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        self._records = iter(())
        self.file.close()
        self._buffer.put(None if self._cancelled else error)
        self._ahead.retire(self)
