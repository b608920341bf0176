"""Operations that hold items back: `group_by`, `batch(by=)`, `aggregate` and `join`.

Their states hold no items. They resume by reading again from the oldest item that they held.
"""

import copy
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count as count_up
from typing import Any, Protocol, TypeVar

from spdl_nodes.engine.chunk import Chunk, Cursor, Entry, Mark, chunked, entries, marked
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.notes import call_user
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.metering import timed
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)
Key = Callable[[Any], Hashable]


class Holding(Operation[T]):
    """It holds items back, and resumes by reading them again."""

    _replays = _count_varies = _calls_user = True

    def __init__(self, *nodes: Node[Any]) -> None:
        super().__init__(*nodes)
        self._indexed = False

    def _length(self) -> int | None:
        return None

    def _tie(self) -> Tie:
        return self._tied_to(Tie.RANK)

    @timed
    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        return chunked(self._entries(entries(self.input._open(epoch.in_order(), cursor)), cursor))

    def _entries(self, stream: Iterator[Entry], cursor: Cursor) -> Iterator[Entry]:
        raise NotImplementedError


def _key_function(name: str, key: Any) -> Key:
    if callable(key):
        return partial(_hashable_key, key)
    if isinstance(key, str | int):
        return partial(_hashable_key, partial(_field, key))
    raise TypeError(f"{name} must be a function or the name of a field, got {describe(key)}")


def _field(name: str | int, item: Any) -> Any:
    return item[name]


def _hashable_key(function: Callable[[Any], Any], item: Any) -> Hashable:
    key = function(item)
    if hasattr(key, "tolist"):  # Tensors hash by identity, so equal ones would never meet.
        key = tuple(key.tolist()) if key.ndim else key.tolist()
    hash(key)
    result: Hashable = key
    return result


@dataclass
class _Group:
    #: The number of its first item, and the cursor before that item.
    start: int
    before: Mark
    items: list[Any] = field(default_factory=list)
    positions: list[Any] = field(default_factory=list)


class _OpenGroups:
    """Items by key, oldest group first. Its cursor lists where each open group starts."""

    def __init__(self, stream: Iterator[Entry], key: Key, name: str, cursor: Cursor) -> None:
        self.groups: dict[Hashable, _Group] = {}
        self.held = 0
        self._stream, self._key, self._name = stream, key, name
        self._read = 0
        self._latest: Mark = lambda: cursor

    def restore(self, saved: dict[str, Any] | None) -> None:
        if saved:
            starts = set(saved["starts"])
            while self._read < saved["read"] and self.read(opens=self._read in starts):
                pass

    def read(self, opens: bool = True) -> tuple[Hashable] | None:
        """Add the next item to its group, and return its key; None at the end of the input."""
        entry = next(self._stream, None)
        if entry is None:
            return None
        item, position, after = entry
        key = call_user(self._name, position, self._key, item)
        if opens and key not in self.groups:
            self.groups[key] = _Group(self._read, self._latest)
        if group := self.groups.get(key):
            group.items.append(item)
            group.positions.append(position)
            self.held += 1
        self._read, self._latest = self._read + 1, after
        return (key,)

    def pop(self, key: Hashable) -> _Group:
        group = self.groups.pop(key)
        self.held -= len(group.items)
        return group

    def place(self) -> tuple[Mark, Callable[[], dict[str, Any]]]:
        """Return the input's cursor at the oldest held item, and what `restore` needs."""
        groups, read, held = tuple(self.groups.values()), self._read, self.held
        starts = [group.start for group in groups]
        first = starts[0] if starts else read
        before = groups[0].before if groups else self._latest
        return before, lambda: {
            "read": read - first,
            "held": held,
            "starts": [each - first for each in starts],
        }


class GroupBy(Holding[list[T]]):
    _kind = "group_by"
    _keeps_positions = True

    def __init__(
        self,
        node: Node[T],
        key: Any,
        size: int | None,
        buffer: int | None,
        drop_short: bool = False,
    ) -> None:
        super().__init__(node)
        self._group_key, self._drop_short = _key_function("key", key), drop_short
        self._group_size = None if size is None else whole_number("size", size, least=1)
        self._buffer = None if buffer is None else whole_number("buffer", buffer, least=1)

    def _arguments(self) -> dict[str, Any]:
        return {"size": self._group_size, "buffer": self._buffer}

    def _entries(self, stream: Iterator[Entry], cursor: Cursor) -> Iterator[Entry]:
        book = _OpenGroups(stream, self._group_key, self._kind, cursor)
        book.restore(cursor.get(self._key))
        while True:
            # The newest group may still be growing, so it stays however large it is.
            while self._buffer is not None and book.held > self._buffer and len(book.groups) > 1:
                yield self._emit(book, next(iter(book.groups)))
            if (found := book.read()) is None:
                break
            if len(book.groups[found[0]].items) == self._group_size:
                yield self._emit(book, found[0])
        while book.groups and not self._drop_short:
            yield self._emit(book, next(iter(book.groups)))

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        for saved in saved_under(self._key, cursors):
            if "held" not in saved:
                handover.cannot_count(f"the state of {self._kind} is from an earlier release")
            handover.repeats(saved["read"] - saved.get("held", saved["read"]), self.input)
        return self.input._hand_over(handover, cursors)

    def _positions_hold(self, handover: Handover) -> bool:
        return False

    def _emit(self, book: _OpenGroups, key: Hashable) -> Entry:
        group = book.pop(key)
        before, saved = book.place()
        return group.items, group.positions, lambda: {**before(), self._key: saved()}


class BatchBy(GroupBy[T]):
    _kind = "batch"
    _divisible = True


class Aggregator(Protocol):
    def accumulate(self, item: Any, /) -> Any:
        """Take an item. Return an output, or None if there is none yet."""

    def flush(self) -> Any:
        """At the end of an epoch, return what is left, or None."""


class Aggregate(Holding[Any]):
    """Resumes from the last output after which the aggregator was as good as new."""

    _kind = "aggregate"

    def __init__(self, node: Node[Any], aggregator: Aggregator) -> None:
        super().__init__(node)
        methods = [getattr(aggregator, name, None) for name in ("accumulate", "flush")]
        if isinstance(aggregator, type) or not all(map(callable, methods)):
            raise TypeError(
                f"aggregate takes an object with accumulate(item) and flush(), "
                f"got {describe(aggregator)}"
            )
        self._aggregator = aggregator

    def _entries(self, stream: Iterator[Entry], cursor: Cursor) -> Iterator[Entry]:
        aggregator = copy.deepcopy(self._aggregator)
        count, replayed = cursor.get(self._key, (0, 0))
        before: Mark = lambda: cursor  # noqa: E731
        since, positions = 0, self._renumbered(count - replayed, 1)
        numbers = count_up(count - replayed + 1)
        places = count_up(positions.start, positions.step)
        for output, after in self._outputs(aggregator, stream):
            since, number, position = since + 1, next(numbers), next(places)
            if after is not None and _same_state(aggregator, self._aggregator):
                before, since = after, 0
            if number > count:
                yield output, position, marked(before, self._key, [number, since])

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        saved = list(saved_under(self._key, cursors))
        handover.repeats(sum(replayed for _, replayed in saved), self)
        count = handover.renumbered([count for count, _ in saved], cursors)
        return {**self.input._hand_over(handover, cursors), self._key: [count, 0]}

    def _outputs(
        self, aggregator: Aggregator, stream: Iterator[Entry]
    ) -> Iterator[tuple[Any, Mark | None]]:
        position = 0
        for item, position, after in stream:
            if (output := call_user(self._kind, position, aggregator.accumulate, item)) is not None:
                yield output, after
        if (
            output := call_user(self._kind, position, type(aggregator).flush, aggregator)
        ) is not None:
            yield output, None


def _same_state(first: object, second: object) -> bool:
    try:
        return bool(vars(first) == vars(second))
    except Exception:  # It has no __dict__, or holds arrays, which do not compare to a bool.
        return False


def join(
    left: Node[Any], right: Node[Any], key: Any, right_key: Any = None, buffer: int = 10_000
) -> Node[tuple[Any, Any]]:
    """Pair each item of `left`, in order, with the item of `right` that has the same key.

    A key is a function or the name of a field; `right_key` is `key` unless given. Each item of
    `right` serves once, and up to `buffer` of them wait for their partner. A left item without
    a partner raises `KeyError`. A resume reads `right` again from the oldest item that waited.
    To look items up in a table instead, use `map`.

    >>> list(join(sn.source(["a1", "b2"]), sn.source(["b8", "a9"]), key=0))
    [('a1', 'a9'), ('b2', 'b8')]
    """
    return Join(left, right, key, key if right_key is None else right_key, buffer)


class Join(Holding[tuple[Any, Any]]):
    _kind = "join"
    _nests = True

    def __init__(
        self, left: Node[Any], right: Node[Any], key: Any, right_key: Any, buffer: int
    ) -> None:
        super().__init__(left, right)
        self._keys = _key_function("key", key), _key_function("right_key", right_key)
        self._buffer = whole_number("buffer", buffer, least=1)

    def _length(self) -> int | None:
        return self.input._length()

    @timed
    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        left_cursor, right_cursor = self._input_cursors(cursor)
        left = entries(self.inputs[0]._open(epoch.in_order(), left_cursor))
        right = entries(self.inputs[1]._open(epoch.in_order(), right_cursor))
        book = _OpenGroups(right, self._keys[1], self._kind, right_cursor)
        return chunked(self._pairs(left, book, cursor.get(self._key, {}).get("waiting")))

    def _pairs(self, left: Iterator[Entry], book: _OpenGroups, saved: Any) -> Iterator[Entry]:
        book.restore(saved)
        for item, position, after in left:
            key = call_user(self._kind, position, self._keys[0], item)
            while key not in book.groups:
                self._read_more(book, key)
            partner = book.pop(key).items[0]
            yield (item, partner), position, partial(self._cursor, after, *book.place())

    def _read_more(self, book: _OpenGroups, wanted: Hashable) -> None:
        if book.held > self._buffer:
            raise BufferError(
                f"join has read buffer={self._buffer} items of the right node without finding key "
                f"{wanted!r}; give both nodes about the same order, or raise buffer="
            )
        found = book.read()
        if found is None:
            raise KeyError(f"join found no item with key {wanted!r} in the right node")
        if len(book.groups[found[0]].items) > 1:
            raise ValueError(f"join found key {found[0]!r} twice in the right node; use group_by")

    def _cursor(self, left: Mark, right: Mark, waiting: Callable[[], Any]) -> Cursor:
        return {self._key: {"inputs": [left(), right()], "waiting": waiting()}}
