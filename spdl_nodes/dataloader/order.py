"""The sampler's side of an epoch: which indices come next, and how to get back to here."""

import operator
import pickle
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from spdl_nodes.dataloader import stateful, wire
from spdl_nodes.dataloader.fetch import Reply
from spdl_nodes.dataloader.generators import Generators, States, changed, decode, encode
from spdl_nodes.dataloader.sampling import DRAW_FROM_TORCH, Sampling
from spdl_nodes.engine.errors import StateMismatch

_END = object()
#: How many of an epoch's first items count by their place too, since small sums often tie.
_WEIGHTED = 4

#: How many of the sampler's items had been taken, their checksum, and the latest snapshot of the
#: sampler with the count at which it was taken.
Mark = tuple[int, int, tuple[bytes, int] | None]


class Task:
    """One request to a worker."""

    worker = 0
    reply: Reply | None = None
    done = False
    #: Its indices are leftovers, not the sampler's next.
    regrouped = False

    def __init__(self, index: Any, mark: Mark = (0, 0, None)) -> None:
        self.index, self.mark = index, mark


class Order:
    """Hands out tasks, drawing from the sampler exactly when torch's loader would."""

    def __init__(
        self, sampling: Sampling, generators: Generators, regroups: bool, every: int | None
    ) -> None:
        """`generators` are those that the sampler may draw from."""
        self._sampling, self._generators, self._regroups = sampling, generators, regroups
        self._size = sampling.batch_size
        self._snapshots = stateful.Snapshots(every)
        self._iterator: Any = None
        self._stateful = False
        self._taken = self._checksum = 0
        self._snapshot: tuple[bytes, int] | None = None
        #: The states from which the sampler drew, and whether it is known to have drawn.
        self._drew_from: States = {}
        self._drew = False
        #: The sampler's iterator has raised `StopIteration`; it will not be asked again.
        self._dry = self._ended = False
        self.pulled = False
        #: The sampler's own epoch when it made this order, and after `open`.
        self.sampler_epoch = self._opened_epoch = sampling.epoch
        #: All tasks from the oldest that is not done.
        self._line: deque[Task] = deque()
        self._backlog: deque[Task] = deque()
        self._leftover: list[Any] = []

    def open(self) -> None:
        """Do what `iter(loader)` does to the sampler: nothing, if it is inside a `BatchSampler`."""
        if self._size is None:
            before = self._generators.read()
            self._attach(iter(self._sampling.sampler))
            self._drew_from = changed(self._generators.read(), before)
            self._drew, self._opened_epoch = bool(self._drew_from), self._sampling.epoch

    def next_task(self, idle: bool) -> Task | None:
        """Return a task, if there is one now. `idle` says that no other is in flight."""
        if self._backlog:
            return self._backlog.popleft()
        while not self._leftover or len(self._leftover) < (self._size or 1):
            task = self._pull_task() if self.pulled else self._first_task()
            if task is None:
                if idle and self._leftover and not self._sampling.drop_last:
                    break
                return None
            if not self._regroups or len(task.index) == self._size:
                return task
            self.finish(task, task.index)  # There may yet be leftovers to fill it with.
        indices, self._leftover = self._leftover[: self._size], self._leftover[self._size :]
        return self._regrouped(indices)

    def finish(self, task: Task, leftover: Any = ()) -> None:
        task.done, line = True, self._line
        if leftover:
            self._leftover += leftover
        while line and line[0].done:
            line.popleft()

    def _regrouped(self, indices: list[Any]) -> Task:
        self._line.append(task := Task(indices, self._mark()))
        task.regrouped = True
        return task

    def _attach(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._stateful = stateful.is_stateful(self._sampling.sampler) or stateful.is_stateful(
            iterator
        )

    def _first_task(self) -> Task | None:
        self.pulled = True
        if self._opened_epoch != (epoch := self._sampling.epoch):
            self.sampler_epoch = epoch
        before = self._generators.read()
        self._drew_from = {**before, **self._drew_from}
        if self._iterator is None:
            self._attach(iter(self._sampling.sampler))
        task = self._pull_task()
        self._drew = self._drew or type(self._sampling.sampler) in DRAW_FROM_TORCH
        self._drew = self._drew or before != self._generators.read()
        return task

    def _mark(self, now: bool = False) -> Mark:
        if self._stateful and (now or not self._taken or self._snapshots.due()):
            states = self._snapshots.take(self._sampling.sampler, self._iterator)
            self._snapshot = self._snapshot if states is None else (states, self._taken)
        return self._taken, self._checksum, self._snapshot

    def _pull_task(self) -> Task | None:
        if self._ended:
            return None
        mark = self._mark()
        if (index := self._pull()) is _END:
            return None
        self._line.append(task := Task(index, mark))
        return task

    def _pull(self) -> Any:
        size = self._size
        if size is None:
            if (index := next(self._iterator, _END)) is _END:
                self._dry = self._ended = True
                return _END
            self._count([index])
        else:
            index = [*islice(self._iterator, size)]
            if len(index) < size:
                self._dry = True
                if not index or self._sampling.drop_last:
                    self._ended = True
                    return _END
            self._count(index)
        return index

    def _count(self, items: list[Any]) -> None:
        """The checksum does not depend on how they are batched, so the batch size may change."""
        checksum = self._checksum + digest(items)
        for place, item in zip(range(self._taken, _WEIGHTED), items, strict=False):
            checksum += digest(item) << 10 * (place + 1)
        self._taken, self._checksum = self._taken + len(items), checksum % (2**53 - 111)

    # Saving and resuming

    @property
    def exhausted(self) -> bool:
        return self._dry and not self._line and not self._leftover

    def save(self) -> dict[str, Any]:
        line = list(self._line)
        taken, checksum, snapshot = line[0].mark if line else self._mark(now=True)
        return {
            "taken": taken,
            "checksum": checksum,
            "pulled": self.pulled,
            "sampler_epoch": self.sampler_epoch,
            "sampler_epoch_now": self._sampling.epoch,
            "drew": self._drew,
            "drew_from": encode(self._drew_from),
            "states": snapshot and pickle.loads(snapshot[0]),
            "states_at": snapshot and snapshot[1],
            # For each later task: whether the sampler's next batch is wanted, or its own indices.
            "ahead": [
                plain(task.index) if task.regrouped else not task.done
                for task in line
                if not (task.regrouped and task.done)
            ],
            "leftover": plain(self._leftover),
            "dry": self._dry,
        }

    def resume(self, saved: dict[str, Any], verify: bool) -> None:
        """Draw the epoch's indices so far again, and leave all generators as they are."""
        sampler, ahead = self._sampling.sampler, saved["ahead"]
        self._drew_from, self._drew = decode(saved["drew_from"]), saved["drew"]
        self._leftover, self.pulled = list(saved["leftover"]), saved["pulled"]
        self.sampler_epoch = saved["sampler_epoch"]
        states = None if saved["states"] is None else wire.dumps(saved["states"])
        pulls_left = any(isinstance(entry, bool) for entry in ahead)
        with self._generators.borrowed(self._drew_from):
            if saved["dry"] and not pulls_left:
                if states is not None:
                    stateful.load_ended(states, sampler)
                    self._snapshot = states, saved["states_at"]
                self._taken, self._dry, self._ended = saved["taken"], True, True
            elif states is not None:
                self._attach(stateful.reopen(states, sampler))
                self._taken, self._snapshot = saved["states_at"], (states, saved["states_at"])
                self._skip_to(saved["taken"])
            elif self.pulled or self._size is None:
                self._attach(iter(sampler))
                self._skip_to(saved["taken"])
                if verify and (self._taken, self._checksum) != (saved["taken"], saved["checksum"]):
                    raise StateMismatch(
                        f"{type(sampler).__name__} does not give the indices that it gave before "
                        "the state was saved, so the rest of that epoch is unknown. "
                        + stateful.HOW_TO_REPEAT
                    )
            self._checksum = saved["checksum"] if verify else self._checksum
            for entry in ahead:
                task = self._pull_task() if isinstance(entry, bool) else self._regrouped(entry)
                if task is not None and entry:
                    self._backlog.append(task)
                elif task is not None:
                    self.finish(task)
            if saved["dry"] and not self._dry and (task := self._pull_task()):
                self._backlog.append(task)

    def _skip_to(self, taken: int) -> None:
        while taken - self._taken >= (self._size or 1):
            if self._pull() is _END:
                return
        self._count([*islice(self._iterator, taken - self._taken)])


def digest(index: Any) -> int:
    """Return a number for an index, or the sum of those for a list of them."""
    if type(index) is int:
        return index
    if isinstance(index, (list, tuple)):
        if index and type(index[0]) is int:
            with suppress(TypeError, OverflowError):
                if type(total := sum(index)) is int:
                    return total
        return sum(map(digest, index))
    if isinstance(index, str):
        return zlib.crc32(index.encode(errors="replace"))
    try:
        return operator.index(index)
    except TypeError:
        return digest(index.tolist()) if hasattr(index, "tolist") else 0


def plain(index: Any) -> Any:
    """Return `index` with Python's integers for NumPy's, so that it can be stored anywhere."""
    if isinstance(index, list):
        return [plain(each) for each in index]
    return int(index) if isinstance(index, np.integer) else index
