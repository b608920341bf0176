"""What flows between nodes: runs of items, with a position and a cursor beside each.

A *position* is an item's place in the unsharded stream, and keys its randomness. A batch's
position is the sequence of its members' positions. A *cursor* is the plain data from which the
stream resumes just after that item. Cursors are computed only when somebody asks for one.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import call
from time import perf_counter
from typing import Any, TypeAlias

#: Each node that has something to save adds an entry under its own key.
Cursor: TypeAlias = dict[str, Any]
#: A cursor that has not been computed yet.
Mark: TypeAlias = Callable[[], Cursor]
#: An item, its position and its mark, for the operations that work item by item.
Entry: TypeAlias = tuple[Any, Any, Mark]

CHUNK_SECONDS = 0.001
MAX_CHUNK = 4096


class Lazy:
    """The sequence `function(key) for key in keys`, computed on access."""

    __slots__ = ("function", "keys")

    def __init__(self, function: Callable[[Any], Any], keys: Sequence[Any]) -> None:
        self.function, self.keys = function, keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Lazy(self.function, self.keys[index])
        return self.function(self.keys[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self.function, self.keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class Chunk:
    """Items, positions and cursors: three sliceable sequences of one length.

    An empty chunk is a marker that `route` sends through its branches; transforms pass it on.
    """

    __slots__ = ("cursors", "items", "positions")

    def __init__(self, items: Any, positions: Any, cursors: Any) -> None:
        self.items, self.positions, self.cursors = items, positions, cursors

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, part: slice) -> "Chunk":
        return Chunk(self.items[part], self.positions[part], self.cursors[part])

    def holding(self, items: Any) -> "Chunk":
        """Return other items at the same places."""
        return Chunk(items, self.positions, self.cursors)

    def pick(self, offsets: Sequence[int]) -> "Chunk":
        """Return the items at `offsets`."""
        items = self.items
        return Chunk(
            [items[offset] for offset in offsets],
            Lazy(self.positions.__getitem__, offsets),
            Lazy(self.cursors.__getitem__, offsets),
        )

    def saving(self, key: str, values: Any) -> "Chunk":
        """Return this chunk with `key: values[i]` added to the cursor of each item `i`."""
        cursors = self.cursors
        saved = Lazy(lambda offset: {**cursors[offset], key: values[offset]}, range(len(self)))
        return Chunk(self.items, self.positions, saved)


def joined(chunks: list[Chunk]) -> Chunk:
    """Return one chunk with the items of all."""
    items = [item for chunk in chunks for item in chunk.items]
    positions = partial(_nth, [chunk.positions for chunk in chunks])
    cursors = partial(_nth, [chunk.cursors for chunk in chunks])
    return Chunk(items, Lazy(positions, range(len(items))), Lazy(cursors, range(len(items))))


def _nth(sequences: list[Any], index: int) -> Any:
    for sequence in sequences:
        if index < len(sequence):
            break
        index -= len(sequence)
    return sequence[index]


class Sizer:
    """Learns how many items make a chunk of about `target` seconds, starting from one."""

    def __init__(self, target: float = CHUNK_SECONDS, limit: int = MAX_CHUNK) -> None:
        self.target, self.limit, self.size = target, limit, 1
        self._items = self._seconds = 0.0

    def record(self, items: int, seconds: float) -> None:
        # Old chunks fade slowly, so that a few quick items do not hide the slow ones among them.
        self._items = self._items * 0.8 + items
        self._seconds = self._seconds * 0.8 + seconds
        fitting = int(self.target * self._items / max(self._seconds, 1e-9))
        self.size = max(1, min(fitting, 2 * self.size, self.limit))


def timed_runs(items: Iterator[Any], sizer: Sizer | None = None) -> Iterator[list[Any]]:
    """Cut `items` into lists of about a millisecond. An error follows the items before it."""
    sizer = sizer or Sizer()
    while True:
        run: list[Any] = []
        size, started = sizer.size, perf_counter()
        deadline = started + sizer.target
        try:
            for item in items:
                run.append(item)
                if len(run) == size or perf_counter() > deadline:
                    break
            else:
                break
        except Exception:
            if run:
                yield run
            raise
        sizer.record(len(run), perf_counter() - started)
        yield run
    if run:
        yield run


def entries(chunks: Iterable[Chunk]) -> Iterator[Entry]:
    """Take chunks apart."""
    for chunk in chunks:
        cursor_at = chunk.cursors.__getitem__
        for offset, (item, position) in enumerate(zip(chunk.items, chunk.positions, strict=True)):
            yield item, position, partial(cursor_at, offset)


def chunked(stream: Iterator[Entry], sizer: Sizer | None = None) -> Iterator[Chunk]:
    """Put entries together again."""
    for run in timed_runs(stream, sizer):
        items, positions, marks = zip(*run, strict=True)
        yield Chunk(list(items), positions, Lazy(call, marks))


class Tap:
    """Hands out a stream's items one by one, and knows the cursor after the last one taken."""

    def __init__(self, chunks: Iterator[Chunk], cursor: Cursor) -> None:
        self._chunks = chunks
        # One attribute, so that a signal handler that asks for the cursor never sees half a change.
        self._held: tuple[deque[Any], Any, Any] = (deque(), (cursor,), None)

    @property
    def ready(self) -> deque[Any]:
        """The items to take next, by `popleft`."""
        return self._held[0]

    def refill(self) -> deque[Any] | None:
        """Return a new `ready`, or None at the end of the stream. The old one must be empty."""
        for chunk in self._chunks:
            if ready := deque(chunk.items):
                self._held = (ready, chunk.cursors, self._held[1])
                return ready
        return None

    def cursor(self) -> Cursor:
        ready, cursors, earlier = self._held
        taken = len(cursors) - len(ready)
        cursor: Cursor = cursors[taken - 1] if taken else earlier[-1]
        return cursor


def marked(upstream: Mark, key: str, value: Any) -> Mark:
    """Return `upstream` with the entry `key: value` added."""
    return lambda: {**upstream(), key: value}
