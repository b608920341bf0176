"""What a loader remembers from one loop to the next."""

import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from spdl_nodes.dataloader import state
from spdl_nodes.dataloader.generators import GLOBAL, Continuation, Generators, Torch, changed
from spdl_nodes.dataloader.order import Sampling
from spdl_nodes.dataloader.progress import Meter, Progress
from spdl_nodes.dataloader.state import Layout, Saved
from spdl_nodes.nodes.ranks import find_placement


class Setup:
    """The parts of a loader that its state depends on. Iterators keep this, not the loader."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._batch_size = loader.dataset, loader.batch_size
        self._workers, self._persistent = loader.num_workers, bool(loader.persistent_workers)
        iterable = isinstance(loader.dataset, IterableDataset)
        self.sampling = None if iterable else Sampling(loader._index_sampler)
        holder = self.sampling and self.sampling.find("generator", torch.Generator)
        own = {"loader": loader.generator, "sampler": getattr(holder, "generator", None)}
        #: The generators that the user has given to the loader and to its sampler.
        self.own = {name: Torch(each) for name, each in own.items() if each is not None}

    def sampler_generators(self) -> Generators:
        names = self.sampling.global_generators() if self.sampling else []
        return Generators({**GLOBAL.only(names).members, **self.own})

    def layout(self) -> Layout:
        sampling, length = self.sampling, None
        if sampling is not None:
            with suppress(TypeError, NotImplementedError):
                length = len(self._dataset)  # type: ignore[arg-type]
        ranked = sampling and sampling.distributed
        return Layout(
            length,
            sampling and type(sampling.sampler).__name__,
            sampling.batch_size if sampling else self._batch_size,
            self._workers,
            self._persistent,
            *(find_placement() if ranked is None else (ranked.rank, ranked.num_replicas)),
        )


class History:
    def __init__(self) -> None:
        self.meter = Meter()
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
        return continuation.in_place() if continuation and continuation.states else nullcontext()

    def save(self, loader: DataLoader[Any]) -> Saved:
        if self.loaded is not None:
            return Saved(
                self.epoch, self.loaded.generators, self.loaded.position, self.loaded.layout
            )
        setup, position = Setup(loader), None
        layout = setup.layout()
        if self.progress is not None:
            for iterator in self.iterators:
                iterator._await_bookmarks(self.progress)
            batches = None
            with suppress(TypeError, NotImplementedError):
                batches = len(loader) if setup.sampling and not self.progress.failures else None
            position = state.position_of(self.progress, layout, batches)
        names = ["torch", *setup.sampler_generators().members] if layout.workers else GLOBAL.members
        generators = changed(self._at_first, GLOBAL.only(names).read())
        generators.update(self.continuation.states if self.continuation else {})
        generators.update(Generators(setup.own).read())
        return Saved(self.epoch, generators, position, layout)

    def load(self, loader: DataLoader[Any], saved: Saved) -> None:
        setup = Setup(loader)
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
