"""`unbatch`: the samples of each batch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import default_collate

from spdl_nodes.io._arrow import is_table, rows_of
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.samplers import collates_by_default
from spdl_nodes.nodes.source import StreamSource
from spdl_nodes.nodes.transform import Collate, FlatMap

T = TypeVar("T", covariant=True)

_PASS_ITEMS_ON = ("filter", "shard", "shuffle", "skip", "take", "repeat", "sync_ranks")


class Unbatch(FlatMap[T]):
    _kind = "unbatch"
    _expands = False

    def __init__(self, node: Node[Any]) -> None:
        members = _uncollated if _is_collated(node._as_operation()) else _members
        super().__init__(node, members, {"name": "unbatch"})

    def _child_position(self, position: Any, index: int) -> Any:
        if isinstance(position, int | np.integer) or index >= len(position):
            return super()._child_position(position, index)
        return position[index]


def _is_collated(node: Operation[Any]) -> bool:
    """Only the graph can tell a list of columns, as `default_collate` makes, from one of rows."""
    while node.inputs and (node._transparent or node._kind in _PASS_ITEMS_ON):
        node = node.input
    if isinstance(node, Collate):
        return node._function is default_collate and node._settings.key is None
    return isinstance(node, StreamSource) and collates_by_default(node._source)


def _members(batch: Any) -> Any:
    if isinstance(batch, str | bytes):
        raise TypeError(
            "unbatch takes lists, tensors or dicts of them; to split text, use flat_map"
        )
    if is_table(batch):
        return rows_of(batch)
    return _dicts(batch, map(_members, batch.values())) if isinstance(batch, Mapping) else batch


def _uncollated(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return _dicts(batch, map(_uncollated, batch.values()))
    if not isinstance(batch, list | tuple) or not batch or isinstance(batch[0], str | bytes):
        return batch
    return map(getattr(batch, "_make", tuple), zip(*map(_uncollated, batch), strict=True))


def _dicts(batch: Mapping[Any, Any], columns: Iterator[Any]) -> Iterator[dict[Any, Any]]:
    rows: Iterator[Sequence[Any]] = zip(*columns, strict=True)
    return (dict(zip(batch, row, strict=True)) for row in rows)
