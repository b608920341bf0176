"""Cuts a stream of Arrow record batches anew, and shuffles its rows by column operations."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from spdl_nodes.engine.chunk import Chunk, Cursor, Entry, Lazy, Mark, entries
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import StateMismatch, whole_number
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.seeds import Ints, hashes, make_key
from spdl_nodes.io._arrow import ROWS_AT_ONCE, RecordBatch, as_batch, as_rows, joined
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.metering import timed
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation, checked_seed
from spdl_nodes.nodes.ranks import ALONE
from spdl_nodes.nodes.state import Tie

# Orders and states depend on these two.
_WINDOW_ROWS, _WINDOW_BYTES = 1 << 17, 32 << 20
_BATCHES_IN_A_CHUNK = 64


class Slice(NamedTuple):
    """Rows as a reader gives them."""

    batch: RecordBatch
    #: A row's size by the file's own account. Arrow's `nbytes` may change with its version.
    row_bytes: int = 0
    #: It joins no window, so that the windows are the same with and without it.
    is_padding: bool = False


class _Window(NamedTuple):
    batch: RecordBatch
    #: The first row that has not been delivered, and how many rows came before that in the epoch.
    offset: int
    given: int
    #: The cursor after so many of its rows.
    cursor_at: Callable[[int], Cursor]


class Rebatch(Operation[Any]):
    """Gives batches of `size` rows, or without it a dict for each row.

    Consecutive inputs make a window, in which the rows are permuted. The cursor is the input's
    before the window, with the window's number, the rows taken of it, and the rows given in all.
    """

    _kind = "batch"
    _divisible = _replays = _count_varies = True

    def __init__(
        self, node: Node[Any], size: int | None, drop_last: bool, shuffle_rows: Any, seed: int = 0
    ) -> None:
        if size is None:
            self._kind = "rows"
        super().__init__(node)
        self._batch_size = None if size is None else whole_number("batch_size", size, least=1)
        self._drop_last, self._seed, self._indexed = bool(drop_last), checked_seed(seed), False
        if drop_last and size is None:
            raise ValueError("drop_last= needs batch_size=")
        if not isinstance(shuffle_rows, bool | None):
            shuffle_rows = whole_number("shuffle_rows", shuffle_rows) or False
        self._shuffle_rows: bool | int | None = shuffle_rows
        self._draws = bool(shuffle_rows)

    def _length(self) -> int | None:
        return None

    def _is_endless(self) -> bool:
        return self.input._is_endless()

    def _window(self) -> bool | int:
        """Return how many rows are shuffled together: True for the default, and False for none."""
        return self._shuffle_rows or False

    def _arguments(self) -> dict[str, Any]:
        return {"shuffle_rows": self._window(), "seed": self._seed} if self._window() else {}

    def _label(self) -> str:
        parts = [str(self._batch_size)] * bool(self._batch_size)
        parts += ["drop_last=True"] * self._drop_last
        parts += [f"shuffle_rows={self._window()}"] * bool(self._window())
        return f"{self._kind}({', '.join(parts)})"

    def _batch_sizes(self) -> list[int]:
        return [self._batch_size] if self._batch_size else []

    def _tie(self) -> Tie:
        return self._tied_to(Tie.RANK)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        saved = list(saved_under(self._key, cursors))
        handover.repeats(sum(offset for _, offset, _ in saved), self)
        number = max((number + 1 for number, _, _ in saved), default=0)
        given = handover.renumbered([given for _, _, given in saved], cursors)
        return {**self.input._hand_over(handover, cursors), self._key: [number, 0, given]}

    @timed
    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        windows = self._windows(entries(self.input._open(epoch.in_order(), cursor)), epoch, cursor)
        return self._batches(windows, self._batch_size) if self._batch_size else self._rows(windows)

    def _windows(self, inputs: Iterator[Entry], epoch: Epoch, cursor: Cursor) -> Iterator[_Window]:
        number, offset, given = cursor.get(self._key, (0, 0, 0))
        window, key = self._window(), self._random_key(epoch)
        rank = (self._placement() or ALONE)[0]
        limits = (_WINDOW_ROWS, _WINDOW_BYTES) if window is True else (window, sys.maxsize)
        before: Mark = cursor.copy
        for batches, after in _gathered(inputs, *limits):
            batch = _shuffled(batches, make_key(key, rank, number)) if window else batches[0]
            batches.clear()
            if offset >= len(batch):
                raise StateMismatch(
                    f"the state is {offset} rows into a run that now has {len(batch)}, so the data "
                    f"or a filter has changed; start afresh with set_epoch({epoch.number})"
                )
            place = self._key, number, len(batch), given - offset
            yield _Window(batch, offset, given, partial(_cursor, *place, before, after))
            number, offset, given, before = number + 1, 0, given + len(batch) - offset, after
            del batch

    def _rows(self, windows: Iterator[_Window]) -> Iterator[Chunk]:
        for batch, offset, given, cursor_at in windows:
            for start in range(offset, len(batch), ROWS_AT_ONCE):
                rows = as_rows(batch.slice(start, ROWS_AT_ONCE))
                cursors = Lazy(cursor_at, range(start + 1, start + len(rows) + 1))
                yield Chunk(rows, self._renumbered(given + start - offset, len(rows)), cursors)

    def _batches(self, windows: Iterator[_Window], size: int) -> Iterator[Chunk]:
        """A batch's position is that of its first row."""
        held: list[RecordBatch] = []
        held_rows = done = 0
        for batch, offset, given, cursor_at in windows:
            start, done, last = offset, given + len(batch) - offset, (cursor_at, len(batch))
            ends = range(offset + size - held_rows, len(batch) + 1, size)
            for first in range(0, len(ends), _BATCHES_IN_A_CHUNK):
                some, items = ends[first : first + _BATCHES_IN_A_CHUNK], []
                for end in some:
                    items.append(joined([*held, batch.slice(start, end - start)]))
                    held, held_rows, start = [], 0, end
                positions = self._renumbered(given - offset + some[0] - size, len(some) * size)
                yield Chunk(items, positions[::size], Lazy(cursor_at, some))
                del items
            if start < len(batch):
                held.append(batch.slice(start))
                held_rows += len(batch) - start
            del batch
        if held and not self._drop_last:
            position = self._renumbered(done - held_rows, 1)
            yield Chunk([joined(held)], position, Lazy(last[0], [last[1]]))


def _gathered(
    inputs: Iterator[Entry], most_rows: int, most_bytes: int
) -> Iterator[tuple[list[RecordBatch], Mark]]:
    """Yield runs of batches that just reach either limit, and the mark after each run."""
    batches: list[RecordBatch] = []
    rows = size = 0
    after: Mark = dict
    for item, _, mark in inputs:
        batch, row_bytes, is_padding = item if type(item) is Slice else Slice(as_batch(item))
        if is_padding and batches:
            yield batches, after
            batches, rows, size = [], 0, 0
        if len(batch):
            batches.append(batch)
            rows, size, after = rows + len(batch), size + len(batch) * row_bytes, mark
            if rows >= most_rows or size >= most_bytes:
                yield batches, after
                batches, rows, size = [], 0, 0
    if batches:
        yield batches, after


def _shuffled(batches: list[RecordBatch], key: int) -> RecordBatch:
    import pyarrow as pa

    from spdl_nodes.io._arrow_take import take

    if not batches[0].num_columns:
        return joined(batches)
    table = pa.Table.from_batches(batches)
    order = _permutation(key, len(table))
    try:  # Column by column, so that each is still in the CPU's cache when its rows are picked.
        columns = [take(each.combine_chunks(), order) for each in table]
    except (pa.ArrowInvalid, pa.ArrowCapacityError) as error:
        error.add_note(f"{len(table)} rows were to be shuffled; try a smaller shuffle_rows=.")
        raise
    return pa.RecordBatch.from_arrays(columns, schema=table.schema)


def _permutation(key: int, length: int) -> Ints:
    """Each number rides in the low bits of its hash: a sort is much faster than an argsort."""
    low, numbers = np.uint64((1 << length.bit_length()) - 1), np.arange(length, dtype=np.uint64)
    draws = hashes(key, numbers) & ~low | numbers
    draws.sort()
    return (draws & low).view(np.int64)


def _cursor(
    key: str, number: int, size: int, earlier: int, before: Mark, after: Mark, taken: int
) -> Cursor:
    if taken == size:
        return {**after(), key: [number + 1, 0, earlier + taken]}
    return {**before(), key: [number, taken, earlier + taken]}
