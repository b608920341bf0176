"""A user's graph, made into one rank's graph for training or for evaluation."""

import copy
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from spdl_nodes.dataloader.loader import DataLoader
from spdl_nodes.nodes.auto_shard import has_equal_lengths, is_synced, sharded
from spdl_nodes.nodes.batch import Batch
from spdl_nodes.nodes.grouping import BatchBy
from spdl_nodes.nodes.job_checks import require_same_inputs, shared_inputs
from spdl_nodes.nodes.length import Skip
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.ranks import ALONE, data_group, has_process_group
from spdl_nodes.nodes.shard import Shard, Tail
from spdl_nodes.nodes.sync import SyncRanks

#: The rank and world size among the ranks that read different data.
Placement = tuple[int, int]


def graph_of(given: object) -> Node[Any] | None:
    graph = given._node if isinstance(given, DataLoader) else given
    return graph if isinstance(graph, Node) else None


def placed(node: Node[Any], placement: Placement, tail: Tail = "pad") -> Node[Any]:
    """Return a copy that is sharded once. A bare `.shard()` gets `placement` and `tail` too."""

    def complete(each: Operation[Any]) -> Operation[Any]:
        if isinstance(each, Shard):
            if each._given is None and each._group is None:
                each._given = placement
            if each._tail == "pad":
                each._tail = tail
            each._for_training &= tail == "pad"
        return each

    def note_span(each: Operation[Any]) -> Operation[Any]:
        if isinstance(each, Shard) and each._group is None and placement[1] > 1:
            each._spans_job = each._placement()[1] == placement[1]
        return each

    rank, world_size = placement
    graph = sharded(node._as_operation()._rebuilt(complete), tail, rank=rank, world_size=world_size)
    return graph._as_operation()._rebuilt(note_span)


def has_own_data(node: Node[Any]) -> bool:
    """Whether a placed graph says nothing of other ranks' lengths, as after `.shard(0, 1)`."""
    return any(each._spans_job is False for each in shards(node))


def compare_ranks(node: Node[Any]) -> tuple[int | None, int | None]:
    """Raise unless all ranks shard the same input. Return the longest and the shortest length,
    if all are known. Every rank must call it."""
    graph = node._as_operation()
    group = data_group(graph)
    if not has_process_group() or (world_size := dist.get_world_size(group)) == 1:
        return length(node), length(node)
    gathered: list[Any] = [None] * world_size
    dist.all_gather_object(gathered, (shared_inputs(graph, world_size), length(node)), group)
    require_same_inputs([inputs for inputs, _ in gathered])
    lengths = [count for _, count in gathered]
    return (None, None) if None in lengths else (max(lengths), min(lengths))


def agree_on_steps(node: Node[Any]) -> None:
    """Compare the ranks' training graphs, so that `steps` is known for their own data too."""
    _, shortest = compare_ranks(node)
    for each in _syncs(node):
        each._agreed_length = shortest


def _syncs(node: Any) -> list[SyncRanks[Any]]:
    """Return the graph's own nodes, of which `_as_operation` would copy the root."""
    return [each for each in node._walk() if isinstance(each, SyncRanks)]


def for_training(node: Node[Any], placement: Placement) -> Node[Any]:
    """Return a graph that takes as many steps as those of the other ranks."""
    node = placed(node, placement)
    return node if placement[1] == 1 or has_equal_lengths(node) else node.sync_ranks()


def for_evaluation(node: Node[Any], placement: Placement, tail: Tail = "exact") -> Node[Any]:
    """Return a graph that no rank ends early: `sync_ranks` would drop the longer ranks' samples."""

    def unsync(each: Operation[Any]) -> Operation[Any]:
        return each.input if isinstance(each, SyncRanks) else _forgetting("sync_ranks", each)

    graph = placed(node._as_operation()._rebuilt(unsync), placement, tail)._as_operation()
    if any(_drops_last(each) and (each._placement() or ALONE)[1] > 1 for each in graph._walk()):
        warnings.warn(
            "this evaluation graph has drop_last=True, so each rank leaves out its own last "
            "samples, and the result depends on the number of ranks. Remove it to score them all.",
            UserWarning,
            stacklevel=2,
        )
    return graph


def _drops_last(node: Operation[Any]) -> bool:
    return (
        node._drop_last
        if isinstance(node, Batch)
        else isinstance(node, BatchBy) and node._drop_short
    )


def unmasked(node: Node[Any]) -> Node[Any]:
    """Return a copy with a plain `.shard()` for `tail="mask"`, so that it gives bare items."""

    def unmask(each: Operation[Any]) -> Operation[Any]:
        if isinstance(each, Shard) and each._tail == "mask":
            each._tail = "pad"
        return _forgetting("mask", each)

    return node._as_operation()._rebuilt(unmask)


def _forgetting(kind: str, node: Operation[Any]) -> Operation[Any]:
    node._kinds = node._kinds - Counter({kind: node._kinds[kind]})
    return node


def shards(node: Node[Any]) -> list[Shard[Any]]:
    return [each for each in node._as_operation()._walk() if isinstance(each, Shard)]


def length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def steps(loader: Any) -> int | None:
    """Return the length of an epoch, which for synced ranks is the shortest one's."""
    synced = isinstance(loader, Node) and is_synced(loader)
    if synced and has_own_data(loader):
        return _syncs(loader)[0]._agreed_length
    return length_on(loader, -1) if synced else length(loader)


def steps_or_raise(node: Node[Any]) -> int:
    """For `__len__`, which tells of an unknown length by the graph's `TypeError`."""
    if (count := steps(node)) is not None:
        return count
    len(node)
    raise TypeError("this graph has no len(), because its length depends on other ranks' data")


def length_on(node: Node[Any], rank: int) -> int | None:
    """Return another rank's length. No rank's is above that of rank 0, or below that of -1."""

    def move(each: Operation[Any]) -> Operation[Any]:
        if isinstance(each, Shard):
            world_size = each._placement()[1]
            each._given = rank % world_size, world_size
        return each

    return length(node._as_operation()._rebuilt(move))


def steps_left(node: Node[Any]) -> int | None:
    """Return what is left of a sized graph's epoch, if one global cursor is all of its place."""
    cursor = node._driver.place().cursor
    if cursor.keys() != {"index"} or len(shards(node)) != 1 or has_own_data(node):
        return None

    def shorten(each: Operation[Any]) -> Operation[Any]:
        if isinstance(each, Shard):
            each.inputs = (Skip(each.input, cursor["index"]),)
        return each

    return steps(node._as_operation()._rebuilt(shorten))


def state_in_epoch(node: Node[Any], state: Mapping[str, Any], epoch: int) -> dict[str, Any]:
    """Return the state at the start of a later `epoch`, which as a rule suits any world size."""
    twin = copy.copy(node)
    twin.load_state_dict(state)
    twin.set_epoch(epoch)
    return twin.state_dict()
