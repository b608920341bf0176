from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


class TraversalOrder(ABC):
    """Pass a subclass as a loader's `order`."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.indices = loader, loader.indices
        self.seed, self.distributed = loader.seed, loader.distributed

    @abstractmethod
    def sample_order(self, epoch: int) -> Sequence[int]:
        """Return the numbers of the samples that this rank reads in `epoch`."""
