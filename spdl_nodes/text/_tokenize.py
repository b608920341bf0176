"""`tokenize`: a `map` whose workers take a chunk of texts at a time."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.limits import own_cpus
from spdl_nodes.engine.options import Options, Settings
from spdl_nodes.engine.work import Task, Work
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.transform import Map
from spdl_nodes.text import _pool
from spdl_nodes.text._tokenizer import Tokenizer
from spdl_nodes.text._work import BatchedWork, TokenizeItems

# A worker needs the GIL between chunks, and a busy trainer can keep it for 5 ms. And each change
# of thread pushes the tokenizer's tables out of the CPU's caches.
_CHUNK_SECONDS = 0.1
# Taking the ids over needs the GIL, and more threads would only queue for it.
_MOST_THREADS = 16


class Tokenize(Map[Any]):
    def __init__(self, node: Node[Any], tokenizer: Any, into: str, options: Options) -> None:
        self._tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer(tokenizer)
        if self._tokenizer._encoder.releases_gil and options.get("backend", "thread") == "thread":
            options.setdefault("workers", min(own_cpus(), _MOST_THREADS))
        options.setdefault("name", "tokenize")
        function = TokenizeItems(self._tokenizer, options.pop("key", None), into)
        super().__init__(node, function, options)

    def _arguments(self) -> dict[str, Any]:
        return {"tokenizer": self._tokenizer._digest, **super()._arguments()}

    def _fuses_into(self, later: Settings) -> bool:
        return False  # Fused work is done item by item.

    def _make_stage(self, task: Task, **tuning: Any) -> None:
        self._work = BatchedWork(**{each.name: getattr(task, each.name) for each in fields(Work)})
        if self._tokenizer._encoder.releases_gil:
            tuning["chunk_seconds"] = _CHUNK_SECONDS
        super()._make_stage(self._work, **tuning)

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        chunks = super()._stream(epoch, cursor, indices)
        native = self._tokenizer._encoder.releases_gil
        return _without_pool(chunks) if native and self._settings.worker_count() else chunks


def _without_pool(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    with _pool.paused():
        yield from chunks
