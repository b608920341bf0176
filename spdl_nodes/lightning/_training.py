"""The iterable that Lightning trains on."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from spdl_nodes.adapters.graphs import state_in_epoch, steps_or_raise
from spdl_nodes.adapters.place import TrainerPlace
from spdl_nodes.engine.errors import StateMismatch
from spdl_nodes.lightning import _counters
from spdl_nodes.lightning._package import pl
from spdl_nodes.nodes.node import Node

# The batch in training, and the one that Lightning fetches ahead from a graph without a length.
_MOST_AHEAD = 2


class TrainingFeed:
    """Gives the trainer's current epoch, and knows how much of it has been trained on.

    Lightning makes several iterators for an epoch, may take a batch from one and drop it, and
    hooks make more to look at samples. So each gives the same batches, whatever the others did.
    """

    def __init__(self, node: Node[Any], trainer: pl.Trainer | None) -> None:
        self.node, self.trainer = node, trainer
        self._step_fetches = trainer is not None and _step_fetches(trainer)
        #: The trainer's epoch according to the checkpoint, until the trainer itself knows it.
        self._resumed_in: int | None = None
        self._last: TrainerPlace | None = None
        #: The iterator that moved the graph last, or None if it is at the start.
        self._reader: object = None
        self._begin(TrainerPlace(0, 0, self._total(), node.state_dict()))

    def __len__(self) -> int:
        return steps_or_raise(self.node)

    def __iter__(self) -> Iterator[Any]:
        epoch = self._epoch()
        if epoch == self._resumed_in and epoch < self._start.epoch:
            return iter(())
        self._enter(epoch)
        return self._batches(self._start)

    def state_dict(self) -> dict[str, Any]:
        """Tell Lightning that this can resume. It would give rank 0's state to every rank, and
        often not load it, so the real one is in the data module's."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """See `state_dict`."""

    def resume(self, place: TrainerPlace, trainer_epoch: int) -> None:
        self._resumed_in = trainer_epoch
        self._begin(place)
        self._reader = object()

    def retire(self) -> None:
        """Keep the place that `fit` ended at, whatever becomes of the trainer's counters."""
        self._last = self._last or self.place()

    @property
    def retired(self) -> bool:
        return self._last is not None

    def change_graph(self, node: Node[Any]) -> None:
        """Go on with `node`, which between epochs may be quite another graph."""
        if (epoch := self._epoch()) != self._resumed_in:
            self._enter(epoch)
        self.node.close()
        self.node, self._reader = node, object()
        try:
            node.load_state_dict(self._start.state)
        except StateMismatch:
            if self._start.batches:
                raise
            node.set_epoch(_counters.graph_epoch(self.trainer, self._start.epoch))
            self._begin(replace(self._start, state=node.state_dict()))

    def place(self) -> TrainerPlace:
        """Return the place after the last batch that the weights have learnt from."""
        if self._last is not None:
            return self._last
        start, done, total = self._start, self._trained(), self._total()
        if self._is_over(done):
            if _counters.overfits(self.trainer):
                state = copy.copy(self.node).state_dict()
            else:
                state = state_in_epoch(self.node, self._states[done], start.epoch + 1)
            return TrainerPlace(start.epoch + 1, 0, total, state)
        # A checkpoint holds no gradients, so batches that are only accumulated must come again.
        kept = max(done - done % self._accumulation(), start.batches)
        return TrainerPlace(start.epoch, kept, total - (done - kept), self._states[kept])

    def _begin(self, start: TrainerPlace) -> None:
        self._start, self._given = start, start.batches
        #: The state after each of the batches near the one in training, by their count.
        self._states = {start.batches: start.state}
        self._end: int | None = None
        self._reader = None

    def _enter(self, epoch: int) -> None:
        if epoch != self._start.epoch:
            if _counters.overfits(self.trainer):  # A state that was just loaded would stay.
                self.node.load_state_dict(copy.copy(self.node).state_dict())
            self.node.set_epoch(_counters.graph_epoch(self.trainer, epoch))
            self._begin(TrainerPlace(epoch, 0, self._total(), self.node.state_dict()))

    def _batches(self, start: TrainerPlace) -> Iterator[Any]:
        me, count, state = object(), start.batches, start.state
        while self.trainer is None or count < (self.trainer.num_training_batches or count + 1):
            if self._reader is not me:
                if self._reader is not None:
                    self.node.load_state_dict(state)
                    self.node.set_epoch(_counters.graph_epoch(self.trainer, start.epoch))
                self._reader, items = me, iter(self.node)
            try:
                batch = next(items)
            except StopIteration:
                self._end = count
                return
            count, state = count + 1, self.node.state_dict()
            self._remember(count, state)
            yield batch
            del batch

    def _remember(self, count: int, state: Mapping[str, Any]) -> None:
        self._given = count
        done = self._trained()
        if count <= done + _MOST_AHEAD:
            self._states[count] = state
            oldest = done - self._accumulation()
            self._states = {key: each for key, each in self._states.items() if key >= oldest}
            # The tuner winds the trainer's counters back.
            self._states[self._start.batches] = self._start.state

    def _is_over(self, done: int) -> bool:
        if done == self._end:
            return True
        if self.trainer is None or done == self._start.batches:
            return False
        return done >= self.trainer.num_training_batches or _counters.ended_by_hook(self.trainer)

    def _epoch(self) -> int:
        if self.trainer is None:
            moved = self._given > self._start.batches or self._end is not None
            return self._start.epoch + moved
        if self._resumed_in is not None and _counters.loading(self.trainer):
            return self._resumed_in
        return self.trainer.current_epoch

    def _total(self) -> int:
        if self.trainer is None:
            return 0
        if self._resumed_in is not None and _counters.loading(self.trainer):
            return self._start.total
        return _counters.batches_trained(self.trainer)

    def _trained(self) -> int:
        if self.trainer is None or self._step_fetches:
            return self._given
        return self._start.batches + self._total() - self._start.total

    def _accumulation(self) -> int:
        if self.trainer is None or self._step_fetches:
            return 1
        return self.trainer.accumulate_grad_batches


def _step_fetches(trainer: pl.Trainer) -> bool:
    """Whether `training_step` takes an iterator, from which it may fetch any number of batches."""
    return "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters
