"""One loop over a loader: where it starts, and the batches that it delivers."""

from typing import Any
from warnings import warn

import torch
from torch.autograd.profiler import record_function

from spdl_nodes.dataloader import state
from spdl_nodes.dataloader.crew import Seeds
from spdl_nodes.dataloader.fetch import Recipe, Reply
from spdl_nodes.dataloader.history import History
from spdl_nodes.dataloader.launcher import Launcher
from spdl_nodes.dataloader.order import Task
from spdl_nodes.dataloader.state import Resume, Saved

_profiling = torch._C._autograd._profiler_enabled


class LoaderIterator(Launcher):
    """It does not refer to its loader, so dropping both ends the workers at once."""

    #: The batch whose error was last raised.
    _failed: tuple[Task, Reply] | None
    #: Batches to make and throw away.
    _skip: int
    #: What to tell the sampler when a resumed epoch is left for the next.
    _next_sampler_epoch: int | None
    #: `next` has not been called, so the trainer may yet load a state or set an epoch.
    _untouched: bool
    #: A resumed epoch that gives no batch goes on into the next.
    _may_roll: bool

    def __init__(self, loader: Any, recipe: Recipe, history: History) -> None:
        super().__init__(loader, recipe, history)
        self._reset(loader)

    # Delivering

    def __next__(self) -> Any:
        if _profiling():
            kind = "_MultiProcessing" if self._num_workers else "_SingleProcess"
            with record_function(f"enumerate(DataLoader)#{kind}DataLoaderIter.__next__"):
                batch = self._next_data()
        else:
            batch = self._next_data()
        self._num_yielded += 1
        length = self._IterableDataset_len_called
        if length is not None and self._num_yielded > length and self._recipe.iterable:
            warn(
                f"Length of IterableDataset {self._dataset} was reported to be {length}, but "
                f"{self._num_yielded} samples have been fetched. "
                + "For multiprocessing data-loading, this is often because every worker reads all "
                "of the dataset; split it by get_worker_info()." * bool(self._num_workers),
                stacklevel=2,
            )
        return batch

    def _next_data(self) -> Any:
        history = self._history
        if self._untouched:
            self._catch_up()
        if history.continuation is None:
            return self._deliver()
        with history.drawing():
            return self._deliver()

    def _deliver(self) -> Any:
        progress, schedule = self._progress, self._schedule
        if self._history.loaded is None:
            self._history.progress = progress
        progress.pulled = True
        if self._failed is not None:  # Until now, a state would have had that batch tried again.
            failed, self._failed = self._failed, None
            progress.settle(*failed)
        while schedule is not None and not progress.finished and (task := schedule.take()):
            reply, task.reply = task.reply, None
            assert reply is not None
            if progress.tally is not None:
                progress.judge(progress.tally, reply)
            if reply.error is not None:
                self._may_roll, self._failed = False, (task, reply)
                schedule.fill(task.worker)
                raise reply.take_error()
            if reply.batch and not self._skip:
                if not reply.ended:
                    schedule.fill(task.worker)
                self._may_roll = False
                progress.settle(task, reply)  # Last, so that Ctrl-C leaves the batch in the state.
                return reply.batch[0]
            progress.settle(task, reply)
            schedule.fill(task.worker)
            self._skip -= len(reply.batch)
        if not self._persistent_workers:
            self._shutdown_workers()
        progress.finish()
        if not self._may_roll:
            raise StopIteration
        self._roll()
        return self._deliver()

    # Starting

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._IterableDataset_len_called = loader._IterableDataset_len_called
        self._start()

    def _start(self) -> None:
        history = self._history
        saved, continuation = history.loaded, history.continuation
        self._failed = None
        self._may_roll = self._resumed = self._inherits_workers = False
        self._skip, self._next_sampler_epoch = 0, None
        self._named = history.named_epoch is not None
        if history.named_epoch is not None and self._setup.sampling is not None:
            self._setup.sampling.set_epoch(history.named_epoch)  # Fabric counts from 0 again.
        if continuation is not None:
            if saved is None:
                continuation.yield_to_seeded()
            continuation.yield_to_restored()
        try:
            with history.drawing():
                if saved is None:
                    self._begin(history.take_next_epoch())
                else:
                    self._begin_from(saved)
        except BaseException:
            self._shutdown_workers(0)
            raise
        self._untouched, self._sampler_epoch = True, self._current_sampler_epoch()

    def _catch_up(self) -> None:
        """Follow what the trainer has done between `iter` and the first `next`."""
        history, progress = self._history, self._progress
        if history.loaded is not None:
            self._start()
        elif history.progress is not progress:
            pass  # Another loop has run since, and some samplers count epochs for themselves.
        elif self._sampler_epoch != (named := self._current_sampler_epoch()):
            order = progress.order
            assert order is not None
            with history.drawing():
                if self._resumed and named != order.sampler_epoch:
                    self._next_sampler_epoch = named
                    if not self._spent:
                        self._roll()
                elif order.pulled and not self._resumed:  # Workers began on the old order.
                    if not self._inherits_workers:
                        self._shutdown_workers()
                    self._launch(self._new_progress(progress.number, progress.seeds), reopens=True)
        if history.continuation is not None and self._resumed:
            history.continuation.yield_to_restored()
        self._untouched = False

    def _current_sampler_epoch(self) -> int | None:
        return None if self._setup.sampling is None else self._setup.sampling.epoch

    def _roll(self) -> None:
        """Leave a resumed epoch for the next."""
        if self._setup.sampling is not None:
            self._setup.sampling.set_epoch(self._next_sampler_epoch)
        self._may_roll = self._resumed = False
        self._skip = 0
        self._begin(self._progress.number + 1 if self._next_epoch is None else self._next_epoch)

    def _begin_from(self, saved: Saved) -> None:
        history, sampling, position = self._history, self._setup.sampling, saved.position
        self._shutdown_workers()
        number, named = history.epoch, history.named_epoch is not None
        if position is None:
            self._begin(number)
        else:
            self._spent = position["spent"]
            self._next_epoch = None if number == position["epoch"] else number
            leaves = self._next_epoch is not None
            if sampling is not None and position["order"] is not None:
                then, now = position["order"]["sampler_epoch"], sampling.epoch
                # A sampler's epoch 0 says nothing: it is where a new one starts.
                if now and now != then:
                    leaves, self._next_sampler_epoch = True, now
                elif now and self._spent:
                    named = True
                elif position["order"]["sampler_epoch_now"] != then:
                    self._next_sampler_epoch = position["order"]["sampler_epoch_now"]
            resume = None
            if self._spent or not leaves:
                resume = state.fit(saved, self._setup.layout(), sampling)
            if resume is not None:
                self._resume(resume, leaves)
                self._may_roll = leaves or not named
            elif named and not leaves:
                self._schedule, seeds = None, Seeds(self._num_workers, 0, None)
                self._progress = history.progress = self._new_progress(number, seeds)
            else:
                self._begin(number + (self._next_epoch is None))
        history.loaded = history.named_epoch = None

    def _resume(self, resume: Resume, leaves: bool) -> None:
        position, sampling = resume.position, self._setup.sampling
        base = position["base_seed"] if resume.own else self._own_base_seed(position["base_seed"])
        seeds = Seeds(self._num_workers, base, position["shared_seed"])
        progress = self._new_progress(position["epoch"], seeds, self._new_order(opens=False))
        progress.turn, progress.finished = position["turn"], position["finished"]
        progress.delivered, self._skip = position["delivered"] - resume.skip, resume.skip
        if progress.tally is not None:
            progress.tally.failed, progress.tally.seen = position["failures"]
        if position["workers"]:
            progress.bookmarks = [state.bookmark_of(each) for each in position["workers"]]
        if sampling is not None and progress.order is not None:
            if not self._spent:
                sampling.set_epoch(position["order"]["sampler_epoch"])
            progress.order.resume(position["order"], resume.verify and not self._spent)
        self._resumed = True
        if progress.finished and not position["workers"]:
            self._schedule, self._progress = None, progress
            self._history.progress = progress
        else:
            self._launch(progress, resumes=True)

    def _own_base_seed(self, theirs: int) -> int:
        """Ranks that were seeded alike had the same one. Others must not share their draws."""
        continuation = self._history.continuation
        alike = self._generator is None and continuation is not None and continuation.had_torch
        return theirs if alike else self._draw_base_seed()
