"""Operations over several inputs: their common base, `concat` and `zip`."""

import builtins
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count as count_up
from typing import Any, TypeVar

import numpy as np

from spdl_nodes.engine.chunk import Chunk, Cursor, Entry, Mark, chunked, entries
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.indices import ENDLESS, Indices, is_endless
from spdl_nodes.engine.readers import ReadFrom, ReadTogether
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import Ints
from spdl_nodes.nodes.handover import Cursors, Handover
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.ranks import ALONE
from spdl_nodes.nodes.rearranging import IndexMap, Rearranging, split_passes

T = TypeVar("T", covariant=True)


class Lane:
    """One input's stream, and how far its consumer has got."""

    def __init__(self, open_pass: Callable[[int, Cursor], Iterator[Chunk]], cursor: Cursor) -> None:
        self._open_pass = open_pass
        self.mark: Mark = lambda: cursor
        self.count = self.passes = 0
        self.ended = False
        self._head: Entry | None = None

    def open(self) -> None:
        self._entries = entries(self._open_pass(self.passes, self.mark()))

    def restart(self) -> None:
        self.passes, self.mark = self.passes + 1, dict
        self.open()

    def peek(self) -> Entry | None:
        if self._head is None:
            self._head = next(self._entries, None)
        return self._head

    def take(self) -> Entry | None:
        entry, self._head = self.peek(), None
        if entry is not None:
            self.mark = entry[2]
            self.count += 1
        return entry


class Combining(Rearranging[T]):
    """Takes each item from one of its inputs. Its `_mapping` gives two rows: input and index."""

    _nests = True
    _reader_class = ReadFrom
    #: Which input an item comes from depends on the items before it.
    _needs_order = False

    def __init__(self, *nodes: Node[Any]) -> None:
        if not nodes:
            raise ValueError(f"{self._kind} needs at least one node")
        super().__init__(*nodes)

    def _arguments(self) -> dict[str, Any]:
        return {"inputs": len(self.inputs)}

    def _placement(self) -> tuple[int, int] | None:
        placements = [node._placement() for node in self.inputs]
        split = set(placements) - {None, ALONE}
        if len(split) > 1:
            raise ValueError(f"the inputs of {self._kind} are sharded for different ranks")
        if split and (whole := [node for node in self.inputs if self._needs_shard(node)]):
            raise ValueError(
                f"{self._kind} has a sharded input and one that is not, which every rank would "
                f"read whole:\n{whole[0]!r}\nShard all inputs, or only the result. If each rank "
                "has its own data there already, say so with .shard(rank=0, world_size=1)."
            )
        return next(iter(split), ALONE if ALONE in placements else None)

    def _needs_shard(self, node: Operation[Any]) -> bool:
        return not node._is_sharded()

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        if self._indexed or not self._divisible:
            return super()._take_over(handover, cursors)
        fresh = [[0, 0, False]] * len(self.inputs)
        saved = [(cursor or {}).get(self._key, {}).get("lanes", fresh) for cursor in cursors]
        inputs, lanes = [], []
        for number, node in enumerate(self.inputs):
            parts = [None if c is None else self._input_cursors(c)[number] for c in cursors]
            passes = [
                None if part is None else old[number][1]
                for part, old in builtins.zip(parts, saved, strict=True)
            ]
            first, cursor = handover.earliest_pass(node, passes, parts)
            if any(each and each > first for each in passes):
                handover.cannot_count(f"some ranks had begun an input of {self._kind} again")
            count = handover.renumbered([old[number][0] for old in saved], cursors)
            inputs.append(cursor)
            lanes.append([count, first, first > 0])
        return {self._key: {"inputs": inputs, "lanes": lanes}}

    def _bind(self, run: Run) -> None:
        reads = [node._read for node in self.inputs]
        self._read = self._reader_class(reads) if any(reads) else None

    def _lanes(
        self, epoch: Epoch, cursor: Cursor, indices: Sequence[Indices] | None = None
    ) -> list[Lane]:
        """Open all inputs now, so that forks of one node find each other."""
        epoch = epoch.in_order() if self._needs_order else epoch
        saved = cursor.get(self._key, {}).get("lanes")
        lanes = []
        for number, part in enumerate(self._input_cursors(cursor)):
            wanted = None if indices is None else indices[number]
            lane = Lane(partial(self._open_input, self.inputs[number], epoch, wanted), part)
            if saved:
                lane.count, lane.passes, lane.ended = saved[number]
            lane.open()
            lanes.append(lane)
        return lanes

    def _open_input(
        self, node: Operation[Any], epoch: Epoch, indices: Any, passes: int, cursor: Cursor
    ) -> Iterator[Chunk]:
        epoch = epoch.at_pass(passes) if passes else epoch
        return (node._stream if self._read else node._open)(epoch, cursor, indices)

    def _mark(self, lanes: list[Lane]) -> Mark:
        marks = [lane.mark for lane in lanes]
        if self._indexed:
            return partial(_indexed_cursor, self._key, marks)
        places = [[lane.count, lane.passes, lane.ended] for lane in lanes]
        return lambda: {self._key: {"inputs": [mark() for mark in marks], "lanes": places}}

    def _gather(self, epoch: Epoch, cursor: Cursor, indices: Indices) -> Iterator[Chunk]:
        return self._ask(epoch, cursor, indices, self._mapping(epoch))

    def _ask(
        self, epoch: Epoch, cursor: Cursor, indices: Indices, mapping: IndexMap
    ) -> Iterator[Chunk]:
        located = Indices(indices, partial(split_passes, mapping, self._size()))
        own = [Indices(located, partial(_own, number)) for number in range(len(self.inputs))]
        lanes = self._lanes(epoch, cursor, own)
        turns = (number for block in located for number in block[0].tolist())
        return chunked(self._take_turns(lanes, _then_finish(turns, lanes)))

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        lanes = self._lanes(epoch, cursor)
        return chunked(self._take_turns(lanes, self._turns(lanes, epoch)))

    def _turns(self, lanes: list[Lane], epoch: Epoch) -> Iterator[int]:
        """Yield the number of the input to take from next. It must have an item."""
        raise NotImplementedError

    def _take_turns(self, lanes: list[Lane], turns: Iterator[int]) -> Iterator[Entry]:
        first = self._renumbered(sum(lane.count for lane in lanes), 1)
        for number, position in builtins.zip(turns, count_up(first.start, first.step)):
            entry = lanes[number].take()
            assert entry is not None
            yield (number, entry[0]) if self._read else entry[0], position, self._mark(lanes)


def _then_finish(turns: Iterator[int], lanes: list[Lane]) -> Iterator[int]:
    yield from turns
    for lane in lanes:
        lane.peek()  # Its stages judge their failures at the end.


def _indexed_cursor(key: str, marks: list[Mark]) -> Cursor:
    cursors = [mark() for mark in marks]
    return {key: {"inputs": cursors}} if any(cursors) else {}


def _own(number: int, located: Ints) -> Ints:
    indices: Ints = located[1][located[0] == number]
    return indices


def concat(*nodes: Node[T]) -> Node[T]:
    """Give the items of each node in turn. It is indexed if they all are.

    >>> list(concat(sn.source("ab"), sn.source("c")))
    ['a', 'b', 'c']
    """
    return Concat(*nodes)


class Concat(Combining[T]):
    _kind = "concat"
    _divisible = True

    def _length(self) -> int | None:
        lengths = [node._length() for node in self.inputs]
        return None if None in lengths else min(sum(filter(None, lengths)), ENDLESS)

    def _mapping(self, epoch: Epoch) -> IndexMap:
        return partial(_chained, np.array([node._size() for node in self.inputs]))

    def _turns(self, lanes: list[Lane], epoch: Epoch) -> Iterator[int]:
        for number, lane in enumerate(lanes):
            while not lane.ended and lane.peek() is not None:
                yield number
            lane.ended = True


def _chained(sizes: Ints, passes: Ints, places: Ints) -> Ints:
    ends = np.cumsum(sizes)
    which = np.searchsorted(ends, places, side="right")
    return np.stack([which, passes * sizes[which] + places - (ends - sizes)[which]])


def zip(*nodes: Node[Any], strict: bool = False) -> Node[tuple[Any, ...]]:
    """Give tuples of one item from each node, until the shortest ends. It is indexed if all are.

    With `strict=True`, nodes of different lengths are an error.

    >>> list(zip(sn.source("ab"), sn.source(range(9))))
    [('a', 0), ('b', 1)]
    """
    return Zip(*nodes, strict=strict)


class Zip(Combining[tuple[Any, ...]]):
    _kind = "zip"
    _reader_class = ReadTogether
    _needs_order = True

    def __init__(self, *nodes: Node[Any], strict: bool) -> None:
        super().__init__(*nodes)
        self._strict = strict
        lengths = [n for node in self.inputs if (n := node._length()) is not None]
        if strict and len({ENDLESS if is_endless(n) else n for n in lengths}) > 1:
            raise ValueError(f"zip(strict=True) needs nodes of one length, got {lengths}")

    def _needs_shard(self, node: Operation[Any]) -> bool:
        return super()._needs_shard(node) and not node._is_endless()

    def _length(self) -> int | None:
        lengths = [n for node in self.inputs if (n := node._length()) is not None]
        return min(lengths) if len(lengths) == len(self.inputs) else None

    def _gather(self, epoch: Epoch, cursor: Cursor, indices: Indices) -> Iterator[Chunk]:
        steps = [partial(_aligned, self._size(), node._size()) for node in self.inputs]
        lanes = self._lanes(epoch, cursor, [Indices(indices, step) for step in steps])
        return chunked(self._tuples(lanes))

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        return chunked(self._tuples(self._lanes(epoch, cursor)))

    def _tuples(self, lanes: list[Lane]) -> Iterator[Entry]:
        first = self._renumbered(lanes[0].count, 1)
        for position in count_up(first.start, first.step):
            items: list[Any] = []
            for lane in lanes:
                if (entry := lane.take()) is None:
                    self._check_end(lanes, len(items))
                    return
                items.append(entry[0])
            yield tuple(items), position, self._mark(lanes)

    def _check_end(self, lanes: list[Lane], ended: int) -> None:
        if (self._strict or self._indexed) and (ended or any(lane.peek() for lane in lanes)):
            raise ValueError(
                f"zip(strict=True) needs nodes of one length, but node {ended} ended first, "
                f"after {lanes[ended].count} items"
            )


def _aligned(size: int, input_size: int, indices: Ints) -> Ints:
    return indices // size * input_size + indices % size
