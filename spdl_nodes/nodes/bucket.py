"""`bucket`: batches of items of similar length."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import Any, TypeVar

from spdl_nodes.engine.chunk import Cursor, Entry, marked
from spdl_nodes.engine.errors import describe, one_of, whole_number
from spdl_nodes.engine.indices import ENDLESS
from spdl_nodes.engine.notes import call_user
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.holding import Group, Holding, OpenGroups
from spdl_nodes.nodes.measure import measuring
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.windowed import by_windows

T = TypeVar("T", covariant=True)

_SORTED_AT_ONCE = 1000
_LONGEST_WAIT = 10_000


@dataclass
class _Batch(Group):
    lengths: list[float] = field(default_factory=list)
    longest: float = 0

    def count(self, length: float) -> None:
        self.lengths.append(length)
        self.longest = max(self.longest, length)


_EMPTY = _Batch()


@dataclass
class Limits:
    """How large a batch may grow."""

    max_tokens: float | None
    batch_size: int | None
    cost: Callable[[list[Any]], float] | None
    max_cost: float | None
    too_long: str

    def __post_init__(self) -> None:
        one_of("too_long", self.too_long, ("raise", "alone"))
        if (self.cost is None) != (self.max_cost is None) or not callable(self.cost or len):
            raise TypeError(
                "cost, a function of a batch's list of lengths, and max_cost go together"
            )
        if self.batch_size is not None:
            self.batch_size = whole_number("batch_size", self.batch_size, least=1)
        self.max_tokens = _checked_budget("max_tokens", self.max_tokens)
        self.max_cost = _checked_budget("max_cost", self.max_cost)

    def arguments(self) -> dict[str, Any]:
        names = ("max_tokens", "batch_size", "max_cost")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def broken_by(self, batch: _Batch, length: float, position: Any) -> str | None:
        """Return the name of a limit that `batch` would exceed with one more item."""
        size = len(batch.lengths) + 1
        if self.batch_size is not None and size > self.batch_size:
            return "batch_size"
        if self.max_tokens is not None and size * max(batch.longest, length) > self.max_tokens:
            return "max_tokens"
        if self.cost is None or self.max_cost is None:
            return None
        cost = call_user("bucket", position, self.cost, [*batch.lengths, length])
        return None if cost <= self.max_cost else "max_cost"


def _checked_budget(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be finite and above 0, got {value}")
    return _plain(value)


def _plain(number: Any) -> float:
    """Equal numbers must print alike, for the fingerprint."""
    return int(number) if float(number).is_integer() else float(number)


def _checked_boundaries(boundaries: Any) -> list[float]:
    try:
        edges = [_plain(edge + 0) for edge in boundaries]
    except TypeError:
        raise TypeError(
            f"boundaries must be a list of numbers, got {describe(boundaries)}"
        ) from None
    if not edges or not all(low < high for low, high in pairwise([-1, *edges])):
        raise ValueError(f"boundaries must be lengths in rising order, got {describe(boundaries)}")
    return edges


class Bucket(Holding[list[T]]):
    """It is not divisible, so a later shard deals whole batches and evens out their number."""

    _kind = "bucket"
    _keeps_positions = True

    def __init__(
        self,
        node: Node[T],
        length: Any,
        limits: Limits,
        boundaries: Sequence[float] | None,
        buffer: int | None,
    ) -> None:
        super().__init__(node)
        if boundaries is None and not limits.arguments():
            raise TypeError("bucket needs max_tokens=, boundaries=, batch_size= or max_cost=")
        self._length_of, self._limits = measuring("length", length), limits
        self._boundaries = None if boundaries is None else _checked_boundaries(boundaries)
        if buffer is None:
            buffer = _SORTED_AT_ONCE if boundaries is None else _LONGEST_WAIT
        # In whole batches, so that where only `batch_size` counts, only the last is short.
        unit = limits.batch_size or 1
        self._buffer = -(-whole_number("buffer", buffer, least=1) // unit) * unit

    def _arguments(self) -> dict[str, Any]:
        edges = {} if self._boundaries is None else {"boundaries": self._boundaries}
        return {**self._limits.arguments(), **edges, "buffer": self._buffer}

    def _length(self) -> int | None:
        return ENDLESS if self.input._is_endless() else None

    def _measured(self, item: Any, position: Any) -> float:
        return call_user(self._kind, position, partial(self._checked_length, position), item)

    def _checked_length(self, position: Any, item: Any) -> float:
        length, limits = self._length_of(item), self._limits
        if limits.too_long == "raise" and (name := limits.broken_by(_EMPTY, length, position)):
            raise ValueError(
                f"an item of length {length} exceeds {name}={getattr(limits, name)} by itself. "
                "Filter or shorten such items, or pass too_long='alone' for a batch of one."
            )
        return length

    def _entries(self, stream: Iterator[Entry], cursor: Cursor) -> Iterator[Entry]:
        if self._boundaries is None:
            return self._sorted(stream, cursor)
        return self._by_boundaries(stream, cursor, self._boundaries)

    def _by_boundaries(
        self, stream: Iterator[Entry], cursor: Cursor, boundaries: list[float]
    ) -> Iterator[Entry]:
        """Keep one open batch for each bucket."""
        book, limits = OpenGroups(_Batch, cursor, cursor.get(self._key)), self._limits
        batches = book.groups
        for entry in stream:
            item, position, _ = entry
            length = self._measured(item, position)
            bucket = bisect_left(boundaries, length)
            if bucket in batches and limits.broken_by(batches[bucket], length, position):
                yield book.emit(bucket, self._key)  # Its cursor is still before this item.
            if batch := book.add(bucket, entry):
                batch.count(length)
                if len(batch.items) == limits.batch_size:
                    yield book.emit(bucket, self._key)
            oldest = next(iter(batches), None)
            if oldest is not None and book.read - batches[oldest].start >= self._buffer:
                yield book.emit(oldest, self._key)
        while batches:
            yield book.emit(next(iter(batches)), self._key)

    def _sorted(self, stream: Iterator[Entry], cursor: Cursor) -> Iterator[Entry]:
        windows = iter(partial(_Sorting, self), None)
        for batch, mark, taken in by_windows(stream, windows, cursor, cursor.get(self._key, 0)):
            yield batch.items, batch.positions, marked(mark, self._key, taken)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        for saved in saved_under(self._key, cursors):
            if self._boundaries is None:
                handover.repeats(saved, self)
            else:
                handover.repeats(saved["read"] - saved["held"], self.input)
        return self.input._hand_over(handover, cursors)

    def _positions_hold(self, handover: Handover) -> bool:
        return False


class _Sorting:
    """A window of items, which it sorts by length and cuts into batches."""

    def __init__(self, node: Bucket[Any]) -> None:
        self._node = node
        self._held: list[tuple[float, int, Any, Any]] = []

    def add(self, item: Any, position: Any) -> bool:
        self._held.append((self._node._measured(item, position), len(self._held), item, position))
        return len(self._held) == self._node._buffer

    def outputs(self) -> list[_Batch]:
        batches, arrivals = [_Batch()], [0]
        for length, number, item, position in sorted(self._held):
            if batches[-1].items and self._node._limits.broken_by(batches[-1], length, position):
                batches.append(_Batch())
                arrivals.append(0)
            batch = batches[-1]
            batch.items.append(item)
            batch.positions.append(position)
            batch.count(length)
            arrivals[-1] = number
        # In the order in which their longest items came, which is as random as the input's.
        return [batch for _, batch in sorted(zip(arrivals, batches, strict=True))]
