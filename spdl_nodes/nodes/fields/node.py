"""`fields`: lists of samples in, a dict of batched tensors out."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.buffers import BufferPool
from spdl_nodes.engine.chunk import Chunk, Cursor, joined
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import describe, noted, whole_number
from spdl_nodes.engine.failures import Tally
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.notes import place_note
from spdl_nodes.engine.options import Options, Settings
from spdl_nodes.engine.readers import ReadEach
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import child_position, hashes, position_array
from spdl_nodes.engine.window import Result
from spdl_nodes.nodes.batch import Batch
from spdl_nodes.nodes.device import ToDevice
from spdl_nodes.nodes.fields.ids import check_ids_reach, with_ids
from spdl_nodes.nodes.fields.plan import FieldPlan
from spdl_nodes.nodes.fields.work import Arrays, Collator, FieldWork, Gathered, Samples
from spdl_nodes.nodes.metering import own_time
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation, checked_seed
from spdl_nodes.nodes.staged import Staged

# A worker needs the GIL between tasks, and a busy trainer can keep it for 5 ms at a time.
_TASK_SECONDS = 0.015


@dataclass
class _Batch:
    """A batch that is being decoded."""

    size: int
    memory: Arrays
    cursors: Any


class Fields(Staged[dict[str, Any]]):
    """Batches are cut into runs of samples, so that all workers share in each batch."""

    _kind = "fields"

    def __init__(
        self, node: Node[Any], seed: int, salt: str | None, arguments: dict[str, Any]
    ) -> None:
        options: Any = {name: arguments.pop(name) for name in _options_among(arguments)}
        size, drop_last = options.pop("batch_size", None), options.pop("drop_last", False)
        stack = options.pop("stack", True)
        settings = Settings.of(options)
        if settings.backend == "interpreter":
            raise ValueError("fields needs torch, which backend='interpreter' cannot import")
        if size is not None:
            node = Batch(node, whole_number("batch_size", size, least=1), drop_last)
        elif drop_last:
            raise TypeError("fields takes drop_last only with batch_size; give it to .batch()")
        #: It makes up for a skipped sample with a later one.
        self._refills = size is not None and settings.on_error == "skip"
        self._fields = FieldPlan(arguments, stack)
        super().__init__(node, settings, ", ".join(self._fields.sources), one_to_one=True)
        self._seed, self._salt = checked_seed(seed), salt
        self._draws |= self._fields.draws
        self._transfers = any(device.type != "cpu" for device in self._fields.devices)
        if self._fields.needs_ids:
            check_ids_reach(self.input)

    def _arguments(self) -> dict[str, Any]:
        return self._seed_arguments()

    def _samples(self) -> Operation[Any]:
        if self._settings.on_error == "replace" and not isinstance(self.input, Batch):
            raise TypeError("on_error='replace' needs .fields() to come straight after .batch()")
        return self.input.input

    def _plan_input(self, node: Operation[Any], run: Run) -> Operation[Any]:
        return (with_ids(node) if self._fields.needs_ids else node)._plan(run)

    def _bind(self, run: Run) -> None:
        read = self.input._read
        each = read.read if isinstance(read, ReadEach) and self._workers_read() else None
        settings = self._settings
        self._work = FieldWork(self._fields, each, settings.in_processes())
        self._collate = Collator(self._fields)
        self._make_stage(self._work, chunk_seconds=_TASK_SECONDS)
        self._shapes = self._fields.fixed_shapes()
        self._buffers = {path: BufferPool() for path in self._shapes}
        # A call that has timed out may still write, so it must not be given the batch's memory.
        self._in_place = settings.shares_memory() and settings.timeout is None
        self._device_index = self._current_device_index()

    def _current_device_index(self) -> int | None:
        """The consumer's, if a list needs it. A prefetch thread's would always be device 0."""
        for device in self._fields.devices:
            if (target := ToDevice(self.input, device)._target()) != device:
                return target.index
        return None

    def _is_current(self) -> bool:
        return self._current_device_index() == self._device_index and super()._is_current()

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        source = self.input.input if self._refills else self.input
        chunks = (source._stream if self._work.read else source._open)(epoch, cursor, indices)
        begun: deque[_Batch] = deque()
        groups = self._grouped(chunks) if self._refills else self._taken_apart(chunks)
        results = self._stage.results(self._spread(groups, begun, epoch), epoch, ordered=True)
        batches = self._assemble(results, begun, self._tally(epoch, cursor), epoch)
        batches = own_time(batches, self._stage.stats, self._run, counts_items=False)
        return self._hooked(batches, epoch)

    def _seeds(self, epoch: Epoch, positions: Any) -> NDArray[np.uint64]:
        return hashes(self._random_key(epoch), position_array(positions))

    def _taken_apart(self, chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, Any]]:
        """Yield each batch's samples, which have no cursors of their own, and its cursor."""
        for chunk in chunks:
            for offset, keys in enumerate(chunk.items):
                if not isinstance(keys, list | tuple) or not keys:
                    raise TypeError(
                        f"{self._name} takes lists of samples, got {describe(keys)}; "
                        "put .batch(size) before it, or pass batch_size="
                    )
                positions = _member_positions(chunk.positions[offset], len(keys))
                yield Chunk(keys, positions, range(len(keys))), chunk.cursors[offset : offset + 1]

    def _grouped(self, chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, Any]]:
        """Yield a batch's worth of samples at a time, each with its cursor."""
        size = self._batch_node()._batch_size
        held, count = list[Chunk](), 0
        for chunk in chunks:
            start = 0
            while start < len(chunk):
                held.append(part := chunk[start : start + size - count])
                start, count = start + len(part), count + len(part)
                if count == size:
                    yield joined(held), None
                    held, count = [], 0
        if held:
            yield joined(held), None

    def _batch_node(self) -> Batch[Any]:
        assert isinstance(self.input, Batch)
        return self.input

    def _spread(
        self, groups: Iterator[tuple[Chunk, Any]], begun: deque[_Batch], epoch: Epoch
    ) -> Iterator[Chunk]:
        for group, cursors in groups:
            memory = self._memory(len(group)) if self._in_place else {}
            begun.append(_Batch(len(group), memory, cursors))
            yield group.holding(Samples(group.items, self._seeds(epoch, group.positions), memory))
            del memory

    def _memory(self, size: int) -> Arrays:
        return {
            path: self._buffers[path].empty((size, *shape), dtype)
            for path, (shape, dtype) in self._shapes.items()
        }

    def _assemble(
        self, results: Iterator[Result], begun: deque[_Batch], tally: Tally, epoch: Epoch
    ) -> Iterator[Chunk]:
        full = self._batch_node()._batch_size if self._refills else None
        gathered, first, cursors = Gathered(), 0, None
        for piece, outcome in results:
            batch = begun[0]
            redraw = self._redrawing(tally, epoch, piece.positions)
            skipped = () if redraw else set(outcome.failed)
            rows = [first + offset for offset in range(len(piece)) if offset not in skipped]
            for kept in tally.settle(piece, outcome, redraw):
                if full is None:
                    gathered.add(kept, batch.memory, rows[: len(kept)])
                while kept and full is not None:
                    room = full - len(gathered.rows)
                    part, kept = kept[:room], kept[room:]
                    gathered.add(part, batch.memory, rows[: len(part)])
                    rows, cursors = rows[len(part) :], part.cursors[-1:]
                    if len(gathered.rows) == full:
                        yield self._finish(gathered, cursors, epoch)
                        gathered = Gathered()
            first += len(piece)
            if first == batch.size:
                first = 0
                begun.popleft()
                if gathered.rows and full is None:
                    yield _with_tally(self._finish(gathered, batch.cursors, epoch), tally)
                    gathered = Gathered()
            del piece, outcome, batch
        if gathered.rows and not self._batch_node()._drop_last:
            yield self._finish(gathered, cursors, epoch)
        tally.finish()

    def _finish(self, batch: Gathered, cursors: Any, epoch: Epoch) -> Chunk:
        # The first sample's memory holds no sample of an earlier batch any more, nor of a later.
        memory = batch.homes[0] or self._memory(len(batch.rows))
        index = self._device_index
        try:
            with nullcontext() if index is None else torch.accelerator.device_index(index):
                fields = self._collate(batch, memory, partial(self._seeds, epoch, batch.positions))
        except Exception as error:
            note = place_note(self._name, batch.positions, f"a batch of {len(batch.rows)}")
            raise noted(error, note)  # noqa: B904
        return Chunk([fields], [batch.positions], cursors)

    def _attempt(self, source: Operation[Any], epoch: Epoch, indices: Indices) -> Result:
        chunk = next((source._stream if self._work.read else source._open)(epoch, {}, indices))
        samples = Samples(chunk.items, self._seeds(epoch, chunk.positions), {})
        return next(self._stage.results(iter([chunk.holding(samples)]), epoch, ordered=True))


def _with_tally(chunk: Chunk, tally: Tally) -> Chunk:
    return chunk.saving(tally.key, [[tally.failed, tally.seen]]) if tally.tolerant else chunk


def _options_among(arguments: dict[str, Any]) -> list[str]:
    """A field may be called `name` or `key`: a list is never an option's value, nor is None."""
    return [
        name
        for name, value in arguments.items()
        if name in (*Options.__annotations__, "batch_size", "drop_last", "stack")
        and name != "key"
        and not isinstance(value, list)
        and not (value is None and name in ("name", "stack"))
    ]


def _member_positions(position: Any, size: int) -> Any:
    if isinstance(position, int | np.integer) or len(position) != size:
        return [child_position(position, index) for index in range(size)]
    return position
