from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class State:
    """One sample between two operations."""

    #: The batch is a NumPy array, and the operation draws from a generator of the loader's.
    jit_mode: bool
    device: Any
    #: Without the batch's own dimension.
    shape: Sequence[int]
    #: NumPy's for an array, and torch's for a tensor.
    dtype: Any
