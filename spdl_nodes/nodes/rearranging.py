"""The base of the operations that are arithmetic on indices."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.indices import ENDLESS, IndexReader, Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import Ints
from spdl_nodes.nodes.handover import Cursors, Handover
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)

#: Maps (passes, places) in a node's output to indices of its input. It must pickle.
IndexMap = Callable[[Ints, Ints], Ints]


class Rearranging(Operation[T]):
    """A node that, when indexed, only chooses which items of its input to ask for."""

    _has_two_forms = True

    def _bind(self, run: Run) -> None:
        self._read = self.input._read

    def _tie(self) -> Tie:
        return self._tied_to(Tie.WORLD_SIZE if self._indexed else Tie.RANK)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        if not self._indexed:
            return super()._take_over(handover, cursors)
        if handover.remixes(self):
            handover.refuse(self)
        return {"index": self._rescaled(handover, taken_counts(cursors))}

    def _mapping(self, epoch: Epoch) -> IndexMap:
        raise NotImplementedError

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        """Do the same to an input that is not indexed."""
        raise NotImplementedError

    def _gather(self, epoch: Epoch, cursor: Cursor, indices: Indices) -> Iterator[Chunk]:
        return self._ask(epoch, cursor, indices, self._mapping(epoch))

    def _ask(
        self, epoch: Epoch, cursor: Cursor, indices: Indices, mapping: IndexMap
    ) -> Iterator[Chunk]:
        step = partial(split_passes, mapping, self._size())
        return self.input._stream(epoch, cursor, Indices(indices, step))

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        if not self._indexed:
            return self._over_stream(epoch, cursor)
        saved = None
        if indices is None:
            start, size = cursor.get("index", 0), self._size()
            indices, saved = Indices(range(start, size)), range(start + 1, size + 1)
        chunks = self._gather(epoch, cursor, indices)
        return with_positions(chunks, indices, self._renumbered(0, 1), saved)


def with_positions(
    chunks: Iterator[Chunk], indices: Indices, numbering: range, saved: range | None
) -> Iterator[Chunk]:
    """Give the items at `indices` their positions and, if `saved` is given, their cursors."""
    reader, done = IndexReader(indices), 0
    for chunk in chunks:
        count = len(chunk)
        positions = reader.take(count)
        if numbering.step != 1:
            positions = positions * numbering.step + numbering.start
        chunk = Chunk(chunk.items, positions, chunk.cursors)
        yield chunk if saved is None else chunk.saving("index", saved[done : done + count])
        done += count
        del chunk


def taken_counts(cursors: Cursors) -> list[int]:
    """Return how many items of an indexed node each old rank took."""
    return [ENDLESS if cursor is None else cursor.get("index", 0) for cursor in cursors]


def split_passes(mapping: IndexMap, length: int, indices: Ints) -> Ints:
    return mapping(*np.divmod(indices, length))
