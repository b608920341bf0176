"""What can be found out about a loader's sampler, however it is wrapped."""

import operator
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from spdl_nodes.dataloader.generators import GLOBAL

_DEEPEST = 8
_DRAW_NOTHING = (SequentialSampler, DistributedSampler, list, tuple, range)
DRAW_FROM_TORCH = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class Sampling:
    """A loader's sampler. We batch for a stock `BatchSampler`, to reach the iterator inside."""

    def __init__(self, index_sampler: Any) -> None:
        stock = type(index_sampler) is BatchSampler
        self.sampler = index_sampler.sampler if stock else index_sampler
        self.batch_size: int | None = index_sampler.batch_size if stock else None
        self.drop_last = stock and index_sampler.drop_last
        self._index_sampler, self._parts = index_sampler, _parts(index_sampler)
        self._layers = list(islice(_layers(self.sampler), _DEEPEST))
        holder = self.find("epoch", int)
        self._has_epoch = holder if hasattr(holder, "set_epoch") else None

    def is_current(self) -> bool:
        return all(map(operator.is_, self._parts, _parts(self._index_sampler)))

    def find(self, attribute: str, kind: type) -> Any:
        """Return the sampler, or one that it wraps, if its `attribute` is of that `kind`."""
        holders = (
            each for each in self._layers if isinstance(getattr(each, attribute, None), kind)
        )
        return next(holders, None)

    @property
    def distributed(self) -> Any:
        return next((each for each in self._layers if isinstance(each, DistributedSampler)), None)

    @property
    def epoch(self) -> int | None:
        return None if self._has_epoch is None else self._has_epoch.epoch

    def set_epoch(self, epoch: int | None) -> None:
        for each in self._layers if epoch is not None else ():
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def global_generators(self) -> list[str]:
        """Return the names of those that the sampler may draw from."""
        if type(self.sampler) in _DRAW_NOTHING:
            return []
        if type(self.sampler) in DRAW_FROM_TORCH:
            return ["torch"] if self.sampler.generator is None else []
        return list(GLOBAL.members)


def _parts(index_sampler: Any) -> tuple[Any, ...]:
    """Return what users assign to between epochs."""
    sampler = getattr(index_sampler, "sampler", index_sampler)
    size = getattr(index_sampler, "batch_size", None)
    return (
        sampler,
        size,
        getattr(index_sampler, "drop_last", None),
        getattr(sampler, "generator", None),
    )


def _layers(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
