"""`cache`: compute each item once."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import count as count_up
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from spdl_nodes.engine.chunk import Chunk, Cursor, Entry, Mark, chunked, entries, marked
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.notes import call_user
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import Ints
from spdl_nodes.nodes import cache_format
from spdl_nodes.nodes.cache_store import DiskStore, MemoryStore, Shelf
from spdl_nodes.nodes.frame_rows import FrameRows
from spdl_nodes.nodes.metering import timed
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.rearranging import Rearranging
from spdl_nodes.nodes.source import IndexedSource
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)

# The store is asked about this many indices at once, and the input for those that it lacks.
_LOOKUP = 1 << 16
_END = "end"
_PLAIN = (list, tuple, range, str, np.ndarray, torch.Tensor, TensorDataset, FrameRows)


class Cache(Rearranging[T]):
    _kind = "cache"

    def __init__(
        self, node: Node[T], path: str | os.PathLike[str] | None, key: Any, max_bytes: int | None
    ) -> None:
        super().__init__(node)
        self._require_steady("every later epoch would repeat the first")
        if not isinstance(key, str | int | None):
            raise TypeError(f"key names this version of the data, like 'v2', got {describe(key)}")
        if max_bytes is not None:
            max_bytes = whole_number("max_bytes", max_bytes)
        if self.input._is_endless():
            raise ValueError("cache cannot hold an endless input; put it before .repeat()")
        self._version = key
        self._store = MemoryStore(max_bytes) if path is None else DiskStore(path, max_bytes)
        # After a shard its cursor counts this rank's items, so a state must know that it is there.
        self._transparent = not (self._indexed and self._kinds["shard"])

    def _length(self) -> int | None:
        return self.input._length()

    def _label(self) -> str:
        return f"cache({self._store})"

    def _tie(self) -> Tie:
        return super()._tie() if self._kinds["shard"] else Tie.NOTHING

    def _carry(self, cursor: Cursor) -> Cursor:
        return {}

    def _bind(self, run: Run) -> None:
        nodes = [node for node in self.input._walk() if not node._transparent]
        described = [
            self._version,
            self._placement(),
            [node._fingerprint() for node in nodes],
            [node._label() for node in nodes if not node.inputs or node._batch_sizes()],
            [_glimpse(node._dataset) for node in nodes if isinstance(node, IndexedSource)],
        ]
        self._subject = blake2b(ascii(described).encode(), digest_size=12).hexdigest()
        owner = run.shared.setdefault((Cache, str(self._store), self._subject), id(self._store))
        if isinstance(self._store, DiskStore) and owner != id(self._store):
            raise ValueError(
                f"two caches in {self._store} have inputs of the same structure, and would mix "
                "their items up; give each its own key="
            )

    @timed
    def _gather(self, epoch: Epoch, cursor: Cursor, indices: Indices) -> Iterator[Chunk]:
        return chunked(self._look_up(epoch, cursor, indices))

    def _look_up(self, epoch: Epoch, cursor: Cursor, indices: Indices) -> Iterator[Entry]:
        size = self._size()
        mark: Mark = partial(_failure_counts, cursor)
        with closing(self._store.open(self._subject)) as shelf:
            for run in _runs(indices, min(size, _LOOKUP)):
                places = run % size
                held = shelf.holds(places)
                missing = places[~held]
                wanted = Indices(range(len(missing)), partial(np.take, missing))
                fresh = entries(self.input._open(epoch, mark(), wanted) if len(missing) else ())
                for place, is_held in zip(places.tolist(), held.tolist(), strict=True):
                    epoch.scope.check()
                    if is_held:
                        yield shelf.get(place), place, mark
                    else:
                        item, position, mark = next(fresh)
                        call_user(self._kind, position, partial(shelf.put, place), item)
                        yield item, place, mark

    @timed
    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        # Always its first epoch, so that an input that shuffles itself is the same cold or warm.
        epoch = replace(epoch, number=0, passes=())
        subject, count = cursor.get(self._key, (None, 0))
        if cursor and subject != self._subject:  # Its count is not of this cache's items.
            return self.input._open(epoch, cursor)
        return chunked(self._play(epoch.in_order(), cursor, count))

    def _play(self, epoch: Epoch, cursor: Cursor, start: int) -> Iterator[Entry]:
        """Give the stored start of the stream, and then go on from its last item's cursor."""
        with closing(self._store.open(self._subject)) as shelf:
            for count in count_up(start):
                epoch.scope.check()
                if not shelf.holds(np.array([count]))[0]:
                    break
                if isinstance(row := shelf.get(count), str):
                    return
                item, position, cursor = row
                yield item, position, marked(cursor.copy, self._key, [self._subject, count + 1])
            yield from self._record(shelf, entries(self.input._open(epoch, cursor)), count)

    def _record(self, shelf: Shelf, stream: Iterator[Entry], count: int) -> Iterator[Entry]:
        for item, position, mark in stream:
            store = partial(_put_row, shelf, count, _plain_position(position), mark)
            call_user(self._kind, position, store, item)
            count += 1
            yield item, position, marked(mark, self._key, [self._subject, count])
        shelf.put(count, _END)


def _glimpse(dataset: Any) -> bytes | None:
    """Return a few items of plain data, which tell most datasets of one length apart."""
    if isinstance(dataset, Subset):
        indices = blake2b(np.asarray(dataset.indices).tobytes()).digest()
        return indices + (_glimpse(dataset.dataset) or b"")
    if type(dataset) in _PLAIN and len(dataset):
        with suppress(TypeError):
            return cache_format.encode([dataset[place] for place in (0, len(dataset) // 2, -1)])
    return None


def _put_row(shelf: Shelf, count: int, position: Any, mark: Mark, item: Any) -> None:
    shelf.put(count, (item, position, mark()))


def _plain_position(position: Any) -> Any:
    if isinstance(position, int | np.integer):
        return int(position)
    return [_plain_position(member) for member in position]


def _failure_counts(cursor: Cursor) -> Cursor:
    return {key: value for key, value in cursor.items() if key.endswith(".failures")}


def _runs(indices: Indices, length: int) -> Iterator[Ints]:
    held: Ints = np.empty(0, np.int64)
    for block in indices:
        held = np.concatenate([held, block])
        while len(held) >= length:
            yield held[:length]
            held = held[length:]
    if len(held):
        yield held
