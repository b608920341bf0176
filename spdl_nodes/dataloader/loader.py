"""`sn.DataLoader`."""

from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, Literal, TypeVar

import torch.utils.data
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from spdl_nodes.dataloader import graph
from spdl_nodes.dataloader.fetch import Recipe
from spdl_nodes.dataloader.history import History, Setup
from spdl_nodes.dataloader.iterator import LoaderIterator
from spdl_nodes.engine.epoch import Failure
from spdl_nodes.engine.errors import one_of, whole_number
from spdl_nodes.engine.options import Catch, Settings
from spdl_nodes.engine.stats import Stats
from spdl_nodes.nodes.node import Node

T = TypeVar("T", covariant=True)

_STATE_METHODS = ("state_dict", "load_state_dict", "set_epoch")
_OPTIONS = ("num_workers", "generator", "worker_method", "on_error", "catch", "max_failures")


class _CurrentEpoch:
    """Not a property, so that a subclass can go on having an attribute of this name."""

    def __get__(self, loader: "DataLoader[Any] | None", owner: type) -> Any:
        if loader is None:
            return self
        return loader._keeper.epoch


class DataLoader(torch.utils.data.DataLoader[T]):
    """Torch's DataLoader, with the same batches for the same seed, and an exact resume.

    docs/dataloader.md lists every difference. Given a node as its dataset, it runs that graph.

    Args:
        worker_method: "thread" runs the workers in this process. "multiprocessing" is torch's
            own name for "process".
        native: Whether to run a stock `ImageFolder`'s transforms through the fused decoder.
        on_error: What to do with a sample that raises. "replace" reads another in its place.
            "skip" leaves it out, and makes full batches of the rest.
        catch: The errors that `on_error` applies to.
        max_failures: How many to tolerate in an epoch: a count, or a `Fraction` of the samples.
        snapshot_every_n_steps: How often to call a sampler's or dataset's own `state_dict`. By
            default that is after each batch, unless it is slow.

    >>> loader = DataLoader(range(6), batch_size=2)
    >>> next(iter(loader))
    tensor([0, 1])
    >>> resumed = DataLoader(range(6), batch_size=2)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed)
    [tensor([2, 3]), tensor([4, 5])]
    """

    #: The number of the current epoch, from 0.
    epoch = _CurrentEpoch()

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        worker_method: Literal["process", "multiprocessing", "thread"] = "process",
        native: bool = True,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        catch: Catch = Exception,
        max_failures: int | Fraction | None = None,
        snapshot_every_n_steps: int | None = None,
    ) -> None:
        if isinstance(dataset, Node | graph.Graph):
            dataset = graph.as_dataset(dataset, locals())
            batch_size, collate_fn = None, graph.unchanged
        # Trainers build a loader again from the attributes that are named like its parameters.
        self.worker_method, self.native = worker_method, native
        self.on_error, self.catch, self.max_failures = on_error, catch, max_failures
        self.snapshot_every_n_steps = snapshot_every_n_steps
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self._begin_history()

    def __iter__(self) -> Any:
        return super().__iter__() if self._node is None else iter(self._node)

    def __repr__(self) -> str:
        if self._node is not None:
            return f"{type(self).__name__} of\n{self._node!r}"
        return (
            f"{type(self).__name__}({type(self.dataset).__name__}, batch_size={self.batch_size}, "
            f"num_workers={self.num_workers}, worker_method={self.worker_method!r}; "
            f"{self._recipe().fusion().description})"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no workers and no place in an epoch."""
        own = {name: each for name, each in vars(self).items() if name not in _STATE_METHODS}
        return {**own, "_iterator": None, "_history": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._begin_history()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _OPTIONS and "_history" in vars(self):
            self._history.setup, self._history.policy = Setup(self), self._policy()

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch received, as plain data. It starts no worker."""
        return self._keeper.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop go on from a state, or begin the next epoch if nothing is left.

        Raises `StateMismatch` if the rest of that epoch cannot be told.
        """
        self._keeper.load_state_dict(state_dict)

    def set_epoch(self, epoch: int) -> None:
        """Name the next loop's epoch, also to a sampler or dataset that has `set_epoch`.

        A state that was just loaded is kept if it is in that epoch.
        """
        self._keeper.set_epoch(epoch)

    def stats(self) -> Stats:
        """Return the samples and batches so far, and the time spent reading and collating them.

        For the percentiles, each sample counts with an equal share of its batch's time.
        """
        if self._node is not None:
            return self._node.stats()
        return self._history.meter.read(self.num_workers)

    def failures(self) -> list[Failure]:
        """Return the failures tolerated in the current epoch, at most the last 10,000."""
        if self._node is not None:
            return self._node.failures()
        return list(self._history.progress.failures) if self._history.progress else []

    def close(self, timeout: float = 5) -> None:
        """Stop all workers. The state stays, and a new loop starts them again."""
        if self._node is not None:
            self._node.close(timeout)
        for iterator in list(self._history.iterators):
            iterator._shutdown_workers(timeout)

    @property
    def _node(self) -> Node[Any] | None:
        return self.dataset.node if isinstance(self.dataset, graph.Graph) else None

    @property
    def _keeper(self) -> Node[Any] | History:
        """What has the epoch and the state."""
        return self._node or self._history

    def _begin_history(self) -> None:
        self._history = History(Setup(self), self._policy())
        # Fabric's wrapper has a copy of our attributes, and none of our methods.
        for name in _STATE_METHODS:
            if getattr(type(self), name) is getattr(DataLoader, name):
                vars(self)[name] = getattr(self._keeper, name)

    def _get_iterator(self) -> LoaderIterator:
        self.check_worker_number_rationality()
        if not self._history.setup.fits(self):
            self._history.setup = Setup(self)
        return LoaderIterator(self, self._recipe(), self._history)

    def check_worker_number_rationality(self) -> None:
        """Warn, as torch does, of more processes than CPUs. Threads may well outnumber them."""
        if self.worker_method != "thread":
            super().check_worker_number_rationality()

    def _policy(self) -> Settings:
        """Check our own arguments."""
        one_of("worker_method", self.worker_method, ("process", "multiprocessing", "thread"))
        if self.worker_method == "thread" and self.multiprocessing_context is not None:
            raise ValueError("multiprocessing_context is for processes, not worker_method='thread'")
        if self.snapshot_every_n_steps is not None:
            whole_number("snapshot_every_n_steps", self.snapshot_every_n_steps, least=1)
        policy = Settings(on_error=self.on_error, catch=self.catch, max_failures=self.max_failures)
        if self.on_error != "raise" and isinstance(self.dataset, IterableDataset):
            raise ValueError(
                f"on_error={self.on_error!r} needs a map-style dataset, since an iterator cannot "
                "go on after an error; use sn.source(dataset).map(fn, on_error='skip')"
            )
        return policy

    def _recipe(self) -> Recipe:
        sampling = self._history.setup.sampling if self.on_error != "raise" else None
        return Recipe(
            self.dataset,
            self.collate_fn,
            self.worker_init_fn,
            iterable=self._history.setup.sampling is None,
            batched=self._auto_collation,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            native=self.native,
            on_error=self.on_error,
            catch=self.catch,
            regroups=self.on_error == "skip" and bool(sampling and sampling.batch_size),
            samples_all=sampling is not None and _covers(sampling.sampler, self.dataset),
            snapshot_every=self.snapshot_every_n_steps,
        )


def _covers(sampler: Any, dataset: Any) -> bool:
    if type(sampler) in (SequentialSampler, RandomSampler):
        return sampler.data_source is dataset
    return type(sampler) is DistributedSampler and sampler.dataset is dataset
