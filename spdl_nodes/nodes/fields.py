"""`fields`: lists of samples in, a dict of batched tensors out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.engine.buffers import BufferPool
from spdl_nodes.engine.chunk import Chunk, Cursor, Lazy
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import describe, escaped_stop
from spdl_nodes.engine.failures import Tally
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.notes import locate
from spdl_nodes.engine.options import Options, Settings
from spdl_nodes.engine.readers import ReadEach
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import child_position, hashes, position_array
from spdl_nodes.engine.window import Result
from spdl_nodes.nodes.batch import Batch
from spdl_nodes.nodes.field_work import Decoded, Field, FieldWork, Samples
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation, checked_seed
from spdl_nodes.nodes.staged import Staged

# A worker needs the GIL between tasks, and a busy trainer can keep it for 5 ms at a time.
_TASK_SECONDS = 0.015


@dataclass
class _Batch:
    """A batch that is being decoded."""

    size: int
    memory: dict[str, NDArray[Any]]
    positions: Any
    cursors: Any


class Fields(Staged[dict[str, Any]]):
    """Batches are cut into runs of samples, so that all workers share in each batch."""

    _kind = "fields"

    def __init__(
        self, node: Node[Any], seed: int, salt: str | None, arguments: dict[str, Any]
    ) -> None:
        options: Any = {name: arguments.pop(name) for name in _options_among(arguments)}
        settings = Settings.of(options)
        if settings.backend == "interpreter":
            raise ValueError("fields needs torch, which backend='interpreter' cannot import")
        self._fields = {name: Field.parse(name, steps) for name, steps in arguments.items()}
        named = ", ".join(name for name, field in self._fields.items() if field is not None)
        super().__init__(node, settings, named, one_to_one=True)
        self._seed, self._salt = checked_seed(seed), salt
        self._draws |= any(field is not None and field.draws for field in self._fields.values())

    def _arguments(self) -> dict[str, Any]:
        return self._seed_arguments()

    def _samples(self) -> Operation[Any]:
        if self._settings.on_error == "replace" and not isinstance(self.input, Batch):
            raise TypeError("on_error='replace' needs .fields() to come straight after .batch()")
        return self.input.input

    def _bind(self, run: Run) -> None:
        read = self.input._read
        each = read.read if isinstance(read, ReadEach) and self._workers_read() else None
        settings = self._settings
        self._work = FieldWork(self._fields, each, settings.tolerated)
        self._make_stage(self._work, chunk_seconds=_TASK_SECONDS)
        self._buffers = {name: BufferPool() for name in self._work.fixed_shapes()}
        # A call that has timed out may still write, so it must not be given the batch's memory.
        self._in_place = settings.shares_memory() and settings.timeout is None

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        source = self.input._stream if self._work.read else self.input._open
        samples = self._spread(source(epoch, cursor, indices), epoch)
        results = self._stage.results(samples, epoch, ordered=True)
        return self._assemble(results, self._tally(epoch, cursor), epoch)

    def _seeds(self, epoch: Epoch, positions: Any) -> NDArray[np.uint64]:
        return hashes(self._random_key(epoch), position_array(positions))

    def _spread(self, chunks: Iterator[Chunk], epoch: Epoch) -> Iterator[Chunk]:
        """Yield a chunk of samples for each batch. Its "cursors" lead back to the batch."""
        for chunk in chunks:
            for offset, keys in enumerate(chunk.items):
                if not isinstance(keys, list | tuple) or not keys:
                    raise TypeError(
                        f"{self._name} takes lists of samples, got {describe(keys)}; "
                        "put .batch(size) before it"
                    )
                positions = _member_positions(chunk.positions[offset], len(keys))
                memory = self._memory(len(keys)) if self._in_place else {}
                batch = _Batch(len(keys), memory, positions, chunk.cursors[offset : offset + 1])
                samples = Samples(keys, self._seeds(epoch, positions), memory)
                yield Chunk(samples, positions, Lazy(partial(_pair, batch), range(len(keys))))
                del memory, batch, samples

    def _memory(self, size: int) -> dict[str, NDArray[Any]]:
        return {
            name: self._buffers[name].empty((size, *shape), dtype)
            for name, (shape, dtype) in self._work.fixed_shapes().items()
        }

    def _assemble(self, results: Iterator[Result], tally: Tally, epoch: Epoch) -> Iterator[Chunk]:
        rows: list[int] = []
        decoded: list[Decoded] = []
        for piece, outcome in results:
            batch, first = piece.cursors[0]
            redraw = self._redrawing(tally, epoch, piece.positions)
            decoded += [
                each for kept in tally.settle(piece, outcome, redraw) for each in kept.items
            ]
            skipped = () if redraw else outcome.failed
            rows += [first + offset for offset in range(len(piece)) if offset not in skipped]
            if first + len(piece) == batch.size:
                if rows:
                    yield self._finish(batch, rows, decoded, tally)
                rows, decoded = [], []
            del piece, outcome, batch
        tally.finish()

    def _finish(
        self, batch: _Batch, rows: list[int], decoded: list[Decoded], tally: Tally
    ) -> Chunk:
        positions = [batch.positions[row] for row in rows]
        try:
            collated = self._work.collate(decoded, rows, batch.memory or self._memory(batch.size))
        except Exception as raised:
            error = escaped_stop(raised)
            locate(error, self._name, positions, f"a batch of {len(rows)}")
            raise error from error.__cause__
        chunk = Chunk([collated], [positions], batch.cursors)
        return chunk.saving(tally.key, [[tally.failed, tally.seen]]) if tally.tolerant else chunk

    def _attempt(self, source: Operation[Any], epoch: Epoch, indices: Indices) -> Result:
        chunk = next((source._stream if self._work.read else source._open)(epoch, {}, indices))
        samples = Samples(chunk.items, self._seeds(epoch, chunk.positions), {})
        return next(self._stage.results(iter([chunk.holding(samples)]), epoch, ordered=True))


def _options_among(arguments: dict[str, Any]) -> list[str]:
    """A field may be called `name` or `key`: a list is never an option's value, nor is None."""
    return [
        name
        for name, value in arguments.items()
        if name in Options.__annotations__
        and name != "key"
        and not isinstance(value, list)
        and not (value is None and name == "name")
    ]


def _member_positions(position: Any, size: int) -> Any:
    if isinstance(position, int | np.integer) or len(position) != size:
        return [child_position(position, index) for index in range(size)]
    return position


def _pair(batch: _Batch, row: int) -> tuple[_Batch, int]:
    return batch, row
