"""Cursors for a stage that delivers in order of completion."""

from collections import deque
from collections.abc import Iterator
from functools import partial

from spdl_nodes.engine.chunk import Chunk, Cursor, Lazy, Mark
from spdl_nodes.engine.window import Result


class Unordered:
    """Saves upstream's cursor at the first undelivered item, and the ranges delivered after it."""

    def __init__(self, key: str, cursor: Cursor) -> None:
        self._key = f"{key}.delivered"
        self._low = 0  # All items before this one have been delivered.
        self._low_mark: Mark = lambda: cursor
        self._delivered: dict[int, tuple[int, Mark]] = {}  # start -> stop, and the mark there
        self._to_skip = deque((start, stop) for start, stop in cursor.get(self._key, ()))

    def undelivered(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Number the items, and leave out those delivered before the state was saved."""
        count = 0
        for chunk in chunks:
            while chunk:
                start, stop = self._to_skip[0] if self._to_skip else (count + len(chunk), 0)
                size = min((start if count < start else stop) - count, len(chunk))
                part, chunk = chunk[:size], chunk[size:]
                if count < start:
                    numbered = partial(_numbered, part.cursors, count)
                    yield Chunk(part.items, part.positions, Lazy(numbered, range(size)))
                else:
                    self._to_skip.popleft()
                    if count + size < stop:
                        self._to_skip.appendleft((count + size, stop))
                    self._add(count, count + size, partial(part.cursors.__getitem__, -1))
                count += size

    def with_cursors(self, results: Iterator[Result]) -> Iterator[Result]:
        for chunk, outcome in results:
            marks = chunk.cursors
            start = marks[0][0]
            ranges = [(first, stop) for first, (stop, _) in self._delivered.items()]
            ranges += self._to_skip
            cursor_at = partial(self._cursor, marks, self._low, self._low_mark, ranges)
            self._add(start, start + len(chunk), marks[-1][1])
            yield Chunk(chunk.items, chunk.positions, Lazy(cursor_at, range(len(chunk)))), outcome

    def _cursor(
        self, marks: Lazy, low: int, low_mark: Mark, ranges: list[tuple[int, int]], offset: int
    ) -> Cursor:
        start = marks[0][0]
        if start == low:
            low, low_mark = start + offset + 1, marks[offset][1]
        else:
            ranges = [*ranges, (start, start + offset + 1)]
        return {**low_mark(), self._key: [[a - low, b - low] for a, b in sorted(ranges)]}

    def _add(self, start: int, stop: int, mark: Mark) -> None:
        stop, mark = self._delivered.pop(stop, (stop, mark))
        if start == self._low:
            self._low, self._low_mark = stop, mark
            return
        start = next((a for a, (b, _) in self._delivered.items() if b == start), start)
        self._delivered[start] = (stop, mark)


def _numbered(cursors: Lazy, first: int, offset: int) -> tuple[int, Mark]:
    return first + offset, partial(cursors.__getitem__, offset)
