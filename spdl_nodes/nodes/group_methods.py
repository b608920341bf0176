"""The chaining methods that put items together, and take them apart again."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from spdl_nodes.engine.options import Options
from spdl_nodes.nodes.root import Root

if TYPE_CHECKING:
    from spdl_nodes.nodes.grouping import Aggregator
    from spdl_nodes.nodes.node import Node

T = TypeVar("T", covariant=True)


class GroupMethods(Root[T]):
    """Part of `Node`."""

    def batch(
        self, size: int, drop_last: bool = False, by: Callable[[Any], Any] | None = None
    ) -> Node[list[T]]:
        """Give lists of `size` items; with `by`, of items for which `by(item)` is equal.

        >>> list(sn.source(range(3)).batch(2))
        [[0, 1], [2]]
        """
        from spdl_nodes.nodes.batch import Batch
        from spdl_nodes.nodes.grouping import BatchBy

        if by is None:
            return Batch(self._as_operation(), size, drop_last)
        return BatchBy(self._as_operation(), by, size, None, drop_last)

    def collate(
        self, fn: Callable[[Any], Any] | None = None, **options: Unpack[Options]
    ) -> Node[Any]:
        """Turn each list into tensors, by `fn` or else by torch's `default_collate`.

        >>> next(sn.source(range(2)).batch(2).collate())
        tensor([0, 1])
        """
        from spdl_nodes.nodes.transform import Collate

        return Collate(self._as_operation(), fn, options)

    def unbatch(self) -> Node[Any]:
        """Give the members of each list, the rows of each tensor, or of each dict of those.

        >>> list(sn.source([{"x": [1, 2]}]).unbatch())
        [{'x': 1}, {'x': 2}]
        """
        from spdl_nodes.nodes.transform import Unbatch

        return Unbatch(self._as_operation())

    def aggregate(self, aggregator: Aggregator) -> Node[Any]:
        """Give what `aggregator.accumulate(item)` returns, then what `.flush()` does, unless None.

        Each epoch uses a fresh deep copy of `aggregator`. A resume replays the input from the last
        output after which its attributes equalled the original's.
        """
        from spdl_nodes.nodes.grouping import Aggregate

        return Aggregate(self._as_operation(), aggregator)

    def group_by(self, key: Any, *, size: int | None = None, buffer: int = 10_000) -> Node[list[T]]:
        """Give lists of the items with equal `key`, a function or the name of a field.

        A group goes out when it has `size` items, when it is the oldest and over `buffer` items
        are held, or at the epoch's end. So `buffer=1` groups only neighbours.

        >>> list(sn.source(range(5)).group_by(lambda x: x % 2))
        [[0, 2, 4], [1, 3]]
        """
        from spdl_nodes.nodes.grouping import GroupBy

        return GroupBy(self._as_operation(), key, size, buffer)
