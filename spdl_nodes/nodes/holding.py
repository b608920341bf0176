"""The base of the operations that hold items back.

Their states hold no items. They resume by reading again from the oldest item that they held.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from spdl_nodes.engine.chunk import Chunk, Cursor, Entry, Mark, chunked, entries
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import describe
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.notes import call_user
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


def key_function(name: str, key: Any) -> Key:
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


def with_keys(stream: Iterator[Entry], key: Key, stage: str) -> Iterator[tuple[Hashable, Entry]]:
    return ((call_user(stage, entry[1], key, entry[0]), entry) for entry in stream)


@dataclass
class Group:
    #: The number of its first item, and the cursor before that item.
    start: int = 0
    before: Mark = dict
    items: list[Any] = field(default_factory=list)
    positions: list[Any] = field(default_factory=list)


G = TypeVar("G", bound=Group)


class OpenGroups(Generic[G]):
    """Items by key, oldest group first. Its cursor lists where each open group starts."""

    def __init__(self, kind: type[G], cursor: Cursor, saved: dict[str, Any] | None) -> None:
        self.groups: dict[Hashable, G] = {}
        self.read = self.held = 0
        self._kind = kind
        self._latest: Mark = lambda: cursor
        self._replayed: int = saved["read"] if saved else 0
        self._starts: set[int] = set(saved["starts"] if saved else ())

    def restore(self, keyed: Iterator[tuple[Hashable, Entry]]) -> None:
        """Read up to where the state was saved."""
        for key, entry in islice(keyed, self._replayed):
            self.add(key, entry)

    def add(self, key: Hashable, entry: Entry) -> G | None:
        """Return the item's group, or None if that went out before the state was saved."""
        item, position, after = entry
        group = self.groups.get(key)
        if group is None and (self.read >= self._replayed or self.read in self._starts):
            group = self.groups[key] = self._kind(self.read, self._latest)
        if group is not None:
            group.items.append(item)
            group.positions.append(position)
            self.held += 1
        self.read, self._latest = self.read + 1, after
        return group

    def pop(self, key: Hashable) -> G:
        group = self.groups.pop(key)
        self.held -= len(group.items)
        return group

    def emit(self, key: Hashable, cursor_key: str) -> Entry:
        """Pop a group as one output, whose cursor has these groups under `cursor_key`."""
        group = self.pop(key)
        before, saved = self.place()
        return group.items, group.positions, lambda: {**before(), cursor_key: saved()}

    def place(self) -> tuple[Mark, Callable[[], dict[str, Any]]]:
        """Return the input's cursor at the oldest held item, and what a resume gets as `saved`."""
        groups, read, held = tuple(self.groups.values()), self.read, self.held
        starts = [group.start for group in groups]
        first = starts[0] if starts else read
        before = groups[0].before if groups else self._latest
        return before, lambda: {
            "read": read - first,
            "held": held,
            "starts": [each - first for each in starts],
        }
