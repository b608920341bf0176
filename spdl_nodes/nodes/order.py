"""Operations that choose and permute: `shuffle`, `select`, `sample` and `split`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from hashlib import blake2b
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.engine.chunk import Chunk, Cursor, Lazy
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.engine.seeds import Ints, hashes, make_key, permute, position_array, uniform
from spdl_nodes.nodes.batch import batches
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.mistakes import check_choice, reordering, warn
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import checked_seed
from spdl_nodes.nodes.quasi_random import QuasiRandom
from spdl_nodes.nodes.rearranging import IndexMap, Rearranging

T = TypeVar("T", covariant=True)

_BUFFER_AFTER_FILES = 1000


def shuffle(
    node: Node[T], seed: int, buffer: int | None, window: int | None, salt: str | None
) -> Node[T]:
    """Shuffle the items, and before that the files, if `node` streams files."""
    if window is not None:
        if buffer is not None:
            raise ValueError("shuffle takes buffer= for a stream or window= for an index, not both")
        return QuasiRandom(node, seed, window, salt)
    graph = node._as_operation()
    rewritten = graph._on_files(
        lambda files: Shuffle(files, seed, None, salt), lambda each: len(each.inputs) == 1
    )
    if rewritten is not None and buffer is None:
        if _mixes_rows(rewritten):
            return rewritten
        buffer = _BUFFER_AFTER_FILES
    return Shuffle(rewritten or graph, seed, buffer, salt)


def _mixes_rows(graph: Any) -> bool:
    """Whether the items come from a reader of tables, which shuffles its rows as its files."""
    if getattr(graph, "_shuffles_with_files", False):
        return True
    return len(graph.inputs) == 1 and not graph._expands and _mixes_rows(graph.input)


class Shuffle(Rearranging[T]):
    _kind = "shuffle"
    _draws = _divisible = True

    def __init__(self, node: Node[T], seed: int, buffer: int | None, salt: str | None) -> None:
        super().__init__(node)
        self._seed, self._salt = checked_seed(seed), salt
        self._buffer = None if buffer is None else whole_number("buffer", buffer, least=1)
        if self._buffer is None:
            self._require_indexed("pass buffer= to shuffle the stream in blocks of that many items")
            if self.input._is_endless():
                raise ValueError("shuffle cannot permute an endless input; put it before .repeat()")
        elif self._indexed and self.input._is_endless():
            self._indexed = False
        self._replays = self._keeps_positions = not self._indexed

    def _arguments(self) -> dict[str, Any]:
        return {**self._seed_arguments(), **({} if self._indexed else {"buffer": self._buffer})}

    def _mapping(self, epoch: Epoch) -> IndexMap:
        key = self._random_key(epoch)
        return partial(_shuffled, key, self._size())

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        assert self._buffer is not None
        blocks = batches(self.input._stream(epoch.in_order(), cursor, None), self._buffer)
        return self._shuffle_blocks(blocks, self._random_key(epoch), cursor)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        if self._indexed:
            return super()._take_over(handover, cursors)
        saved = list(saved_under(self._key, cursors))
        handover.repeats(sum(offset for _, offset in saved), self)
        number = max((number + 1 for number, _ in saved), default=0)
        return {**self.input._hand_over(handover, cursors), self._key: [number, 0]}

    def _shuffle_blocks(self, blocks: Iterator[Chunk], key: int, before: Cursor) -> Iterator[Chunk]:
        number, offset = before.get(self._key, (0, 0))
        for chunk in blocks:
            for items, positions, after in zip(
                chunk.items, chunk.positions, chunk.cursors, strict=True
            ):
                size = len(items)
                order = np.argsort(hashes(make_key(key, number), np.arange(size)), kind="stable")
                cursor_at = partial(_block_cursor, self._key, number, size, before, after)
                block = Chunk(items, positions, ()).pick(order.tolist()[offset:])
                if block:
                    block.cursors = Lazy(cursor_at, range(offset + 1, size + 1))
                    yield block
                number, offset, before = number + 1, 0, after


def _shuffled(key: int, length: int, passes: Ints, places: Ints) -> Ints:
    return passes * length + permute(key, length, passes, places)


def _block_cursor(
    key: str, number: int, size: int, before: Cursor, after: Cursor, taken: int
) -> Cursor:
    return {**after, key: [number + 1, 0]} if taken == size else {**before, key: [number, taken]}


class Select(Rearranging[T]):
    _kind = "select"

    def __init__(self, node: Node[T], indices: Any) -> None:
        super().__init__(node)
        self._require_indexed("use .filter()")
        check_choice(self._kind, self.input)
        size = self.input._size()
        self._chosen: range | Ints
        if isinstance(indices, range) and (not indices or min(indices[0], indices[-1]) >= 0):
            self._chosen, ends = indices, [*indices[:1], *indices[-1:]]
            self._digest = f"{indices.start}:{indices.stop}:{indices.step}"
        else:
            array = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
            if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
                raise TypeError(
                    f"select takes a sequence of whole numbers, got {describe(indices)}; "
                    "for a mask, pass numpy.flatnonzero(mask)"
                )
            ends = [int(array.min()), int(array.max())] if array.size else []
            self._chosen = np.where(array < 0, array.astype(np.int64) + size, array).astype("<i8")
            self._digest = _digest(self._chosen)
        if outside := [index for index in ends if not -size <= index < size]:
            raise IndexError(f"select was given index {outside[0]}, but there are {size} items")

    def _length(self) -> int:
        return len(self._chosen)

    def _arguments(self) -> dict[str, Any]:
        return {"indices": self._digest}

    def _mapping(self, epoch: Epoch) -> IndexMap:
        return partial(_selected, self._chosen, self.input._size())


def _selected(chosen: range | Ints, length: int, passes: Ints, places: Ints) -> Ints:
    if isinstance(chosen, range):
        return passes * length + chosen.start + places * chosen.step
    return passes * length + chosen[places]


def _digest(array: NDArray[Any]) -> str:
    return f"{len(array)} with digest {blake2b(array.tobytes(), digest_size=8).hexdigest()}"


def checked_weights(weights: Any, count: int, of: str) -> NDArray[np.float64]:
    array = np.array(weights.tolist() if hasattr(weights, "tolist") else weights, "<f8")
    if array.shape != (count,):
        raise ValueError(
            f"weights needs one number for each of the {count} {of}, got {array.shape}"
        )
    if not (np.isfinite(array).all() and (array >= 0).all() and array.any()):
        raise ValueError(
            f"weights must be finite, 0 or more, and not all 0, got {describe(weights)}"
        )
    return array


class Sample(Rearranging[T]):
    _kind = "sample"
    _draws = True

    def __init__(
        self, node: Node[T], n: int, weights: Any, replacement: bool, seed: int, salt: str | None
    ) -> None:
        super().__init__(node)
        self._require_indexed("use .filter()")
        self._count, self._replacement = whole_number("n", n), bool(replacement)
        self._seed, self._salt = checked_seed(seed), salt
        available = self.input._size()
        self._weights = self._cumulative = self._digest = None
        if weights is not None:
            if moved := reordering(self.input):
                warn(
                    f"sample comes after {moved._label()}, so its weights fall on other "
                    "items in each epoch. Leave that out: sample draws in a random order itself."
                )
            self._weights = checked_weights(weights, available, "items")
            self._cumulative, self._digest = np.cumsum(self._weights), _digest(self._weights)
            available = int(np.count_nonzero(self._weights))
        if self._count > available and not (replacement and available):
            raise ValueError(f"sample cannot draw {n} items from {available}; ask for fewer")

    def _length(self) -> int:
        return self._count

    def _arguments(self) -> dict[str, Any]:
        drawn = {"n": self._count, "weights": self._digest, "replacement": self._replacement}
        return {**drawn, **self._seed_arguments()}

    def _mapping(self, epoch: Epoch) -> IndexMap:
        key, size = self._random_key(epoch), self.input._size()
        if self._replacement:
            return partial(_drawn, key, size, self._cumulative)
        if self._weights is None:
            return partial(_shuffled, key, size)
        return _Race(key, self._weights)


def _drawn(key: int, size: int, cumulative: Any, passes: Ints, places: Ints) -> Ints:
    draws = uniform(hashes(key, passes), places)
    if cumulative is None:
        return passes * size + (draws * size).astype(np.int64)
    chosen: Ints = np.searchsorted(cumulative, draws * cumulative[-1], side="right")
    return passes * size + chosen


class _Race:
    """Weighted draws without replacement: items in the order of their exponential clocks."""

    def __init__(self, key: int, weights: NDArray[np.float64]) -> None:
        self._key, self._weights = key, weights
        self._latest: tuple[int, Ints] = (-1, np.empty(0, np.int64))

    def __call__(self, passes: Ints, places: Ints) -> Ints:
        result = passes * len(self._weights)
        for number in np.unique(passes).tolist():
            latest = self._latest
            if latest[0] != number:
                draws = uniform(make_key(self._key, number), np.arange(len(self._weights)))
                with np.errstate(divide="ignore", invalid="ignore"):
                    clocks = -np.log1p(-draws) / self._weights
                latest = self._latest = (number, np.argsort(clocks, kind="stable"))
            result[passes == number] += latest[1][places[passes == number]]
        return result


class Split(Rearranging[T]):
    """The share of the items from `low` to `high`, in an order that no epoch changes."""

    _kind = "split"

    def __init__(self, node: Node[T], low: float, high: float, seed: int) -> None:
        super().__init__(node)
        self._require_steady("the parts would share items")
        for other in self.input._walk():
            if other._repeats:
                raise ValueError(
                    f"split comes after {other._label()}, which can give an item twice, so the "
                    "parts would share items. Put .split() before it."
                )
            if other._kind in ("interleave", "apply") or (
                other._kind == "source" and not other._indexed
            ):
                raise TypeError(
                    f"split cannot know that {other._label()} keeps its order from epoch to epoch. "
                    "Split an indexed node before it, or .filter() on a hash of each item's id."
                )
        self._low, self._high, self._seed = low, high, checked_seed(seed)

    @staticmethod
    def bounds(fractions: Sequence[float]) -> list[tuple[float, float]]:
        if not isinstance(fractions, Iterable):
            raise TypeError(f"split takes each part's share, like [0.8, 0.2], got {fractions!r}")
        if not all(share >= 0 for share in fractions) or not math.isclose(sum(fractions), 1):
            raise ValueError(f"fractions must be 0 or more and add up to 1, got {fractions}")
        edges = [round(float(edge), 12) for edge in accumulate(fractions[:-1])]
        return list(pairwise([0.0, *edges, 1.0]))

    def _span(self) -> range:
        size = self.input._size()
        return range(round(self._low * size), round(self._high * size))

    def _length(self) -> int | None:
        return len(self._span()) if self._indexed else None

    def _arguments(self) -> dict[str, Any]:
        return {"share": (self._low, self._high), "seed": self._seed}

    def _mapping(self, epoch: Epoch) -> IndexMap:
        key = make_key(self._seed, self._key)
        return partial(_part, key, self.input._size(), self._span().start)

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        return self._keep_share(self.input._stream(epoch.in_order(), cursor, None))

    def _keep_share(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            draws = uniform(make_key(self._seed, self._key), position_array(chunk.positions))
            if kept := np.flatnonzero((self._low <= draws) & (draws < self._high)).tolist():
                yield chunk.pick(kept)


def _part(key: int, length: int, start: int, passes: Ints, places: Ints) -> Ints:
    return passes * length + permute(key, length, np.zeros_like(passes), start + places)
