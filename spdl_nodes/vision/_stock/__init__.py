"""Runs a stock torchvision dataset through the native decoder, with torchvision's results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spdl_nodes.vision._stock.checks import NotStock, patched_function, unwrap_folder


@dataclass(frozen=True)
class FusedDataset:
    """What stands in for a dataset and its `collate_fn`."""

    #: What is fused and what runs as it is, or why nothing is fused.
    description: str
    #: Equals `collate_fn([dataset[i] for i in indices])`. None if nothing is fused.
    fetch: Callable[[Any], Any] | None = None
    #: Equals `dataset[index]`. None if nothing is fused.
    sample: Callable[[Any], Any] | None = None


def fuse(dataset: Any, collate_fn: Callable[[Any], Any], batched: bool) -> FusedDataset:
    """Fuse as much as gives torchvision's results. Unless `batched`, `fetch` takes one index.

    Later changes to the dataset and its transform take effect at the next `fetch` or `sample`.
    """
    try:
        unwrap_folder(dataset)
        if name := patched_function():
            raise NotStock(f"{name} has been replaced")
        # This imports Pillow, which only torchvision is sure to have brought.
        from spdl_nodes.vision._stock.fetcher import Fetcher

        fetcher = Fetcher(dataset, collate_fn)
        description = fetcher.describe()
    except NotStock as reason:
        return FusedDataset(f"nothing fused: {reason}")
    return FusedDataset(description, fetcher.batch if batched else fetcher.single, fetcher.sample)
