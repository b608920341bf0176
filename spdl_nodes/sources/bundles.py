"""Streams of small records, which are parsed and handed on many at a time."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from operator import call
from typing import Any

from spdl_nodes.engine.chunk import Chunk, Entry, Lazy, timed_runs
from spdl_nodes.sources.file_feed import FileFeed
from spdl_nodes.sources.file_format import Bundle, Parsed, Record, Skipped


class Unbundled:
    """The records in a feed's bundles.

    Parsing needs the GIL, so the feed's thread would gain nothing by it, and would fill the
    read-ahead with Python objects.
    """

    def __init__(self, feed: FileFeed[Any]) -> None:
        self._feed = feed
        self._parts: Iterator[Parsed | Skipped] = iter(())
        self._parsed = Parsed([], int)
        #: How many items can be taken without any work.
        self.ready = 0

    def take(self) -> Record | None:
        """Return the next record, or None at the end."""
        while not self.ready:
            part = next(self._parts, None)
            if isinstance(part, Parsed):
                self._parsed, self.ready = part, len(part.items)
            elif part is not None:
                return part, 0, None
            elif (record := self._feed.take()) is None or not isinstance(record[0], Bundle):
                return record
            else:
                self._parts = record[0].parse()
        (item,), resume_after = self.take_many(1)
        return item, 0, resume_after(0)

    def take_many(self, count: int) -> Parsed:
        """Return `count` of the items that are ready."""
        items, resume_after = self._parsed
        start = len(items) - self.ready
        self.ready -= count
        return Parsed(items[start : start + count], lambda offset: resume_after(start + offset))


def gathered(stream: Iterator[Entry | Chunk]) -> Iterator[Chunk]:
    """Put entries and small chunks together."""
    for pieces in timed_runs(stream):
        items: list[Any] = []
        positions: list[int] = []
        cursors: list[Any] = []
        for piece in pieces:
            if not isinstance(piece, Chunk):
                piece = Chunk([piece[0]], [piece[1]], Lazy(call, [piece[2]]))
            items += piece.items
            positions += piece.positions
            cursors.append(piece.cursors)
        starts = list(accumulate(map(len, cursors), initial=0))
        yield Chunk(items, positions, Lazy(partial(_cursor_at, cursors, starts), range(len(items))))


def _cursor_at(cursors: list[Any], starts: list[int], offset: int) -> Any:
    piece = bisect_right(starts, offset) - 1
    return cursors[piece][offset - starts[piece]]
