"""What a stream source needs to know of torch's loaders and samplers."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from spdl_nodes.nodes.node import Node


def _layers(stream: Any) -> Iterator[Any]:
    """Yield the stream, and the samplers within it."""
    yield stream
    if isinstance(stream, DataLoader):
        yield (stream := stream.sampler if stream.batch_sampler is None else stream.batch_sampler)
    elif not isinstance(stream, Sampler):
        return
    if (sampler := getattr(stream, "sampler", None)) is not None:
        yield from _layers(sampler)


def set_epoch(stream: Any, epoch: int) -> None:
    for layer in _layers(stream):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)
            return


def splits_itself(stream: Any) -> bool:
    if isinstance(stream, DataLoader):
        graph = getattr(stream, "_node", stream.dataset)  # Ours has `_node`.
        if isinstance(graph, Node):
            return graph._as_operation()._is_sharded()
    return any(isinstance(layer, DistributedSampler) for layer in _layers(stream))


def draws_afresh(stream: Any) -> bool:
    """Whether each pass has another order, which the epoch's number does not decide."""
    kinds = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
    layers = list(_layers(stream))
    return isinstance(layers[-1], kinds) and not hasattr(layers[-1], "set_epoch")


def collates_by_default(stream: Any) -> bool:
    return isinstance(stream, DataLoader) and stream.collate_fn is default_collate
