"""`source`: a node over a Python object."""

import inspect
import os
from collections.abc import (
    AsyncIterable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Set,
    Sized,
)
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import IterableDataset
from torchdata.nodes import BaseNode

from spdl_nodes.engine.chunk import Chunk, Cursor, Lazy, timed_runs
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import StateMismatch, describe
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.readers import OneAtATime, Read
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.stage import read_inline
from spdl_nodes.io._arrow import is_table
from spdl_nodes.nodes import hf_datasets, mistakes, samplers
from spdl_nodes.nodes.claim import Claim
from spdl_nodes.nodes.foreign import Foreign
from spdl_nodes.nodes.frame_rows import by_position
from spdl_nodes.nodes.metering import timed
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.ranks import find_placement
from spdl_nodes.nodes.rearranging import Rearranging
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)


def source(obj: Any, thread_safe: bool = True) -> Node[Any]:
    """Start a graph from `obj`.

    A sequence or map-style dataset is *indexed*: it shuffles globally and resumes by seeking, and
    `obj[i]` runs in the workers of the first stage that has any. `thread_safe=False` keeps those
    reads on one thread at a time.

    An iterable, an async iterable or a generator function is a *stream*: it is started again each
    epoch, and resumes by reading past the items already delivered. An iterator serves one epoch.
    A torchdata node resumes from its own state. Arrow tables, data frames and Hugging Face
    datasets give a dict for each row; see docs/tables.md.

    >>> list(source([1, 2, 3]).map(lambda x: x * 10))
    [10, 20, 30]
    """
    if isinstance(obj, Node):
        return obj._as_operation()
    if isinstance(obj, BaseNode):
        return Foreign(obj)
    hf_datasets.refuse_splits(obj)
    if is_table(obj) or hf_datasets.is_hf_dataset(obj):
        return TableRows(obj, thread_safe)
    if hf_datasets.is_hf_stream(obj):
        return HfStream(obj)
    if isinstance(obj, set | frozenset):  # Their order differs from one process to the next.
        try:
            obj = sorted(obj)
        except TypeError:
            raise TypeError("a set has no order to resume in; pass a list of its items") from None
    mistakes.check_source(obj)
    keyed = isinstance(obj, IterableDataset | Mapping | Set)
    if isinstance(obj, Sized) and hasattr(obj, "__getitem__") and not keyed:
        return IndexedSource(by_position(obj), thread_safe)
    if isinstance(obj, Iterable | AsyncIterable) or (callable(obj) and not inspect.isclass(obj)):
        return StreamSource(obj)
    raise TypeError(
        "source takes a sequence, a dataset with __getitem__ and __len__, an iterable, a generator "
        f"function or a torchdata node, got {describe(obj)}"
        + (f"; {mistakes.FOR_FILES}" if isinstance(obj, os.PathLike) else "")
    )


class IndexedSource(Rearranging[T]):
    _kind = "source"

    def __init__(self, dataset: Any, thread_safe: bool = True) -> None:
        super().__init__()
        self._dataset, self._thread_safe, self._indexed = dataset, thread_safe, True
        self._guarded = dataset if thread_safe else OneAtATime(dataset)

    def _length(self) -> int:
        return len(self._dataset)

    def _arguments(self) -> dict[str, Any]:
        return {"length": self._length()}

    def _label(self) -> str:
        return f"source({type(self._dataset).__name__} of {self._length()})"

    def _bind(self, run: Run) -> None:
        # Looking up a built-in sequence costs less than sending it to a worker.
        self._is_plain = type(self._dataset) in (list, tuple, range)
        self._reader = Read(self._label(), self._guarded)
        self._read = self._reader if self._thread_safe and not self._is_plain else None

    def _gather(self, epoch: Epoch, cursor: Cursor, indices: Indices) -> Iterator[Chunk]:
        chunks = self._blocks(epoch, indices)
        if self._is_plain or self._thread_safe:
            return chunks
        meter = self._reading_stats(self._label())
        return read_inline(self._reader, chunks, epoch, meter, self._run)

    def _blocks(self, epoch: Epoch, indices: Indices) -> Iterator[Chunk]:
        dataset, length = self._dataset, self._length()
        for block in indices:
            epoch.scope.check()
            places = block % length
            if type(dataset) is range and _fits_int64(dataset):
                items = (places * np.int64(dataset.step) + dataset.start).tolist()
            elif self._is_plain:
                items = [dataset[place] for place in places.tolist()]
            else:
                items = places.tolist()
            yield Chunk(items, block, Lazy(lambda _: {}, range(len(block))))


class TableRows(IndexedSource[T]):
    """The rows of an Arrow table or of a Hugging Face `Dataset`."""

    def _bind(self, run: Run) -> None:
        super()._bind(run)
        if (rows := hf_datasets.quick_rows(self._dataset)) is not None:
            self._thread_safe = True
            self._read = self._reader = hf_datasets.ReadRows(self._label(), rows)


def _fits_int64(numbers: range) -> bool:
    return max(map(abs, (numbers.start, numbers.stop, numbers.step))) < 2**62


class StreamSource(Operation[T]):
    _kind = "source"

    def __init__(self, stream: Iterable[T] | AsyncIterable[T] | Callable[[], Any]) -> None:
        super().__init__()
        self._source = stream
        one_shot = hasattr(stream, "__next__") or hasattr(stream, "__anext__")
        self._claim = Claim.on(stream) if one_shot else None
        self._splits = samplers.splits_itself(stream)

    def _length(self) -> int | None:
        try:
            return len(self._source)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    def _arguments(self) -> dict[str, Any]:
        return {"stream": True, "length": self._length()}

    def _label(self) -> str:
        return f"source({getattr(self._source, '__name__', type(self._source).__name__)})"

    def _placement(self) -> tuple[int, int] | None:
        return find_placement() if self._splits else None

    def _tie(self) -> Tie:
        return self._tied_to(Tie.WORLD_SIZE)

    def _runs_ahead(self) -> bool:
        return False

    @timed
    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        key, count = self._key, cursor.get(self._key, 0)
        if self._claim is not None:
            self._claim.use_up()
        items = self._items(epoch, count)
        epoch.scope.sources.add(items)
        for run in timed_runs(items):
            epoch.scope.check()
            places = range(count, count + len(run))
            yield Chunk(run, places, Lazy(lambda place: {key: place + 1}, places))
            count += len(run)

    def _items(self, epoch: Epoch, skipped: int) -> Generator[T, None, None]:
        stream: Any = self._source
        try:
            samplers.set_epoch(stream, epoch.number)
            if skipped and samplers.draws_afresh(stream):
                mistakes.warn(
                    f"{self._label()} draws a new order, so the rest of this resumed epoch loses "
                    "and repeats items. Use sn.source(dataset).shuffle() or .sample() in its place."
                )
            if not isinstance(stream, Iterable | AsyncIterable):
                stream = stream()
            if not isinstance(stream, Iterable):
                from spdl_nodes.engine.event_loop import iterate

                stream = iterate(stream, self._run, self._label(), epoch.scope)
            items = iter(stream)
            if skipped and not any(True for _ in islice(items, skipped - 1, skipped)):
                raise StateMismatch(f"the stream ended before item {skipped}, where the state is")
            yield from items
        except Exception as error:
            error.add_note(f"Raised in stage {self._label()!r}.")
            raise


class HfStream(StreamSource[T]):
    """A Hugging Face `IterableDataset`. It resumes from its own state where that is exact."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._split = dataset._distributed
        self._splits = self._split is not None

    def _placement(self) -> tuple[int, int] | None:
        return (self._split.rank, self._split.world_size) if self._splits else None

    def _tie(self) -> Tie:
        return self._tied_to(Tie.RANK)

    def _is_even(self) -> bool:
        return not self._splits

    @timed
    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        count, key = cursor.get(self._key, 0), f"{self._key}.state"
        pairs = hf_datasets.stream_from(self._source, epoch.number, count, cursor.get(key))
        epoch.scope.sources.add(pairs)
        for run in timed_runs(pairs):
            epoch.scope.check()
            items, snapshots = zip(*run, strict=True)
            counts = range(count + 1, count + len(run) + 1)
            cursors = Lazy(lambda snapshot: {key: snapshot} if snapshot else {}, snapshots)
            chunk = Chunk(list(items), self._renumbered(count, len(run)), cursors)
            yield chunk.saving(self._key, counts)
            count += len(run)
