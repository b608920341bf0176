"""`tokenize`: a `map` whose workers take a chunk of texts at a time."""

from dataclasses import fields
from typing import Any

from spdl_nodes.engine.options import Options, Settings
from spdl_nodes.engine.work import Task, Work
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.transform import Map
from spdl_nodes.text._tokenizer import Tokenizer
from spdl_nodes.text._work import BatchedWork, TokenizeItems

# A worker needs the GIL between chunks, and a busy trainer can keep it for 5 ms.
_CHUNK_SECONDS = 0.04


class Tokenize(Map[Any]):
    def __init__(self, node: Node[Any], tokenizer: Any, into: str, options: Options) -> None:
        self._tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer(tokenizer)
        if self._tokenizer._encoder.releases_gil:
            options.setdefault("workers", "auto")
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
