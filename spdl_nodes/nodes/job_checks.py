"""Mistakes of a job with several ranks that would otherwise pass in silence, or hang it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from spdl_nodes.engine.chunk import Chunk
from spdl_nodes.nodes.mistakes import warn
from spdl_nodes.nodes.ranks import find_placement, has_process_group

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation


def warn_of_mistakes(graph: Operation[Any]) -> bool:
    """Return whether there was one."""
    world_size = 1
    with suppress(ValueError):  # Only a graph that needs its rank minds a bad one.
        world_size = find_placement()[1]
    if world_size == 1:
        return False
    if not graph._is_sharded():
        warn(
            f"this graph has no .shard(), so each of the {world_size} ranks reads all of its "
            "items. Add .shard() after .shuffle(); or, if that is meant or each rank has its own "
            "data already, .shard(rank=0, world_size=1)."
        )
        return True
    synced = graph._kinds["sync_ranks"]
    if has_process_group() and _trains_on_ranks(graph) and not synced and not graph._is_even():
        warn(
            "the ranks may get different numbers of items from this graph, and then the longer "
            "ones wait for ever in their next collective. End it with .sync_ranks(); or, if "
            "they need not keep in step, use .shard(tail='exact')."
        )
        return True
    if synced and not graph._is_even() and any(map(_deals_same_files, graph._walk())):
        warn(
            "this graph gives each rank the same files in the same order every epoch, and the "
            "epoch ends when the first rank runs out. So unless all ranks' files hold equally "
            "many items, the same items are never trained on. Add .shuffle() before the shard."
        )
        return True
    return False


def _deals_same_files(node: Operation[Any]) -> bool:
    if not node._expands or node._kinds["shuffle"] or node._kinds["sample"]:
        return False
    return any(shard._placement()[1] > 1 for shard in _shards(node))


def shared_inputs(graph: Operation[Any], world_size: int) -> list[str]:
    """Return what must be equal on `world_size` ranks, for them to divide one list of items."""
    parts = []
    for shard in _shards(graph):
        size = shard._placement()[1]
        if size > 1 and (size == world_size if shard._spans_job is None else shard._spans_job):
            # With no filter to follow them, their draws cannot change which item is where.
            harmless = ("random_map", "fields") if shard._indexed else ()
            nodes = (node for node in shard.input._walk() if not node._transparent)
            parts += [node._fingerprint() for node in nodes if node._kind not in harmless]
    return parts


def require_same_inputs(inputs: Sequence[list[str]]) -> None:
    """`inputs` has each rank's `shared_inputs`."""
    for rank, parts in enumerate(inputs):
        for first, other in zip_longest(inputs[0], parts, fillvalue="nothing"):
            if first != other:
                raise RuntimeError(
                    "the ranks shard different inputs, so items would be lost and repeated: rank "
                    f"0 has {first} where rank {rank} has {other}. Before the shard, all ranks "
                    "need the same seeds and data of the same length. If each has its own data, "
                    "say so with .shard(rank=0, world_size=1)."
                )


def require_same_epoch(epochs: Sequence[int | None]) -> None:
    for rank, epoch in enumerate(epochs):
        if epoch != epochs[0]:
            raise RuntimeError(
                f"the ranks are in different epochs, so items are lost and repeated: rank 0 is in "
                f"{epochs[0]} and rank {rank} in {epoch}. Each loop takes the next epoch, also "
                "next(iter(node)) on one rank. Call set_epoch() before each epoch, or look at a "
                "copy.copy(node)."
            )


def require_enough_files(graph: Operation[Any]) -> None:
    """All ranks know this, so all raise."""
    for node in graph._walk() if graph._kinds["shard"] else ():
        for shard in _shards(node) if node._expands or node._streams_files else ():
            total, world_size = shard.input._length(), shard._identify().world_size
            if total and total < world_size:
                what = "files" if node._streams_files else f"items for {node._label()} to expand"
                raise ValueError(
                    f"shard has fewer {what} than ranks: {total} for {world_size}. Use fewer "
                    "ranks or split the data into more files"
                    + ("." if node._streams_files else f", or put .shard() after .{node._kind}().")
                )


def never_empty(chunks: Iterator[Chunk], graph: Operation[Any], synced: bool) -> Iterator[Chunk]:
    """Raise if a whole epoch has nothing for this rank to train on."""
    if not (synced or _trains_on_ranks(graph)):
        return chunks
    if any(shard.input._length() == 0 for shard in _shards(graph)):
        return chunks
    return _raising_if_empty(chunks, graph)


def _raising_if_empty(chunks: Iterator[Chunk], graph: Operation[Any]) -> Iterator[Chunk]:
    first = [next(filter(None, chunks), None)]  # In a list, so that this frame can let go of it.
    if first[0] is None:
        rank, world_size = graph._placement() or find_placement()
        raise ValueError(
            f"rank {rank} of {world_size} has nothing to train on: this graph leaves it empty.\n"
            f"{graph!r}\nUse fewer ranks, or smaller batches if the last is dropped. For "
            "evaluation, .shard(tail='exact') or 'mask' lets a rank have no items."
        )
    yield first.pop()  # type: ignore[misc]
    yield from chunks


def _shards(graph: Operation[Any]) -> list[Any]:
    return [node for node in graph._walk() if node._kind == "shard"]


def _trains_on_ranks(graph: Operation[Any]) -> bool:
    return any(shard._for_training and shard._placement()[1] > 1 for shard in _shards(graph))
