"""`shard`: this rank's part of a graph."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np

from spdl_nodes.engine.chunk import Chunk, Cursor, Lazy
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import one_of, whole_number
from spdl_nodes.engine.indices import Indices, is_endless
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import Ints
from spdl_nodes.nodes.batch import batches
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.ranks import ALONE, find_placement
from spdl_nodes.nodes.rearranging import IndexMap, Rearranging, taken_counts, with_positions
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)
Tail = Literal["pad", "drop", "exact", "mask"]


def shard(
    node: Node[T], rank: int | None, world_size: int | None, group: Any, tail: Tail
) -> Operation[T]:
    """Shard the files that `node` streams, if it streams files, and else its items."""
    by_items = Shard(node, rank, world_size, group, tail)

    def by_files(files: Operation[Any]) -> Operation[Any]:
        dealt = Shard(files, rank, world_size, group, "exact")
        dealt._for_training, dealt._asked_tail = by_items._for_training, tail
        return dealt

    # Only by reading all items can the ranks know how much padding to mark.
    rewritten = None if tail == "mask" else by_items.input._on_files(by_files, lambda _: True)
    return rewritten or by_items


class Shard(Rearranging[T]):
    _kind = "shard"
    _repeats = _splits = True

    def __init__(
        self, node: Node[T], rank: int | None, world_size: int | None, group: Any, tail: str
    ) -> None:
        super().__init__(node)
        one_of("tail", tail, ("pad", "drop", "exact", "mask"))
        if self.input._is_sharded():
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
        #: For a reader of tables, which evens its rows out though its row groups are dealt whole.
        self._asked_tail = tail
        self._shown_tail: str | None = None
        self._bound: tuple[int, int] | None = None
        #: The tail asks for equal steps, so a rank without any is a mistake.
        self._for_training = tail in ("pad", "drop")
        self._kinds["mask"] += tail == "mask"
        #: Whether it deals to all of a trainer's data ranks. If not, they may have other data.
        self._spans_job: bool | None = None

    def _placement(self) -> tuple[int, int]:
        return self._bound or self._given or find_placement(self._group)

    def _bind(self, run: Run) -> None:
        super()._bind(run)
        self._bound = self._placement()

    def _is_current(self) -> bool:
        now = self._given or find_placement(self._group)
        return now == self._bound and super()._is_current()

    def _label(self) -> str:
        return f"shard(tail={self._shown_tail or self._tail!r})"

    def _tie(self) -> Tie:
        return Tie.NOTHING if self._indexed else Tie.RANK

    def _carries_mask(self) -> bool:
        return True  # It is refused for another reason.

    def _is_even(self) -> bool:
        return (self._tail != "exact" and self._spans_job is not False) or self._is_endless()

    def _share(self, total: int) -> int:
        rank, world_size = self._placement()
        spare = {"drop": 0, "exact": world_size - 1 - rank}.get(self._tail, world_size - 1)
        return (total + spare) // world_size

    def _length(self) -> int | None:
        length = self.input._length()
        return length if length is None or is_endless(length) else self._share(length)

    def _mapping(self, epoch: Epoch) -> IndexMap:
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
        done = cursor.get(f"{self._key}.done")
        undone = partial(_undone, [np.array(layer) for layer in done]) if done else None
        positions = Indices(range(start + rank, stop, world_size), undone)
        chunks = self.input._stream(epoch, cursor, Indices(positions, partial(_wrapped, total)))
        if done:
            chunks = map(
                partial(self._with_gaps, done), with_positions(chunks, positions, range(1), None)
            )
        else:
            saved = range(start + world_size, stop + 1, world_size)
            chunks = with_positions(chunks, positions, range(1), saved)
        if self._tail == "mask":
            chunks = map(partial(_masked, total), chunks)
        if self._tail != "exact" or stop >= total:
            return chunks
        # This rank is one item short. Only a state that it saved itself, at its end, rolls over.
        if stop == start and cursor.get(self._key) != [rank, world_size]:
            epoch.others_go_on.append(True)
        return (_signed(chunk, self._key, stop, [rank, world_size]) for chunk in chunks)

    def _with_gaps(self, done: list[list[int]], chunk: Chunk) -> Chunk:
        rank, world_size = self._placement()
        chunk = chunk.saving("index", (chunk.positions + world_size - rank).tolist())
        ahead = [layer for layer in done if max(layer) > chunk.positions[0]] if chunk else None
        return chunk.saving(f"{self._key}.done", [ahead] * len(chunk)) if ahead else chunk

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        chunks = self.input._stream(epoch.in_order(), cursor, None)
        # Only the count tells which rank is furthest behind. A state may be from before it.
        dealt = cursor.get(f"{self._key}.dealt", None if self._owns_part_of(cursor) else 0)
        return self._deal(batches(chunks, self._placement()[1], self._tail == "drop"), dealt)

    def _owns_part_of(self, cursor: Cursor) -> bool:
        return "index" in cursor or any(node._key in cursor for node in self.input._walk())

    def _deal(self, rounds: Iterator[Chunk], dealt: int | None) -> Iterator[Chunk]:
        rank = self._placement()[0]
        for chunk in rounds:
            if dealt is not None:
                counts = [dealt := dealt + len(each) for each in chunk.items]
                chunk = chunk.saving(f"{self._key}.dealt", counts)
            if self._tail == "exact" and len(chunk.items[-1]) <= rank:
                chunk = chunk[:-1]
            if chunk:  # A short last round is padded with its own items.
                items = [each[rank % len(each)] for each in chunk.items]
                positions = [each[rank % len(each)] for each in chunk.positions]
                if self._tail == "mask" and len(chunk.items[-1]) <= rank:
                    positions[-1] = _as_padding(positions[-1])
                yield Chunk(items, positions, chunk.cursors)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        self._check_same_ranks(handover)
        if not self._indexed:
            return self._deal_anew(handover, cursors)
        total, old = self.input._size(), len(cursors)
        nexts = [count + rank for rank, count in enumerate(taken_counts(cursors))]
        layers = {
            tuple(layer) for each in saved_under(f"{self._key}.done", cursors) for layer in each
        }
        if handover.identity.tie is Tie.NOTHING or handover.remixes(self):
            return self._from_frontier(handover, cursors, nexts, bool(layers))
        # Entry i of a layer is the first place that was not taken, of those equal to i modulo
        # the layer's length.
        shift = max(saved_under("index", cursors), default=0)
        layers.add(tuple(min(nexts[(i - shift) % old], total) for i in range(old)))
        start = min(*nexts, total) // handover.identity.world_size * handover.identity.world_size
        done = [list(layer) for layer in sorted(layers) if max(layer) > start]
        return {"index": start, f"{self._key}.done": done}

    def _from_frontier(
        self, handover: Handover, cursors: Cursors, nexts: list[int], had_gaps: bool
    ) -> Cursor:
        """Go on from one global cursor: the first place that some rank had not taken."""
        if handover.remixes(self) and handover.is_partial:
            advice = "All ranks must change the mix at one place, so load all their states. "
            handover.refuse(self, advice)
        frontier, old = min(nexts), len(cursors)
        last, total = nexts.index(frontier), self.input._size()
        behind = cursors[last] or {}
        for rank, place in enumerate(nexts):
            beyond = range(frontier + (rank - last) % old, min(place, total), old)
            handover.repeats(len(beyond), self)
        if had_gaps:
            handover.cannot_count("the run had not yet caught up with an earlier change of ranks")
        kept = {key: value for key, value in behind.items() if not key.endswith(".failures")}
        return self.input._hand_over(handover, [{**kept, "index": frontier}])

    def _deal_anew(self, handover: Handover, cursors: Cursors) -> Cursor:
        key = f"{self._key}.dealt"
        going = [cursor for cursor in cursors if cursor is not None]
        behind = min(going, key=lambda cursor: cursor.get(key, 0), default={})
        dealt = behind.get(key, 0)
        handover.repeats(sum((each.get(key, 0) - dealt) // len(cursors) for each in going), self)
        uncounted = any(key not in each and self._owns_part_of(each) for each in going)
        if uncounted or len(going) < len(cursors):
            handover.cannot_count("it is not known how far some ranks had read the stream")
        return {**self.input._hand_over(handover, [behind if dealt else {}]), key: dealt}

    def _rescaled(self, handover: Handover, counts: list[int]) -> int:
        self._check_same_ranks(handover)
        total, old, new = self.input._size(), len(counts), handover.identity.world_size
        nexts = [count * old + rank for rank, count in enumerate(counts)]
        if min(nexts) >= total:
            return self._size()
        taken = sum(len(range(rank, min(n, total), old)) for rank, n in enumerate(nexts))
        handover.repeats(taken - min(nexts) // new * new, self)
        return min(nexts) // new

    def _check_same_ranks(self, handover: Handover) -> None:
        if self._placement() != (handover.identity.rank, handover.identity.world_size):
            handover.refuse(self, "Its input was split by other means. ")

    def _positions_hold(self, handover: Handover) -> bool:
        return not handover.remixes(self)

    def _may_give(self, position: int) -> bool:
        rank, world_size = self._placement()
        return not self._indexed or position % world_size == rank


def on_rank(node: Operation[T], placement: tuple[int, int]) -> Operation[T]:
    """Return the graph as another rank has it."""
    return node._rebuilt(partial(_placed, placement))


def _placed(placement: tuple[int, int], node: Operation[Any]) -> Operation[Any]:
    if isinstance(node, Shard):
        node._given, node._bound, node._group = placement, None, None
    return node


#: For `Operation._rebuilt`: make a shard give all of its input.
unsharded = partial(_placed, ALONE)


def pinned(node: Operation[Any]) -> Operation[Any]:
    """For `Operation._rebuilt`: fix a shard's rank, for a process that cannot find it."""
    if isinstance(node, Shard):
        node._given = node._placement()
    node._group = None
    return node


def rescaled_passes(node: Operation[Any], handover: Handover, counts: list[int]) -> int:
    """Like `node._rescaled`, for counts that may go on into later passes."""
    old = len(counts)
    sizes = [max(on_rank(node, (rank, old))._size(), 1) for rank in range(old)]
    first = min(count // size for count, size in zip(counts, sizes, strict=True))
    within = [min(count - first * size, size) for count, size in zip(counts, sizes, strict=True)]
    handover.repeats(sum(counts) - first * sum(sizes) - sum(within), node)
    return first * node._size() + node._rescaled(handover, within)


def _undone(layers: list[Ints], places: Ints) -> Ints:
    for layer in layers:
        places = places[places >= layer[places % len(layer)]]
    return places


def _masked(total: int, chunk: Chunk) -> Chunk:
    places = chunk.positions
    return Chunk(chunk.items, np.where(places < total, places, ~places), chunk.cursors)


def _as_padding(position: Any) -> Any:
    if isinstance(position, int | np.integer):
        return ~int(position)
    return [_as_padding(member) for member in position]


def _signed(chunk: Chunk, key: str, stop: int, placement: list[int]) -> Chunk:
    def sign(cursor: Cursor) -> Cursor:
        return {**cursor, key: placement} if cursor["index"] == stop else cursor

    return Chunk(chunk.items, chunk.positions, Lazy(sign, chunk.cursors))


def _strided(total: int, rank: int, world_size: int, passes: Ints, places: Ints) -> Ints:
    return passes * total + (places * world_size + rank) % total


def _wrapped(total: int, positions: Ints) -> Ints:
    return positions % total
