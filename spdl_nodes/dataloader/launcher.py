"""Starts an epoch as torch's loader would: its draws, in their order, and its workers."""

from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data import dataloader as stock
from torch.utils.data.graph_settings import apply_sharding

from spdl_nodes.dataloader.crew import Crew, Seeds
from spdl_nodes.dataloader.fetch import Recipe
from spdl_nodes.dataloader.generators import GLOBAL
from spdl_nodes.dataloader.history import History
from spdl_nodes.dataloader.order import Order
from spdl_nodes.dataloader.pinning import Pinning
from spdl_nodes.dataloader.processes import Processes
from spdl_nodes.dataloader.progress import Progress
from spdl_nodes.dataloader.replica import Replica, seed_pipe
from spdl_nodes.dataloader.schedule import Inline, Schedule
from spdl_nodes.dataloader.threads import Threads
from spdl_nodes.nodes.ranks import has_process_group

_PIPES = frozenset([IterDataPipe, MapDataPipe])


class _StandIn:
    """The loader, for torch's checks on pinning, with nothing that it could draw from."""

    dataset, _index_sampler = None, ()

    def __init__(self, loader: Any) -> None:
        self._loader, self.generator = loader, torch.Generator()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class Launcher(stock._BaseDataLoaderIter):
    """Part of `LoaderIterator`. It has the private attributes that trainers read on torch's."""

    _progress: Progress
    #: `set_epoch` gave this loop its epoch.
    _named: bool
    #: Its workers are those of an earlier epoch.
    _inherits_workers: bool

    def __init__(self, loader: Any, recipe: Recipe, history: History) -> None:
        self._pin_memory, self._pg = False, None
        if loader.pin_memory:
            stand_in: Any = _StandIn(loader)
            super().__init__(stand_in)
        self._num_workers, self._timeout = loader.num_workers, loader.timeout
        self._persistent_workers, self._collate_fn = loader.persistent_workers, loader.collate_fn
        if not self._num_workers and self._timeout:
            raise AssertionError("a timeout needs workers: it requires timeout == 0 without them")
        if self._num_workers and not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._dataset, self._index_sampler = loader.dataset, loader._index_sampler
        self._generator, self._context = loader.generator, loader.multiprocessing_context
        self._prefetch_factor, self._in_order = loader.prefetch_factor, loader.in_order
        self._threaded = loader.worker_method == "thread"
        self._recipe, self._policy, self._history = recipe, history.policy, history
        self._setup = history.setup
        self._is_pipe = not _PIPES.isdisjoint(type(self._dataset).__mro__)
        if self._is_pipe and recipe.iterable and has_process_group():
            self._pg = dist.new_group(backend="gloo")
        self._schedule: Schedule | Inline | None = None
        self._finaliser: Any = None
        history.iterators.add(self)

    @property
    def _workers(self) -> Any:
        return [] if self._schedule is None else self._schedule.workers

    def _shutdown_workers(self, timeout: float | None = None) -> None:
        if self._schedule is not None:
            self._schedule.close(timeout)
        if self._finaliser is not None:
            self._finaliser.cancel()

    def _await_bookmarks(self, progress: Progress) -> None:
        if self._schedule is not None and self._progress is progress and self._inherits_workers:
            self._schedule.await_bookmarks()

    def _begin(self, number: int) -> None:
        """Start an epoch, with the draws that torch's loader makes, in their order."""
        self._inherits_workers = bool(
            self._persistent_workers and self._schedule is not None and not self._schedule.closed
        )
        if self._inherits_workers:
            order = self._new_order()
            seeds = self._progress.seeds._replace(shared=self._draw_shared_seed())
            self._launch(self._new_progress(number, seeds, order))
            return
        self._shutdown_workers()
        shared, order = self._draw_shared_seed(), self._new_order()
        seeds = Seeds(self._num_workers, self._draw_base_seed(), shared)
        progress = self._new_progress(number, seeds, order)
        self._launch(progress, reopens=bool(self._num_workers))

    def _draw_base_seed(self) -> int:
        return int(torch.empty((), dtype=torch.int64).random_(generator=self._generator).item())

    def _draw_shared_seed(self) -> int | None:
        if not (self._is_pipe and self._recipe.iterable):
            return None
        return int(stock._share_dist_seed(self._generator, self._pg))

    def _new_order(self, opens: bool = True) -> Order | None:
        setup, recipe = self._setup, self._recipe
        if setup.sampling is None:
            return None
        order = Order(
            setup.sampling, setup.sampler_generators, recipe.regroups, recipe.snapshot_every
        )
        if opens:
            order.open()
        return order

    def _new_progress(self, number: int, seeds: Seeds, order: Order | None = None) -> Progress:
        return Progress(number, seeds, order, self._policy, self._history.meter)

    def _launch(self, progress: Progress, reopens: bool = False, resumes: bool = False) -> None:
        self._progress = self._history.progress = progress
        self._base_seed, self._num_yielded = progress.seeds.base, progress.delivered
        if self._schedule is None or self._schedule.closed or not self._num_workers:
            self._schedule = self._hire(progress.seeds)
        if reopens:  # Having started its workers, torch's loader does these two once more.
            progress.order = self._new_order()
            self._draw_shared_seed()
        progress.named = self._named
        self._schedule.begin(progress, resumes)

    def _hire(self, seeds: Seeds) -> Schedule | Inline:
        recipe, is_pipe = self._recipe, self._is_pipe
        if not self._num_workers:
            if is_pipe:
                seed_pipe(recipe.dataset, seeds.shared)
                apply_sharding(recipe.dataset, *stock._get_distributed_settings())
            return Inline(Replica(recipe, GLOBAL, in_trainer=True), self._pin_memory)
        if is_pipe:
            arguments = (recipe.worker_init_fn, *stock._get_distributed_settings())
            recipe = replace(
                recipe, worker_init_fn=partial(stock._sharding_worker_init_fn, *arguments)
            )
        recipe.fusion()  # Its first call in a process is slow, and forks need not repeat it.
        crew: Crew
        if self._threaded:
            crew = Threads(recipe, seeds, self._timeout or None)
        else:
            context = self._context or torch.multiprocessing
            crew = Processes(recipe, seeds, context, self._prefetch_factor)
        if self._pin_memory:
            crew = Pinning(crew)
        schedule = Schedule(
            crew, seeds.workers, self._prefetch_factor, self._in_order, self._timeout
        )
        # Unlike `weakref.finalize`, it runs before multiprocessing waits for its children at exit.
        self._finaliser = Finalize(self, schedule.close, exitpriority=10)
        return schedule
