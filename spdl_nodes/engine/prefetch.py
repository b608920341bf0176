"""One thread that drives a stream into a bounded buffer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from time import perf_counter

from spdl_nodes.engine import tracing
from spdl_nodes.engine.chunk import Chunk, joined
from spdl_nodes.engine.epoch import Epoch, Failure
from spdl_nodes.engine.errors import Cancelled
from spdl_nodes.engine.pool import Pool, Worker
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.stats import BufferStats

Opener = Callable[[Epoch], Iterator[Chunk]]
#: A chunk, an error, or None at the end.
_Delivery = Chunk | BaseException | type[Cancelled] | None


@dataclass
class _Backlog:
    """Counts with one writer each, so that they need no lock."""

    made: int = 0
    taken: int = 0


@dataclass(frozen=True)
class Prefetcher:
    """What the feeds of one `prefetch` share."""

    run: Run
    pool: Pool
    depth: int
    stats: BufferStats


class Feed:
    """One epoch's stream, and the chunks made from it that the consumer has not taken yet.

    The thread returns to its pool whenever the buffer is full. So it holds no reference to the
    graph while it waits, and the feeds of one `prefetch` never pull at the same time.
    """

    def __init__(
        self,
        prefetcher: Prefetcher,
        epoch: Epoch,
        open_stream: Opener,
        open_next: Opener | None,
        earlier: _Backlog | None = None,
    ) -> None:
        self._successor: Feed | None = None
        scope, runs_on = prefetcher.run.scope(), open_next is not None
        self.epoch = replace(epoch, runs_on=runs_on, scope=scope, failures=[])
        self._prefetcher, self._open_next = prefetcher, open_next
        self._chunks: Iterator[Chunk] | None = open_stream(self.epoch)
        self._buffer: SimpleQueue[tuple[_Delivery, list[Failure]]]
        self._buffer = SimpleQueue()
        self._backlog, self._earlier = _Backlog(), earlier or _Backlog()
        self._filling = self._wanted = self._cancelled = False

    def hand_over(self, wanted: Epoch | None) -> "Feed | None":
        """Return the feed that ran on from this one if it is for `wanted`; else discard it."""
        ahead, self._successor, self._open_next = self._successor, None, None
        if ahead is None or wanted == ahead.epoch:
            return ahead
        ahead.cancel()
        return None

    def deliver(self, epoch: Epoch) -> Iterator[Chunk]:
        """Return the buffered stream, for a consumer in `epoch`."""
        self._wanted = True
        epoch.scope.wakers.add(self.cancel)
        if epoch.eager:
            self._wake()
        return self._deliver(epoch)

    def cancel(self) -> None:
        if self._cancelled:
            return
        self._cancelled = True
        self.epoch.scope.cancel()
        self._backlog.taken = self._backlog.made
        with suppress(Empty):
            while True:
                self._buffer.get_nowait()
        self._buffer.put((Cancelled, []))
        if self._chunks is not None and self._backlog.made:
            self._wake()  # The stream is closed on the thread that runs it.
        elif (successor := self._successor) is not None:
            successor._wake()

    def _deliver(self, epoch: Epoch) -> Iterator[Chunk]:
        backlog, buffer = self._backlog, self._buffer
        # Waking a thread costs more than all the rest, so a deep buffer is handed over in runs.
        depth, stats = self._prefetcher.depth, self._prefetcher.stats
        run_length = depth // 4
        try:
            epoch.scope.check()
            self._wake()
            while True:
                stats._looks += 1
                if buffer.empty():
                    chunk, failures = self._wait()
                else:
                    ready = (backlog.made - backlog.taken) / depth
                    stats._fullness += ready if ready < 1 else 1
                    chunk, failures = buffer.get()
                if self._cancelled:  # The buffer has been emptied, so this is not the next chunk.
                    raise Cancelled
                if failures:
                    epoch.failures.extend(failures)
                if not isinstance(chunk, Chunk):
                    if chunk is not None:
                        raise chunk
                    return
                first = len(chunk.items)
                if first < run_length:
                    chunk = self._extended(chunk, run_length - first, epoch)
                backlog.taken += first
                stats._taken += len(chunk.items)
                (self._successor or self)._wake()
                yield chunk
                backlog.taken += len(chunk.items) - first  # They filled the buffer until now.
                del chunk
        finally:
            epoch.scope.wakers.discard(self.cancel)
            if self._chunks is not None or backlog.made > backlog.taken:
                self.cancel()

    def _wait(self) -> tuple[_Delivery, list[Failure]]:
        stats, started = self._prefetcher.stats, perf_counter()
        delivery = self._buffer.get()
        seconds = perf_counter() - started
        self._prefetcher.run.ledger.seconds += seconds
        if stats._taken:  # The first wait is the graph's start.
            stats._held += seconds
        if tracing.spans is not None:
            tracing.record(f"wait for {stats.name}", "wait", started, seconds, 0)
        return delivery

    def _extended(self, chunk: Chunk, wanted: int, epoch: Epoch) -> Chunk:
        chunks, buffer = [chunk], self._buffer
        while wanted > 0 and not buffer.empty():
            following, failures = delivery = buffer.get()
            if not isinstance(following, Chunk):
                buffer.put(delivery)  # It is the last, so it keeps its place.
                break
            epoch.failures.extend(failures)
            chunks.append(following)
            wanted -= len(following.items)
        self.epoch.scope.check()
        return joined(chunks)

    def _wake(self) -> None:
        if not self._filling:
            self._filling = True
            self._prefetcher.pool.submit(self._fill)

    def _has_room(self) -> bool:
        own, earlier = self._backlog, self._earlier
        unread = own.made - own.taken + max(earlier.made - earlier.taken, 0)
        return unread < self._prefetcher.depth or (self._wanted and own.made == own.taken)

    def _fill(self, worker: Worker) -> None:
        while True:
            self._filling = False  # Before looking, or a wake in between would be lost.
            if self.epoch.scope.cancelled:
                self._chunks = None
            if self._chunks is None or not self._has_room():
                break
            self._filling = True
            self._pull(self._chunks)
        if self._chunks is None:
            self.epoch.scope.close_sources()
            if self._wanted and not self.epoch.scope.cancelled:
                self._run_ahead()

    def _pull(self, chunks: Iterator[Chunk]) -> None:
        chunk: _Delivery
        try:
            chunk = next(chunks, None)
        except Cancelled:  # Keeping it would keep the stream's frames, and the items in them.
            chunk, self._open_next = Cancelled, None
        except BaseException as error:
            chunk, self._open_next = error, None
        if isinstance(chunk, Chunk):
            self._backlog.made += len(chunk)
            self._prefetcher.stats._made += len(chunk)
        else:
            self._chunks = None
            if self._wanted:  # Before the consumer sees the end and asks for the next epoch.
                self._run_ahead()
        self._buffer.put((Cancelled if self._cancelled else chunk, self.epoch.take_failures()))

    def _run_ahead(self) -> None:
        open_next, self._open_next = self._open_next, None
        if open_next is None:
            return
        epoch = Epoch(self.epoch.number + 1, needs_order=self.epoch.needs_order)
        try:
            successor = Feed(self._prefetcher, epoch, open_next, open_next, self._backlog)
        except Exception:  # It will be raised again if the consumer does ask for that epoch.
            return
        self._successor = successor
        successor._wake()
