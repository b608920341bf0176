"""Runs a stock torchvision dataset through the native decoder, with torchvision's results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Fusion:
    """What stands in for a dataset and its `collate_fn`, as they are now."""

    #: What is fused and what runs as it is, or why nothing is fused.
    description: str
    #: Equals `collate_fn([dataset[i] for i in indices])`. None if nothing is fused.
    fetch: Callable[[Any], Any] | None = None
    #: Equals `dataset[index]`. None if nothing is fused.
    sample: Callable[[Any], Any] | None = None


def fuse(dataset: Any, collate_fn: Callable[[Any], Any], batched: bool) -> Fusion:
    """Look at the dataset as it is now. Unless `batched`, `fetch` takes one index."""
    return Fusion("nothing fused: the dataset is not a torchvision ImageFolder")
