"""`batch`: lists of consecutive items."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

from spdl_nodes.engine.chunk import Chunk, Cursor, Lazy
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.indices import Indices, is_endless
from spdl_nodes.engine.readers import ReadEach
from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation

T = TypeVar("T")


class Batch(Operation[list[T]]):
    _kind = "batch"
    _divisible = _keeps_positions = True

    def __init__(self, node: Node[T], size: int, drop_last: bool) -> None:
        super().__init__(node)
        self._batch_size, self._drop_last = whole_number("size", size, least=1), drop_last
        self._indexed = False

    def _length(self) -> int | None:
        length = self.input._length()
        if length is None or is_endless(length):
            return length
        return (length + (0 if self._drop_last else self._batch_size - 1)) // self._batch_size

    def _label(self) -> str:
        return f"batch({self._batch_size}{', drop_last=True' if self._drop_last else ''})"

    def _batch_sizes(self) -> list[int]:
        return [self._batch_size]

    def _bind(self, run: Run) -> None:
        self._read = self.input._read and ReadEach(self.input._read)

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        chunks = self.input._stream(epoch, cursor, None)
        return batches(chunks, self._batch_size, self._drop_last)


def batches(chunks: Iterator[Chunk], size: int, drop_last: bool = False) -> Iterator[Chunk]:
    """Group the items into lists of `size`, each with its members' positions."""
    held: list[Any] = []
    held_positions: list[Any] = []
    last_cursor = None
    for chunk in chunks:
        items, positions, needed = chunk.items, chunk.positions, size - len(held)
        used = 0
        if len(items) >= needed:
            ends = range(needed, len(items) + 1, size)
            lists = [held + items[:needed], *(items[end - size : end] for end in ends[1:])]
            first = [*held_positions, *positions[:needed]] if held else positions[:needed]
            members = Lazy(partial(_members, first, positions, size, needed), ends)
            held, held_positions, used = [], [], ends[-1]
            yield Chunk(lists, members, chunk.cursors[needed - 1 :: size])
            del lists
        if used < len(items):
            held += items[used:]
            held_positions.extend(positions[used:])
            last_cursor = chunk.cursors[-1:]
        del chunk, items
    if held and not drop_last:
        yield Chunk([held], [held_positions], last_cursor)


def _members(first: Any, positions: Any, size: int, first_end: int, end: int) -> Any:
    return first if end == first_end else positions[end - size : end]
