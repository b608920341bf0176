"""`sync_ranks`. The work is in lockstep.py."""

from collections.abc import Iterator
from typing import Any, TypeVar

from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation

T = TypeVar("T", covariant=True)


class SyncRanks(Operation[T]):
    """A mark in the graph. The root's driver acts on it, so it runs last wherever it stands."""

    _kind = "sync_ranks"
    _transparent = _divisible = _keeps_positions = True

    def __init__(self, node: Node[T], group: Any) -> None:
        super().__init__(node)
        self._group = group
        #: The shortest rank's length, if the ranks have their own data and have compared it.
        self._agreed_length: int | None = None

    def _bind(self, run: Run) -> None:
        self._read = self.input._read

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        return self.input._stream(epoch, cursor, indices)
