"""The base class of a user's own operation in a field's list."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.random import PCG64, Generator
from numpy.typing import NDArray

from spdl_nodes.engine.seeds import hashes, make_key

_OF_THE_BATCH = make_key("batch")


@dataclass(frozen=True, init=False)
class SampleSpec:
    """One sample of a batch. `shape` leaves the batch's own dimension out: `(C, H, W)`, or `()`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | int = "cpu"
    ) -> None:
        whole = isinstance(shape, Sequence) and all(hasattr(side, "__index__") for side in shape)
        if not whole or min(shape, default=0) < 0:
            raise TypeError(f"shape takes a tuple of sizes, like (3, 224, 224), got {shape!r}")
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype takes one of torch's, like torch.float32, got {dtype!r}")
        object.__setattr__(self, "shape", tuple(map(int, shape)))
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "device", torch.device(device))

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {self.shape} on {self.device}"


class Rows:
    """The samples that an operation is called on. `len(rows)` is how many there are."""

    def __init__(
        self,
        seeds: NDArray[np.uint64],
        ids: Sequence[int] | None,
        allocate: Callable[[SampleSpec, int], torch.Tensor],
        fields: dict[str, Any],
    ) -> None:
        self._seeds, self._ids, self._allocate = seeds, ids, allocate
        #: The finished fields that the operation's `other_fields` names. It may replace them.
        self.fields = fields

    def __len__(self) -> int:
        return len(self._seeds)

    @cached_property
    def ids(self) -> torch.Tensor:
        """Each sample's index in its dataset, as int64 on the CPU."""
        if self._ids is None:
            raise RuntimeError("to read rows.ids, set needs_ids = True in the operation's class")
        return torch.tensor(self._ids, dtype=torch.int64, device="cpu")

    @cached_property
    def rngs(self) -> list[Generator]:
        """A generator for each sample, set by the seed, the epoch and the sample's position."""
        return [Generator(PCG64(seed)) for seed in self._seeds.tolist()]

    @cached_property
    def rng(self) -> Generator:
        """A generator for the draws that hold for the whole batch."""
        return Generator(PCG64(hashes(_OF_THE_BATCH, self._seeds[:1]).item()))

    def empty(self, spec: SampleSpec) -> torch.Tensor:
        """Return more uninitialised memory, with a row for each sample."""
        return self._allocate(spec, len(self))


class FieldOperation(ABC):
    """A step of a field's list that says what it gives, and writes into memory that it is handed.

    >>> class AddId(FieldOperation):
    ...     needs_ids = True
    ...     def apply(self, batch, out, rows):
    ...         torch.add(batch, rows.ids, out=out)
    >>> next(sn.source([{"x": 10}] * 3).select([2, 0]).batch(2).fields(x=[AddId()]))
    {'x': tensor([12, 10])}
    """

    #: It reads `rows.ids`.
    needs_ids: bool = False
    #: It may read `rows.rng` or `rows.rngs`, so its output changes with the epoch.
    draws: bool = True
    #: It runs in the workers, on batches of one sample. So it may come before native operations,
    #: sizes may vary, and `on_error` covers it. Many threads call it at once.
    per_sample: bool = False
    #: If False, `out` is None: `apply` changes `batch` in place, or returns a tensor of its own.
    allocates: bool = True
    #: The fields that it reads or replaces through `rows.fields`. Their own lists run first.
    other_fields: Sequence[str] = ()
    #: Where it moves the batch, if that is its job.
    _device: torch.device | None = None
    #: It puts pixels of one sample into another, which a mask or boxes would not follow.
    _mixes_samples = False

    def declare(self, given: SampleSpec) -> SampleSpec | None:
        """Return what it gives for such samples, or raise if it cannot take them.

        It is called when the graph is built, if `given` is known then, and otherwise on the first
        batch of each shape. None means that it cannot tell; `out` is then None.
        """
        return given

    @abstractmethod
    def apply(self, batch: torch.Tensor, out: Any, rows: Rows) -> torch.Tensor | None:
        """Fill `out` and return None, or return a tensor. Either must be what was declared."""
