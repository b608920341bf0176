"""One file's records, downloaded, inflated and parsed ahead of their consumer."""

import threading
from collections.abc import Iterator
from queue import SimpleQueue
from time import perf_counter

from spdl_nodes.engine.errors import Cancelled, escaped_stop
from spdl_nodes.engine.pool import Pool, Worker
from spdl_nodes.sources.file_format import Record
from spdl_nodes.sources.opened_file import OpenedFile

# What Python needs for a record beyond its bytes, roughly.
_RECORD_BYTES = 400


class FileFeed:
    """Its thread goes back to the pool whenever `budget` bytes are waiting.

    So a feed that nobody reads holds no thread, and can starve no other.
    """

    def __init__(
        self, pool: Pool, file: OpenedFile, records: Iterator[Record], budget: int
    ) -> None:
        self.file, self.budget = file, budget
        #: The time spent reading.
        self.seconds = 0.0
        self._pool = pool
        self._records = records
        self._buffer: SimpleQueue[Record | BaseException | None] = SimpleQueue()
        self._made = self._taken = 0  # Each has one writer, so they need no lock.
        #: Held by whoever fills the buffer, and for good at the end. Nobody ever waits for it.
        self._filling = threading.Lock()
        self._cancelled = False
        self._wake()

    def take(self) -> Record | None:
        """Return the next record, or None at the end. An error follows the records before it."""
        self._wake()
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

    def _claim(self) -> bool:
        is_low = 2 * (self._made - self._taken) <= self.budget
        return is_low and self._filling.acquire(blocking=False)

    def _wake(self) -> None:
        if self._claim():
            self._pool.submit(self._fill)

    def _fill(self, worker: Worker) -> None:
        started = perf_counter()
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
        finally:
            self.seconds += perf_counter() - started

    def _end(self, error: BaseException | None) -> None:
        self._records = iter(())
        self.file.close()
        self._buffer.put(None if self._cancelled else error)
