"""Operations that cut or extend an epoch: `take`, `skip`, `repeat` and their kin."""

from collections.abc import Iterator
from functools import partial
from itertools import count as count_up
from typing import Any, TypeVar

from spdl_nodes.engine.chunk import Chunk, Cursor, Entry, Lazy, Mark, chunked, entries, marked
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.indices import ENDLESS, Indices, is_endless
from spdl_nodes.engine.readers import ReadSecond
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import Ints, position_array
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.rearranging import IndexMap, Rearranging
from spdl_nodes.nodes.shard import rescaled_passes
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)


def shifted(length: int, offset: int, passes: Ints, places: Ints) -> Ints:
    return passes * length + offset + places


class Counted(Rearranging[T]):
    """An operation with one count for its argument."""

    _least = 0

    def __init__(self, node: Node[T], n: int) -> None:
        super().__init__(node)
        self._count = whole_number(f"the count of {self._kind}", n, self._least)

    def _arguments(self) -> dict[str, Any]:
        return {"n": self._count}


class Take(Counted[T]):
    _kind = "take"

    def _length(self) -> int | None:
        length = self.input._length()
        return None if length is None else min(length, self._count)

    def _tie(self) -> Tie:
        # Over a stream it only counts, which all ranks do alike.
        return super()._tie() if self._indexed else self.input._tie()

    def _mapping(self, epoch: Epoch) -> IndexMap:
        return partial(shifted, self.input._size(), 0)

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        return self._take(self.input._stream(epoch, cursor, None), cursor.get(self._key, 0))

    def _carries_mask(self) -> bool:
        return not self._indexed

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        if self._indexed and self._kinds["shard"] and handover.reshards:
            return super()._take_over(handover, cursors)
        cursor = self.input._hand_over(handover, cursors)
        counts = list(saved_under(self._key, cursors))
        return {**cursor, self._key: min(counts)} if counts else cursor

    def _take(self, chunks: Iterator[Chunk], taken: int) -> Iterator[Chunk]:
        while taken < self._count and (chunk := next(chunks, None)) is not None:
            chunk = chunk[: self._count - taken]
            counts = range(taken + 1, taken + len(chunk) + 1)
            taken += len(chunk)
            if taken == self._count:
                chunks = iter(())  # Ends what feeds it now, not when the consumer comes back.
            yield chunk.saving(self._key, counts)


class Skip(Counted[T]):
    _kind = "skip"

    def _length(self) -> int | None:
        length = self.input._length()
        return None if length is None else max(length - self._count, 0)

    def _tie(self) -> Tie:
        return super()._tie() if self._indexed else self.input._tie()

    def _mapping(self, epoch: Epoch) -> IndexMap:
        return partial(shifted, self.input._size(), self._count)

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        left = 0 if self._key in cursor else self._count
        return self._skip(self.input._stream(epoch, cursor, None), left)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        if self._indexed:
            return super()._take_over(handover, cursors)
        cursor = self.input._hand_over(handover, cursors)
        return {**cursor, self._key: True} if any(saved_under(self._key, cursors)) else cursor

    def _skip(self, chunks: Iterator[Chunk], left: int) -> Iterator[Chunk]:
        for chunk in chunks:
            chunk, left = chunk[left:], max(left - len(chunk), 0)
            if chunk:
                yield chunk.saving(self._key, Lazy(lambda _: True, range(len(chunk))))


def passes_over(
    node: Operation[Any], epoch: Epoch, cursor: Cursor, number: int, times: int | None
) -> Iterator[tuple[int, Chunk]]:
    """Read `node` again and again, from `cursor` in pass `number`. Yield passes and chunks."""
    for current in count_up(number) if times is None else range(number, times):
        empty = not cursor
        for chunk in node._stream(epoch.at_pass(current), cursor, None):
            empty = False
            yield current, chunk
        if empty and times is None:
            raise ValueError(f"cannot repeat this for ever, because it is empty:\n{node!r}")
        cursor = {}


class Repeat(Rearranging[T]):
    _kind = "repeat"
    _repeats = _divisible = True

    def __init__(self, node: Node[T], times: int | None) -> None:
        super().__init__(node)
        self._times = None if times is None else whole_number("times", times)
        if not any(each._scans for each in self._walk()):
            self._require_items()

    def _require_items(self) -> None:
        if self._times is None and self.input._length() == 0:
            raise ValueError(f"cannot repeat this for ever, because it is empty:\n{self.input!r}")

    def _bind(self, run: Run) -> None:
        super()._bind(run)
        self._require_items()

    def _length(self) -> int | None:
        length = self.input._length()
        if self._times is None:
            return ENDLESS // (length or 1) * (length or 1)
        if length is None or (is_endless(length) and self._times):
            return length
        return length * self._times

    def _arguments(self) -> dict[str, Any]:
        return {"times": self._times}

    def _mapping(self, epoch: Epoch) -> IndexMap:
        return partial(shifted, self._size(), 0)

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        number, count = cursor.get(self._key, (0, 0))
        begun = cursor.get(f"{self._key}.begun", count)  # The count at the start of the pass.
        for current, chunk in passes_over(self.input, epoch, cursor, number, self._times):
            if current != number:
                number, begun = current, count
            counts = range(count + 1, count + len(chunk) + 1)
            saved = chunk.saving(self._key, Lazy(partial(_pair, current), counts))
            saved = saved.saving(f"{self._key}.begun", [begun] * len(chunk))
            yield Chunk(chunk.items, self._renumbered(count, len(chunk)), saved.cursors)
            count += len(chunk)

    def _rescaled(self, handover: Handover, counts: list[int]) -> int:
        return rescaled_passes(self.input, handover, counts)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        if self._indexed:
            return super()._take_over(handover, cursors)
        ended = ((self._times or 1) - 1, 0)
        places = [ended if each is None else each.get(self._key, (0, 0)) for each in cursors]
        passes = [None if each is None else each.get(self._key, (0, 0))[0] for each in cursors]
        first, cursor = handover.earliest_pass(self.input, passes, cursors)
        for (number, count), old in zip(places, cursors, strict=True):
            if old and number == first + 1:
                handover.repeats(count - old.get(f"{self._key}.begun", 0), self)
            elif number > first:
                handover.cannot_count("some ranks were whole passes ahead of others")
        count = handover.renumbered([count for _, count in places], cursors)
        return {**cursor, self._key: [first, count]}


def _pair(first: int, second: int) -> list[int]:
    return [first, second]


class RepeatEach(Counted[T]):
    _kind = "repeat_each"
    _repeats = _divisible = True
    _least = 1

    def __init__(self, node: Node[T], k: int) -> None:
        super().__init__(node, k)
        self._replays = not self._indexed

    def _length(self) -> int | None:
        length = self.input._length()
        return length if length is None or is_endless(length) else length * self._count

    def _mapping(self, epoch: Epoch) -> IndexMap:
        return partial(_each, self.input._size(), self._count)

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        chunks = self.input._stream(epoch.in_order(), cursor, None)
        return chunked(self._copies(entries(chunks), cursor.get(self._key, 0), lambda: cursor))

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        if self._indexed:
            return super()._take_over(handover, cursors)
        counts = list(saved_under(self._key, cursors))
        handover.repeats(sum(count % self._count for count in counts), self)
        count = -(-handover.renumbered(counts, cursors) // self._count) * self._count
        return {**self.input._hand_over(handover, cursors), self._key: count}

    def _copies(self, stream: Iterator[Entry], count: int, before: Mark) -> Iterator[Entry]:
        positions = self._renumbered(0, ENDLESS)
        for item, _, after in stream:
            for left in reversed(range(self._count - count % self._count)):
                count += 1
                mark = marked(before if left else after, self._key, count)
                yield item, positions[count - 1], mark
            before = after


def _each(length: int, copies: int, passes: Ints, places: Ints) -> Ints:
    return passes * length + places // copies


class Enumerate(Operation[tuple[int, T]]):
    _kind = "enumerate"
    _has_two_forms = _keeps_positions = True

    def _bind(self, run: Run) -> None:
        self._read = self.input._read and ReadSecond(self.input._read)

    def _tie(self) -> Tie:
        return self.input._tie() if self._indexed else self._tied_to(Tie.RANK)

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        chunks = self.input._stream(epoch, cursor, indices)
        return self._by_position(chunks) if self._indexed else self._by_count(chunks, cursor)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        cursor = self.input._hand_over(handover, cursors)
        count = handover.renumbered(list(saved_under(self._key, cursors)), cursors)
        return cursor if self._indexed else {**cursor, self._key: count}

    def _by_position(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            numbers = position_array(chunk.positions)
            if not self._placement():  # A later pass gives an item the same number.
                numbers = numbers % self._size()
            yield chunk.holding(list(zip(numbers.tolist(), chunk.items, strict=True)))

    def _by_count(self, chunks: Iterator[Chunk], cursor: Cursor) -> Iterator[Chunk]:
        count = cursor.get(self._key, 0)
        for chunk in chunks:
            pairs = list(zip(self._renumbered(count, len(chunk)), chunk.items, strict=True))
            yield chunk.holding(pairs).saving(self._key, range(count + 1, count + len(pairs) + 1))
            count += len(pairs)
