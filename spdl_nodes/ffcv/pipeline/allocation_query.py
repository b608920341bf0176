from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class AllocationQuery:
    """Uninitialised memory for each sample: an array, or a tensor if `dtype` is torch's."""

    shape: Sequence[int]
    dtype: Any
    device: Any = None
