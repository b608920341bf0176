from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

from spdl_nodes.ffcv.pipeline.allocation_query import AllocationQuery
from spdl_nodes.ffcv.pipeline.state import State

__all__ = ["AllocationQuery", "Operation", "State"]

Code: TypeAlias = Callable[..., Any]
Declaration: TypeAlias = tuple[State, Any]


class Operation(ABC):
    """A step of a pipeline. The loader asks for its declaration, then its code, each epoch."""

    #: The field that its pipeline starts from, and that field's entry for each sample.
    field: Any
    metadata: NDArray[Any]
    #: `memory_read(pointer, storage_state)` gives a blob as a read-only uint8 array.
    memory_read: Callable[[Any, Any], NDArray[Any]]

    def accept_field(self, field: Any) -> None:
        """Take the field that its pipeline starts from. The loader calls it."""
        self.field = field

    def accept_globals(self, metadata: NDArray[Any], memory_read: Any) -> None:
        """Take that field's entries, and what reads its blobs. The loader calls it."""
        self.metadata, self.memory_read = metadata, memory_read

    @abstractmethod
    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        """Return the new `State`, and None, an `AllocationQuery` or a tuple of them."""

    @abstractmethod
    def generate_code(self) -> Code:
        """Return `code(batch, memory)`, which returns the new batch.

        With `code.with_indices = True` it also gets the samples' numbers in the file. A decoder's
        is `code(indices, memory, metadata, storage_state)`.
        """

    def declare_shared_memory(self, previous_state: State) -> Any:
        """Ask for memory that all uses of this object share in a batch, as their last argument."""
        return None

    def generate_code_for_shared_state(self) -> Code | None:
        """Return `fill(shared_memory)`, which runs once for each batch."""
        return None
