"""What `.fields` asks of the operations in a field's list, and may ask of a source."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray


class Decoder(ABC):
    """A field's per-sample operations, fused into one. Many threads call it at once."""

    #: One decoded sample's shape in memory, or None if it depends on the sample.
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any]

    @abstractmethod
    def decode_into(
        self, values: Sequence[Any], seeds: NDArray[np.uint64], out: NDArray[Any]
    ) -> dict[int, Exception]:
        """Write `values[i]` to `out[i]` and return the errors by `i`. Needs a known `shape`."""

    @abstractmethod
    def decode(self, value: Any, seed: int) -> NDArray[Any]:
        """Return one decoded sample."""

    @abstractmethod
    def as_tensor(self, batch: NDArray[Any]) -> torch.Tensor:
        """View stacked samples as the tensor that the user receives."""


class SampleOperation(ABC):
    """A step of a field's list that acts on each sample before the batch is made."""

    #: It makes random draws, so its output changes with the epoch.
    draws: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def fuse(cls, operations: Sequence["SampleOperation"]) -> Decoder:
        """Compile a field's operations, of which the first is of this class.

        Raises `TypeError` or `ValueError` if they do not form a pipeline.
        """


@runtime_checkable
class RunReader(Protocol):
    """A source's reader that gives up the GIL once for a run of samples, not for each."""

    def read_run(
        self, keys: Sequence[Any], dropped: Collection[str], /
    ) -> tuple[list[Any], Exception | None]:
        """Return the samples up to the first that cannot be read, and that one's error.

        The fields in `dropped` need not be read.
        """
