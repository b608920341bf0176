"""`group_by` and `batch(by=)`: lists of the items with equal keys."""

from collections.abc import Iterator
from typing import Any, TypeVar

from spdl_nodes.engine.chunk import Cursor, Entry
from spdl_nodes.engine.errors import whole_number
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.holding import Group, Holding, OpenGroups, key_function, with_keys
from spdl_nodes.nodes.node import Node

T = TypeVar("T", covariant=True)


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
        self._group_key, self._drop_short = key_function("key", key), drop_short
        self._group_size = None if size is None else whole_number("size", size, least=1)
        self._buffer = None if buffer is None else whole_number("buffer", buffer, least=1)

    def _arguments(self) -> dict[str, Any]:
        return {"size": self._group_size, "buffer": self._buffer}

    def _entries(self, stream: Iterator[Entry], cursor: Cursor) -> Iterator[Entry]:
        keyed = with_keys(stream, self._group_key, self._kind)
        book = OpenGroups(Group, cursor, cursor.get(self._key))
        book.restore(keyed)
        groups = book.groups
        while True:
            # The newest group may still be growing, so it stays however large it is.
            while self._buffer is not None and book.held > self._buffer and len(groups) > 1:
                yield book.emit(next(iter(groups)), self._key)
            if (found := next(keyed, None)) is None:
                break
            if (group := book.add(*found)) and len(group.items) == self._group_size:
                yield book.emit(found[0], self._key)
        while groups and not self._drop_short:
            yield book.emit(next(iter(groups)), self._key)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        for saved in saved_under(self._key, cursors):
            if "held" not in saved:
                handover.cannot_count(f"the state of {self._kind} is from an earlier release")
            handover.repeats(saved["read"] - saved.get("held", saved["read"]), self.input)
        return self.input._hand_over(handover, cursors)

    def _positions_hold(self, handover: Handover) -> bool:
        return False


class BatchBy(GroupBy[T]):
    _kind = "batch"
    _divisible = True
