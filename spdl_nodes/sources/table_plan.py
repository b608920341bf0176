"""Which rows a rank reads, and in what order: arithmetic on the row groups' counts."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from spdl_nodes.engine.seeds import hashes
from spdl_nodes.sources.table_groups import Group


class Span(NamedTuple):
    """Rows `start` to `stop` of a group."""

    group: Group
    start: int
    stop: int


def count_rows(spans: Sequence[Span]) -> int:
    return sum(span.stop - span.start for span in spans)


def shuffled(spans: list[Span], key: int) -> list[Span]:
    return [spans[place] for place in np.argsort(hashes(key, np.arange(len(spans)))).tolist()]


def share_of(total: int, rank: int, world_size: int, drops: bool) -> range:
    """Return a rank's run of `total` rows. The first ranks have one more, unless it `drops`."""
    each, spare = divmod(total, world_size)
    start = rank * each + min(rank, spare)
    return range(start, start + each + (rank < spare and not drops))


def within(spans: list[Span], rows: range) -> list[Span]:
    """Return `rows` of the spans laid end to end. Only the groups at the ends are divided."""
    chosen, before = [], 0
    for group, start, stop in spans:
        first, last = max(rows.start - before, 0), min(rows.stop - before, stop - start)
        if first < last:
            chosen.append(Span(group, start + first, start + last))
        before += stop - start
    return chosen


def turns(spans: Sequence[Span], cycle: int) -> Iterator[tuple[int, int]]:
    """Yield, for each slice, its span's number and the row at which it ends.

    `cycle` spans give slices in turn, and the next span takes the place of one that has ended.
    """
    waiting = ((number, span.start) for number, span in enumerate(spans))
    active = deque(islice(waiting, cycle))
    while active:
        number, start = active.popleft()
        group, _, stop = spans[number]
        end = min(start - start % group.slice_rows + group.slice_rows, stop)
        yield number, end
        active.extend([(number, end)] if end < stop else islice(waiting, 1))


def left_after(spans: Sequence[Span], taken: Iterator[tuple[int, int]]) -> list[Span]:
    """Return the spans, each without the slices in `taken`. A finished one is empty."""
    reached = dict(taken)
    return [span._replace(start=reached.get(at, span.start)) for at, span in enumerate(spans)]
