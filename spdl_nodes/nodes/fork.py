"""`fork`: several readers of one stream."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet, WeakValueDictionary

from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)


class Fork(Operation[T]):
    """One of the readers. Those with one `token` share their input, within a graph."""

    _kind = "fork"

    def __init__(self, node: Node[T], token: object, buffer: int) -> None:
        super().__init__(node)
        self._token, self._buffer = token, whole_number("buffer", buffer, least=1)
        self._indexed = False
        self._replays = True

    def _tie(self) -> Tie:
        return self._tied_to(Tie.RANK)

    def _runs_ahead(self) -> bool:
        return False

    def _plan_input(self, node: Operation[Any], run: Run) -> Operation[Any]:
        plans = run.shared.setdefault(Fork, WeakValueDictionary())
        key = (self._token, node._placement())
        plan: Operation[Any] = plans.get(key) or plans.setdefault(key, node._plan(run))
        plan._forks += 1
        return plan

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        key = (Fork, id(self.input), epoch.identity)
        reader = _Reader(epoch, cursor, cursor.get(self._key, 0))
        new_tee = partial(_Tee, self.input, self._buffer, epoch)
        tee = epoch.shared.get(key) or epoch.shared.setdefault(key, new_tee(self.input._forks))
        joined = tee.join(reader)
        if not tee.expected:
            epoch.shared.pop(key, None)
        if not joined:  # It resumes from before where the others have begun.
            tee = new_tee(1)
            tee.join(reader)
        return self._read_tee(tee, reader)

    def _read_tee(self, tee: "_Tee", reader: "_Reader") -> Iterator[Chunk]:
        count = reader.start
        reader.epoch.scope.wakers.add(tee.cancel_if_unread)
        try:
            while (chunk := tee.next_for(reader)) is not None:
                yield chunk.saving(self._key, range(count + 1, count + len(chunk) + 1))
                count += len(chunk)
        finally:
            reader.epoch.scope.wakers.discard(tee.cancel_if_unread)
            reader.gone = True
            reader.chunks.clear()


class _Reader:
    def __init__(self, epoch: Epoch, cursor: Cursor, start: int) -> None:
        self.epoch, self.cursor, self.start = epoch, cursor, start
        self.chunks: deque[Chunk] = deque()
        self.held, self.gone = 0, False

    def add(self, chunk: Chunk, number: int) -> None:
        """Keep what it has not had of `chunk`, whose first item has that `number`."""
        if part := chunk[max(self.start - number, 0) :]:
            self.chunks.append(part)
            self.held += len(part)


class _Tee:
    """Starts, at the first pull, from the cursor of the reader that is furthest behind.

    Some operations open their input late, so chunks are also kept for the readers still expected.
    """

    def __init__(self, plan: Operation[Any], buffer: int, epoch: Epoch, expected: int) -> None:
        self.expected = expected
        self._plan, self._buffer = plan, buffer
        self._epoch = replace(epoch.in_order(), scope=plan._run.scope(), failures=[])
        self._readers: WeakSet[_Reader] = WeakSet()  # One that is dropped unread holds nothing.
        self._chunks: Iterator[Chunk] | None = None
        self._history: list[Chunk] = []
        self._error: BaseException | None = None
        self._first = self._count = 0
        self._lock = threading.Lock()

    def join(self, reader: _Reader) -> bool:
        with self._lock:
            self.expected -= 1
            history, start = self._history, self._first
            if not self.expected:
                self._history = []
            if self._chunks is not None and reader.start < start:
                return False
            if self._count - start > self._buffer:
                raise self._overflow()
            self._readers.add(reader)
            for chunk in history:
                reader.add(chunk, start)
                start += len(chunk)
            return True

    def cancel_if_unread(self) -> None:
        if not self._live_readers():
            self._epoch.scope.cancel()

    def next_for(self, reader: _Reader) -> Chunk | None:
        with self._lock:
            while not reader.chunks:
                reader.epoch.scope.check()
                if not self._pull(reader):
                    return None
            chunk = reader.chunks.popleft()
            reader.held -= len(chunk)
            return chunk

    def _live_readers(self) -> list[_Reader]:
        return [each for each in self._readers if not (each.gone or each.epoch.scope.cancelled)]

    def _pull(self, puller: _Reader) -> bool:
        if self._error is not None:
            raise self._error
        if self._chunks is None:
            last = min(self._readers, key=lambda reader: reader.start)
            self._chunks = self._pieces(self._plan._open(self._epoch, last.cursor))
            self._first = self._count = last.start
        try:
            chunk = next(self._chunks, None)
            if chunk is not None:
                self._share(chunk)
        except BaseException as error:
            self._error = error
            raise
        finally:
            puller.epoch.failures.extend(self._epoch.take_failures())
        return chunk is not None

    def _pieces(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        # Small, so that a stage that reads a few chunks ahead does not fill the buffer.
        size = max(self._buffer // 256, 1)
        for chunk in chunks:
            for start in range(0, len(chunk), size):
                yield chunk[start : start + size]

    def _share(self, chunk: Chunk) -> None:
        for reader in self._live_readers():
            reader.add(chunk, self._count)
            if reader.held > self._buffer:
                raise self._overflow()
        self._count += len(chunk)
        if self.expected and self._count - self._first <= self._buffer:
            self._history.append(chunk)
        else:
            self._history = []

    def _overflow(self) -> BufferError:
        return BufferError(
            f"one fork is more than buffer={self._buffer} items behind another. Read them at the "
            "same pace, raise buffer=, or chain twice from the node without fork."
        )
