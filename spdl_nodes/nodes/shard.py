"""`shard`: this rank's part of a graph."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from spdl_nodes.engine.chunk import Chunk, Cursor, Lazy
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import one_of, whole_number
from spdl_nodes.engine.indices import Indices, is_endless
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import Ints
from spdl_nodes.nodes.batch import batches
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Mapping, Operation, Rearranging, label
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)


class Shard(Rearranging[T]):
    _kind = "shard"
    _repeats = True

    def __init__(
        self, node: Node[T], rank: int | None, world_size: int | None, group: Any, tail: str
    ) -> None:
        super().__init__(node)
        one_of("tail", tail, ("pad", "drop", "exact"))
        if self._kinds["shard"] > 1:
            raise ValueError(
                "the input is sharded already, and a second .shard() would lose most of the data; "
                "keep one of them"
            )
        if (rank is None) != (world_size is None) or (rank is not None and group is not None):
            raise ValueError("shard takes rank= and world_size= together, or group=, or none")
        self._given = None
        if rank is not None:
            self._given = whole_number("rank", rank), whole_number("world_size", world_size, 1)
            if self._given[0] >= self._given[1]:
                raise ValueError(f"rank must be below world_size={world_size}, got {rank}")
        self._group, self._tail = group, tail
        self._bound: tuple[int, int] | None = None

    def _placement(self) -> tuple[int, int]:
        return self._bound or self._given or _find_placement(self._group)

    def _bind(self, run: Run) -> None:
        super()._bind(run)
        self._bound = self._placement()

    def _is_current(self) -> bool:
        now = self._given or _find_placement(self._group)
        return now == self._bound and super()._is_current()

    def _label(self) -> str:
        return f"shard(tail={self._tail!r})"

    def _tie(self) -> Tie:
        return Tie.NOTHING if self._indexed else Tie.RANK

    def _share(self, total: int) -> int:
        rank, world_size = self._placement()
        spare = {"pad": world_size - 1, "drop": 0, "exact": world_size - 1 - rank}[self._tail]
        return (total + spare) // world_size

    def _length(self) -> int | None:
        length = self.input._length()
        return length if length is None or is_endless(length) else self._share(length)

    def _mapping(self, epoch: Epoch) -> Mapping:
        return partial(_strided, self.input._size(), *self._placement())

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        rank, world_size = self._placement()
        total = self.input._length()
        if total and not self._share(total) and self._tail == "drop":
            raise ValueError(
                f"shard leaves every rank empty: there are {total} items for {world_size} ranks. "
                "Use fewer ranks, or tail='pad'."
            )
        if indices is not None or not self._indexed:
            return super()._stream(epoch, cursor, indices)
        # The cursor counts what all ranks have taken, so that any world size can go on from it.
        total, start = self.input._size(), cursor.get("index", 0)
        left = max(total - start, 0)
        stop = start + self._share(left) * world_size
        positions = Indices(range(start + rank, stop, world_size))
        chunks = self.input._stream(epoch, cursor, Indices(positions, partial(_wrapped, total)))
        chunks = label(chunks, positions, range(1), range(start + world_size, stop + 1, world_size))
        if self._tail != "exact" or stop >= total:
            return chunks
        # This rank is one item short. Only a state that it saved itself, at its end, rolls over.
        if stop == start and cursor.get(self._key) != [rank, world_size]:
            epoch.others_go_on.append(True)
        return (_signed(chunk, self._key, stop, [rank, world_size]) for chunk in chunks)

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        chunks = self.input._stream(epoch.in_order(), cursor, None)
        return self._deal(batches(chunks, self._placement()[1], self._tail == "drop"))

    def _deal(self, rounds: Iterator[Chunk]) -> Iterator[Chunk]:
        rank = self._placement()[0]
        for chunk in rounds:
            if self._tail == "exact" and len(chunk.items[-1]) <= rank:
                chunk = chunk[:-1]
            if chunk:  # A short last round is padded with its own items.
                items = [each[rank % len(each)] for each in chunk.items]
                positions = [each[rank % len(each)] for each in chunk.positions]
                yield Chunk(items, positions, chunk.cursors)


def unsharded(node: Operation[Any]) -> Operation[Any]:
    """For `Operation._rebuilt`: make a shard give all of its input."""
    if isinstance(node, Shard):
        node._given, node._bound, node._group = (0, 1), None, None
    return node


def pinned(node: Operation[Any]) -> Operation[Any]:
    """For `Operation._rebuilt`: fix a shard's rank, for a process that cannot find it."""
    if isinstance(node, Shard):
        node._given, node._group = node._placement(), None
    return node


def _find_placement(group: Any) -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        if (rank := dist.get_rank(group)) < 0:
            raise ValueError("shard was given a group that this process is not a member of")
        return rank, dist.get_world_size(group)
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return 0, 1
    given = os.environ["RANK"], os.environ["WORLD_SIZE"]
    if not all(map(str.isdecimal, given)) or int(given[0]) >= int(given[1]):
        raise ValueError(
            f"the environment has RANK={given[0]!r} and WORLD_SIZE={given[1]!r}, which is no rank "
            "of a job; correct or unset them, or give shard rank= and world_size="
        )
    return int(given[0]), int(given[1])


def _signed(chunk: Chunk, key: str, stop: int, placement: list[int]) -> Chunk:
    def sign(cursor: Cursor) -> Cursor:
        return {**cursor, key: placement} if cursor["index"] == stop else cursor

    return Chunk(chunk.items, chunk.positions, Lazy(sign, chunk.cursors))


def _strided(total: int, rank: int, world_size: int, passes: Ints, places: Ints) -> Ints:
    return passes * total + (places * world_size + rank) % total


def _wrapped(total: int, positions: Ints) -> Ints:
    return positions % total
