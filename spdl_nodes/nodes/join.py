"""`join`: pair the items of two nodes by key."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from spdl_nodes.engine.chunk import Chunk, Cursor, Entry, Mark, chunked, entries
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.notes import call_user
from spdl_nodes.nodes.holding import Group, Holding, OpenGroups, key_function, with_keys
from spdl_nodes.nodes.metering import timed
from spdl_nodes.nodes.node import Node

Keyed = Iterator[tuple[Hashable, Entry]]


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
        self._keys = key_function("key", key), key_function("right_key", right_key)
        self._buffer = whole_number("buffer", buffer, least=1)

    def _length(self) -> int | None:
        return self.input._length()

    @timed
    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        left_cursor, right_cursor = self._input_cursors(cursor)
        left = entries(self.inputs[0]._open(epoch.in_order(), left_cursor))
        right = entries(self.inputs[1]._open(epoch.in_order(), right_cursor))
        book = OpenGroups(Group, right_cursor, cursor.get(self._key, {}).get("waiting"))
        return chunked(self._pairs(left, with_keys(right, self._keys[1], self._kind), book))

    def _pairs(
        self, left: Iterator[Entry], right: Keyed, book: OpenGroups[Group]
    ) -> Iterator[Entry]:
        book.restore(right)
        for item, position, after in left:
            key = call_user(self._kind, position, self._keys[0], item)
            while key not in book.groups:
                self._read_more(right, book, key)
            partner = book.pop(key).items[0]
            yield (item, partner), position, partial(self._cursor, after, *book.place())

    def _read_more(self, right: Keyed, book: OpenGroups[Group], wanted: Hashable) -> None:
        if book.held > self._buffer:
            raise BufferError(
                f"join has read buffer={self._buffer} items of the right node without finding key "
                f"{wanted!r}; give both nodes about the same order, or raise buffer="
            )
        found = next(right, None)
        if found is None:
            raise KeyError(f"join found no item with key {wanted!r} in the right node")
        if (group := book.add(*found)) and len(group.items) > 1:
            raise ValueError(f"join found key {found[0]!r} twice in the right node; use group_by")

    def _cursor(self, left: Mark, right: Mark, waiting: Callable[[], Any]) -> Cursor:
        return {self._key: {"inputs": [left(), right()], "waiting": waiting()}}
