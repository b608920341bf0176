"""What `.fields` asks of the operations in a field's list, and may ask of a source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.nodes.fields.operation import FieldOperation


class Decoder(ABC):
    """A field's per-sample operations, fused into one. Many threads call it at once."""

    #: One decoded sample's shape in memory, or None if it depends on the sample.
    shape: tuple[int, ...] | None
    #: The type in memory. `as_tensor` may view it as another, as bfloat16 needs.
    dtype: np.dtype[Any]
    #: False if the batch is always a list of tensors, whatever `stack=` says.
    stacks: bool = True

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

    def collate(
        self, name: str, samples: list[Any], empty: Callable[..., NDArray[Any]]
    ) -> tuple[torch.Tensor, dict[str, Any]] | None:
        """Make a batch of what `decode` gave, and new fields to go with it. None stacks them.

        `empty(shape, dtype)` gives recycled memory.
        """
        return None

    def resume(self, operations: Sequence["SampleOperation"]) -> "Decoder":
        """Compile later operations of the same list, with this decoder's options.

        Their values are rows of `as_tensor`, or what a `V.PerSample` has made of those.
        """
        return type(operations[0])._fuse(operations)


class SampleOperation(ABC):
    """A step of a field's list that acts on each sample before the batch is made."""

    #: It makes random draws, so its output changes with the epoch.
    draws: ClassVar[bool] = False
    #: It says how to read the stored value, so it must be first in its list.
    _decodes: ClassVar[bool] = False
    #: It may follow a step that gives floats, which an image operation may not.
    _takes_floats: ClassVar[bool] = False

    def _moves_pixels(self) -> bool:
        return False

    @classmethod
    @abstractmethod
    def _fuse(cls, operations: Sequence["SampleOperation"]) -> Decoder:
        """Compile a field's operations, of which the first is of this class.

        With no operations, it gives the implicit decoder. Raises `TypeError` or `ValueError` if
        they do not form a pipeline.
        """

    def _on_batch(self) -> FieldOperation | None:
        """Return the same step for a whole batch on any device, if there is one."""
        return None


class SampleFunction(ABC):
    """A step that runs Python on each decoded sample, in the workers."""

    draws: ClassVar[bool] = True
    #: The user's own function.
    fn: Callable[[Any], Any]

    @abstractmethod
    def _call(self, value: Any, seed: int) -> Any:
        """Return what becomes of `value`. An image is a `(C, H, W)` tensor."""


class Following(ABC):
    """Starts the list of a field that goes through the geometry of the field `like`."""

    like: str

    @abstractmethod
    def _follow(self, leader: Decoder) -> Decoder:
        """Return the decoder that does to this field what `leader` does to its own.

        It is called with the leader's seeds, and each value is a pair: this field's, and the one
        that the leader is given. Where the leader's list has several decoders, because of a
        `V.PerSample` or branches, each is followed. The later ones then get rows of `as_tensor`.
        """


class Branching:
    """Splits a field into a list of outputs, one for each of `_branches`.

    The steps before it run once, and those after it are added to each branch. A branch is a list
    like a field's own, so it may hold any step, another `Branching` too.
    """

    _branches: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class From:
    """Starts the list of a new field, which is made from the stored value of the field `source`."""

    source: str


@runtime_checkable
class RunReader(Protocol):
    """A source's reader that gives up the GIL once for a run of samples, not for each."""

    def read_run(
        self, keys: Sequence[Any], dropped: Collection[str], /
    ) -> tuple[list[Any], Exception | None]:
        """Return the samples up to the first that cannot be read, and that one's error.

        The fields in `dropped` need not be read.
        """
