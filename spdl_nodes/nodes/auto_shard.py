"""For trainers that shard the graphs they are given."""

from typing import Any, TypeVar

from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.shard import Tail, shard
from spdl_nodes.nodes.staged import Staged

T = TypeVar("T")


def is_sharded(node: Node[Any]) -> bool:
    """Whether the graph has a `shard`, or a source that is known to split itself."""
    return node._as_operation()._is_sharded()


def is_synced(node: Node[Any]) -> bool:
    return bool(node._as_operation()._kinds["sync_ranks"])


def has_equal_lengths(node: Node[Any]) -> bool:
    """Whether all ranks are sure to take the same number of steps in an epoch."""
    return is_synced(node) or node._as_operation()._is_even()


def batch_depth(graph: Operation[Any]) -> int:
    """Return how many times the graph's items are grouped: 0 for samples, 1 for batches."""
    depth = max(map(batch_depth, graph.inputs), default=0)
    if graph._kind in ("collate", "fields"):
        return max(depth, 1)
    if graph._kind == "unbatch":
        return max(depth - 1, 0)
    return depth + (graph._kind in ("batch", "bucket", "group_by", "aggregate"))


def sharded(
    node: Node[T],
    tail: Tail = "pad",
    *,
    rank: int | None = None,
    world_size: int | None = None,
    group: Any = None,
) -> Node[T]:
    """Return `node` if it is sharded, or else a copy that is, as early as that is right.

    The shard follows the order operations on indexed data, and comes before maps, filters and
    batches. So batch sizes, and counts of batches in `take` and `epoch_length`, are per rank.
    """
    if is_sharded(node):
        return node

    def place(graph: Operation[Any], tail: Tail) -> Operation[Any]:
        if not _comes_after_shard(graph, tail):
            return shard(graph, rank, world_size, group, tail)
        if graph._expands:  # Padding would repeat whole files, and not even the lengths out.
            tail = "exact"
        return graph._over(*(place(each, tail) for each in graph.inputs))

    return place(node._as_operation(), tail)


def _comes_after_shard(graph: Operation[Any], tail: Tail) -> bool:
    if tail == "mask":  # The lengths must stay equal, and the padding known.
        return (
            graph._divisible
            and graph._keeps_positions
            and not graph._count_varies
            and graph._kind != "shuffle"
        )
    if graph._kind == "bucket":  # Over bare metadata, whole batches are dealt, in equal numbers.
        return any(isinstance(each, Staged) or each._streams_files for each in graph._walk())
    if graph._kind in ("take", "epoch_length"):
        return batch_depth(graph) > 0 and any(each._batch_sizes() for each in graph._walk())
    return graph._divisible and (not graph._indexed or graph._keeps_positions)
