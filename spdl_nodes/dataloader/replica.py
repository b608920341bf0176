"""One worker's copy of the dataset, and the bookmark from which another copy can go on."""

import logging
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import IterDataPipe
from torch.utils.data.graph_settings import apply_random_seed

from spdl_nodes.dataloader import stateful
from spdl_nodes.dataloader.fetch import MapFetcher, Recipe, Reply, StreamFetcher
from spdl_nodes.dataloader.generators import Generators, States, changed
from spdl_nodes.dataloader.trace import EMPTY, Trace, extended, is_other_data, of_sample
from spdl_nodes.engine.errors import StateMismatch, noted

_log = logging.getLogger("spdl_nodes")

Stage = Literal["closed", "rewound", "open", "ended"]
#: The generators that have moved, the dataset's states, and the stage.
Snapshot = tuple[States, bytes | None, Stage]


@dataclass
class Bookmark:
    """Where a worker was after the last of its batches that was delivered."""

    #: Those that have moved since the worker was seeded.
    generators: States = field(default_factory=dict)
    states: bytes | None = None
    #: Whether `states` are from before this epoch's `iter(dataset)`, from during it or from after
    #: its end. "rewound" is "closed" with the epoch before having been read to its end.
    stage: Stage = "closed"
    #: How many batches have been made since, and for a map-style dataset their indices.
    since: int = 0
    indices: list[Any] = field(default_factory=list)
    #: Which of those batches raised an error, which the trainer went on from.
    failed: list[int] = field(default_factory=list)
    trace: Trace = EMPTY

    def move(self, snapshot: Snapshot) -> None:
        generators, self.states, self.stage = snapshot
        self.generators.update(generators)
        if self.since:
            self.since, self.indices, self.failed, self.trace = 0, [], [], EMPTY

    def follow(self, reply: Reply, index: Any) -> None:
        """Move past a delivered reply."""
        if reply.opened_with is not None:
            self.generators.update(reply.opened_with)
        if reply.snapshot is not None:
            self.move(reply.snapshot)
        elif reply.replays:
            if reply.failed:
                self.failed.append(self.since)
            if index is not None:
                self.indices.append(index)
            self.since, self.trace = self.since + 1, extended(self.trace, reply.trace)


class Begin(NamedTuple):
    """The request that starts an epoch, or goes on with it from a bookmark."""

    epoch: int
    shared_seed: int | None
    bookmark: Bookmark | None
    #: `loader.set_epoch` named it, which a worker's copy of the dataset has not heard.
    named: bool = False


class Replica:
    """Answers each request, a `Begin` or an index, with a `Reply`."""

    def __init__(self, recipe: Recipe, generators: Generators, in_trainer: bool = False) -> None:
        """In the trainer, the generators are not ours to move or to follow."""
        self._recipe, self._generators, self._in_trainer = recipe, generators, in_trainer
        self._snapshots = stateful.Snapshots(recipe.snapshot_every)
        self._fetcher: MapFetcher | StreamFetcher | None = None
        self._stateful = self._opening = False
        #: Why there is no fetcher: the error until it has been sent, and its text.
        self._obstacle: Exception | None = None
        self._obstacle_text = ""
        self._initialised = False
        self._seeded: States = {}
        self._reported: States = {}

    def initialise(self, worker_id: int, shared_seed: int | None) -> None:
        try:
            seed_pipe(self._recipe.dataset, shared_seed)
            if self._recipe.worker_init_fn is not None:
                self._recipe.worker_init_fn(worker_id)
            self._initialised = True
        except Exception as error:
            self._block(error, "Raised in worker_init_fn.")
        self._seeded = self._generators.read()

    def answer(self, request: Any) -> Reply:
        """An error in starting is the answer to the first request for a batch."""
        reply = Reply()
        if type(request) is Begin:
            try:
                if self._initialised:
                    self.begin(request, reply)
            except Exception as error:
                self._block(error, "Raised in starting to read the dataset.")
        elif self._fetcher is None:
            reply.error, self._obstacle = self._obstacle or RuntimeError(self._obstacle_text), None
        else:
            try:
                self._fetch(self._fetcher, request, reply)
            except Exception as error:
                reply.error = error
        return reply

    def _block(self, raised: Exception, note: str) -> None:
        self._fetcher, self._obstacle = None, noted(raised, note)
        self._obstacle_text = f"this worker could not start: {self._obstacle!r}"

    def _fetch(self, fetcher: MapFetcher | StreamFetcher, index: Any, reply: Reply) -> None:
        if self._opening:  # A generator draws at its first step, and the trainer may have by then.
            self._opening = False
            reply.opened_with = self._generators.only(self._reported).read()
        if self._stateful and self._recipe.iterable and self._snapshots.constant:
            reply.untraced = []
        try:
            fetcher.fetch(index, reply)
        finally:
            if self._stateful or self._recipe.iterable:
                if reply.ended or (self._stateful and self._snapshots.due()):
                    reply.snapshot = self._snapshot("ended" if reply.ended else "open")
                reply.replays = reply.snapshot is None
                if reply.untraced:
                    sample = reply.untraced.pop()
                    if reply.replays:  # Its `state_dict` has failed after all.
                        reply.trace = of_sample(sample)
            elif not self._in_trainer:
                reply.snapshot = self._snapshot("open")

    def _snapshot(self, stage: Stage) -> Snapshot | None:
        states = None
        if self._stateful:
            iterator = getattr(self._fetcher, "iterator", None)
            states = self._snapshots.take(self._recipe.dataset, iterator)
            self._stateful = states is not None
            if states is None and stage == "open" and self._recipe.iterable:
                return None
        if self._in_trainer:  # Only a replay needs the generators.
            replays = self._recipe.iterable and stage != "ended"
            replays = replays and (stage != "open" or self._snapshots.sparse)
            return self._generators.read() if replays else {}, states, stage
        now = self._generators.read()
        moved, self._reported = changed(self._reported, now), now
        return moved, states, stage

    def begin(self, begin: Begin, reply: Reply) -> None:
        recipe, last = self._recipe, self._fetcher
        if last is not None:
            seed_pipe(recipe.dataset, begin.shared_seed)
            if begin.named and stateful.has_method(recipe.dataset, "set_epoch"):
                recipe.dataset.set_epoch(begin.epoch)
        if begin.bookmark is not None:
            self._resume(begin.epoch, begin.bookmark)
            return
        self._stateful, self._reported = stateful.is_stateful(recipe.dataset), self._seeded
        # A new worker's dataset needs no state: the next one's will be the same.
        if last is not None or self._in_trainer:
            if isinstance(last, StreamFetcher):
                last.iterator = None
            reply.snapshot = self._snapshot("rewound" if getattr(last, "ended", 0) else "closed")
        self._open(begin.epoch)
        if self._in_trainer and reply.snapshot and reply.snapshot[0]:
            before = reply.snapshot[0]
            self._reported = dict(before.items() & self._generators.read().items())
            self._opening = True

    def _open(self, epoch: int, iterator: Any = None) -> MapFetcher | StreamFetcher:
        recipe = self._recipe
        if recipe.iterable:
            iterator = iter(recipe.dataset) if iterator is None else iterator
            self._fetcher = StreamFetcher(recipe, iterator)
        else:
            self._fetcher = MapFetcher(recipe, epoch)
        self._stateful = stateful.is_stateful(recipe.dataset) or stateful.is_stateful(iterator)
        return self._fetcher

    def _resume(self, epoch: int, mark: Bookmark) -> None:
        recipe, generators, iterator = self._recipe, self._generators, None
        wanted = self._reported = {**self._seeded, **mark.generators}
        with generators.borrowed({}) if self._in_trainer else nullcontext():
            if mark.states is None:
                pass
            elif not recipe.iterable or mark.stage == "closed":
                stateful.load(mark.states, recipe.dataset)
            elif mark.stage == "open":
                iterator = stateful.reopen(mark.states, recipe.dataset)
            else:
                stateful.load_ended(mark.states, recipe.dataset)
            generators.write(wanted)
            if recipe.iterable and mark.stage == "ended":
                self._fetcher = StreamFetcher(recipe, None)
                return
            self._replay(self._open(epoch, iterator), mark)

    def _replay(self, fetcher: MapFetcher | StreamFetcher, mark: Bookmark) -> None:
        name, trace = type(self._recipe.dataset).__name__, EMPTY
        if mark.since and not self._stateful:
            _log.warning(
                "%s has no state_dict and load_state_dict, so a resume reads %d batches again",
                *(name, mark.since),
            )
        for number in range(mark.since):
            reply = Reply()
            try:
                fetcher.fetch(mark.indices[number] if mark.indices else None, reply)
            except Exception:
                if number not in mark.failed:
                    raise
            if reply.ended and not reply.batch:
                raise StateMismatch(
                    f"a worker had made {mark.since} more batches when the state was saved, and "
                    f"its dataset now ends after {number}; resume with the same data"
                )
            trace = extended(trace, reply.trace)
        if is_other_data(mark.trace, trace):
            raise StateMismatch(
                f"{name} does not give the samples that it gave before the state was saved, so "
                f"the rest of that epoch is unknown. {stateful.HOW_TO_REPEAT}"
            )
        if mark.trace != trace:
            warnings.warn(
                f"{name} gives other values than before the state was saved. That is harmless if "
                "only its augmentation differs; if its order does, this epoch repeats and loses "
                f"samples. {stateful.HOW_TO_REPEAT}",
                RuntimeWarning,
                stacklevel=1,
            )


def seed_pipe(dataset: Any, shared_seed: int | None) -> None:
    """Give a DataPipe's shufflers the seed that all workers and ranks share."""
    if isinstance(dataset, IterDataPipe) and shared_seed is not None:
        apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))
