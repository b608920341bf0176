"""What a loader remembers from one loop to the next."""

import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from spdl_nodes.dataloader import state
from spdl_nodes.dataloader.generators import GLOBAL, Continuation, Generators, Torch, changed
from spdl_nodes.dataloader.meter import LoaderMeter
from spdl_nodes.dataloader.order import digest
from spdl_nodes.dataloader.progress import Progress
from spdl_nodes.dataloader.sampling import Sampling
from spdl_nodes.dataloader.state import Layout, Saved
from spdl_nodes.dataloader.stateful import has_method
from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.options import Settings
from spdl_nodes.nodes.ranks import find_placement

_AS_THEY_ARE = nullcontext()


class Setup:
    """The parts of a loader that its state depends on. Iterators keep this, not the loader."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._batch_size = loader.dataset, loader.batch_size
        self._index_sampler = loader._index_sampler
        self._workers, self._persistent = loader.num_workers, bool(loader.persistent_workers)
        iterable = isinstance(loader.dataset, IterableDataset)
        self.sampling = None if iterable else Sampling(loader._index_sampler)
        holder = self.sampling and self.sampling.find("generator", torch.Generator)
        own = {"loader": loader.generator, "sampler": getattr(holder, "generator", None)}
        #: The generators that the user has given to the loader and to its sampler.
        self.own = {name: Torch(each) for name, each in own.items() if each is not None}
        names = self.sampling.global_generators() if self.sampling else []
        self.sampler_generators = Generators({**GLOBAL.only(names).members, **self.own})

    def fits(self, loader: DataLoader[Any]) -> bool:
        """Whether the loader still has these parts. Some subclasses replace its sampler."""
        return (
            self._index_sampler is loader._index_sampler
            and self._dataset is loader.dataset
            and (self.sampling is None or self.sampling.is_current())
        )

    def set_epoch(self, epoch: int) -> None:
        if self.sampling is not None:
            self.sampling.set_epoch(epoch)
        if has_method(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)  # type: ignore[attr-defined]

    def batches(self) -> int | None:
        try:
            return None if self.sampling is None else len(self._index_sampler)
        except (TypeError, NotImplementedError):
            return None

    def layout(self) -> Layout:
        sampling, length = self.sampling, None
        if sampling is not None:
            with suppress(TypeError, NotImplementedError):
                length = len(self._dataset)  # type: ignore[arg-type]
        ranked = sampling.distributed if sampling else None
        return Layout(
            length,
            _subset_checksum(self._dataset),
            type(sampling.sampler).__name__ if sampling else None,
            None if ranked is None else int(ranked.seed),
            sampling.batch_size if sampling else self._batch_size,
            self._workers,
            self._persistent,
            *(find_placement() if ranked is None else (ranked.rank, ranked.num_replicas)),
        )


def _subset_checksum(dataset: Any) -> int | None:
    """It reads only a few indices, since some trainers ask for the state at every step."""
    if not isinstance(dataset, Subset):
        return None
    indices, checksum = dataset.indices, _subset_checksum(dataset.dataset) or 0
    for place in range(0, len(indices), len(indices) // 32 + 1):
        checksum = (checksum * 1_000_003 + digest(indices[place])) % 2**48
    return checksum


class History:
    """It does not refer to its loader, so the loader can keep its methods without a cycle."""

    def __init__(self, setup: Setup, policy: Settings) -> None:
        self.setup, self.policy = setup, policy
        self.meter = LoaderMeter()
        #: Of the loop that was last begun or advanced.
        self.progress: Progress | None = None
        self.loaded: Saved | None = None
        self.named_epoch: int | None = None
        self.continuation: Continuation | None = None
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._at_first = GLOBAL.only(["random", "numpy"]).read()

    @property
    def epoch(self) -> int:
        if self.named_epoch is not None:
            return self.named_epoch
        if self.loaded is not None:
            return self.loaded.epoch
        return 0 if self.progress is None else self.progress.number

    def take_next_epoch(self) -> int:
        advances = self.named_epoch is None and self.progress is not None and self.progress.pulled
        number, self.named_epoch = self.epoch + advances, None
        return number

    def drawing(self) -> AbstractContextManager[None]:
        """The context in which the loader uses the global generators."""
        continuation = self.continuation
        return continuation.in_place() if continuation and continuation.states else _AS_THEY_ARE

    def set_epoch(self, epoch: int) -> None:
        self.named_epoch = whole_number("epoch", epoch)
        self.setup.set_epoch(self.named_epoch)

    def state_dict(self) -> dict[str, Any]:
        return state.store(self._save())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict != {}:
            self._load(state.parse(state_dict))

    def _save(self) -> Saved:
        if self.loaded is not None:
            return Saved(
                self.epoch, self.loaded.generators, self.loaded.position, self.loaded.layout
            )
        setup, position = self.setup, None
        layout = setup.layout()
        if self.progress is not None:
            for iterator in self.iterators:
                iterator._await_bookmarks(self.progress)
            batches = None if self.progress.failures else setup.batches()
            position = state.position_of(self.progress, layout, batches)
        names = ["torch", *setup.sampler_generators.members] if layout.workers else GLOBAL.members
        generators = changed(self._at_first, GLOBAL.only(names).read())
        generators.update(self.continuation.states if self.continuation else {})
        generators.update(Generators(setup.own).read())
        return Saved(self.epoch, generators, position, layout)

    def _load(self, saved: Saved) -> None:
        setup = self.setup
        layout, position = setup.layout(), saved.position
        if position is not None and position["epoch"] == saved.epoch and not position["spent"]:
            state.fit(saved, layout, setup.sampling)
            if setup.sampling is not None:
                setup.sampling.set_epoch(position["order"]["sampler_epoch"])
        generators = saved.generators
        if saved.layout.rank != layout.rank:  # Ranks that were seeded apart must stay so.
            seeded: dict[str, Any] = {"torch": GLOBAL.members["torch"], **setup.own}
            generators = {
                name: each
                for name, each in generators.items()
                if name in seeded and seeded[name].has_seed_of(each)
            }
        Generators(setup.own).write(generators)
        self.loaded, self.progress, self.continuation = saved, None, Continuation(generators)
        if self.named_epoch != saved.epoch:
            self.named_epoch = None
