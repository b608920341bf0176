"""A graph, behaving as the loaders that accelerate prepares."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, send_to_device

from spdl_nodes.adapters import graphs
from spdl_nodes.adapters.place import gathered
from spdl_nodes.nodes.auto_shard import has_equal_lengths
from spdl_nodes.nodes.checkpoint import Checkpoint
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.state import Tie


@dataclass(frozen=True)
class Step:
    batch: Any
    #: The graph's state after it.
    state: Mapping[str, Any] | None = None
    #: How many rows at its end are repeats that keep the ranks even. None means all.
    padding: int | None = 0


class GraphLoader:
    """Moves batches to the device, and tells accelerate which is the last."""

    #: `gather_for_metrics` asks for it. Ours does not use it.
    remainder = -1

    def __init__(self, accelerator: Accelerator, node: Node[Any]) -> None:
        self.node, self._accelerator = node, accelerator
        self.end_of_dataloader = False
        self._step: Step | None = None
        self._most_rows = 0

    def __len__(self) -> int:
        return graphs.steps_or_raise(self.node)

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        self.end_of_dataloader = False
        accelerator.gradient_state._add_dataloader(self)
        try:
            steps = self._steps()
            following = next(steps, None)
            while (step := following) is not None:
                following = next(steps, None)
                self._step, self.end_of_dataloader = step, following is None
                self._most_rows = max(self._most_rows, self.rows() or 0)
                if accelerator.device_placement:
                    yield send_to_device(step.batch, accelerator.device, accelerator.non_blocking)
                else:
                    yield step.batch
            self._step = None
        finally:
            accelerator.gradient_state._remove_dataloader(self)

    def _compare_ranks(self) -> None:
        """Check that the ranks divide one input, and learn their lengths. All must call it."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop the workers. A new loop starts them again."""
        self.node.close()

    def rows(self) -> int | None:
        """Return the size of the batch that was given last, if it holds tensors."""
        return next(_first_sizes(self._step and self._step.batch), None)

    def real_rows(self, count: int) -> int:
        """Return how many of `count` results for the last batch are for samples that count."""
        mine = self._accelerator.process_index % ranks_per_replica(self._accelerator) == 0
        if self._step is None or self._step.padding is None or not mine:
            return 0
        rows = self.rows() or count
        if count == self._most_rows:  # `loss.repeat(batch_size)` is too long for a short batch.
            count = min(count, rows)
        is_summary = count == 1 < rows
        return count if is_summary else max(count - self._step.padding, 0)

    def _steps(self) -> Iterator[Step]:
        raise NotImplementedError


class TrainingLoader(GraphLoader):
    """Takes as many steps as the other ranks, and has a state."""

    def __init__(self, accelerator: Accelerator, node: Node[Any], strict: bool = True) -> None:
        super().__init__(accelerator, graphs.for_training(node, placement(accelerator)))
        self._strict = strict
        root, shards = self.node._as_operation(), graphs.shards(self.node)
        #: Each rank's last item can be told from the cursor.
        traceable = len(shards) == 1 and root._tie() == Tie.NOTHING and root._is_even()
        self._shard = shards[0] if traceable and graphs.length(root) is not None else None
        self._warns = self._shard is None and placement(accelerator)[1] > 1

    @property
    def epoch(self) -> int:
        """The number of the current epoch, from 0."""
        return self.node.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless a state that was just loaded is in it."""
        self.node.set_epoch(epoch)
        self._step, self.end_of_dataloader = None, False

    def state_dict(self) -> dict[str, Any]:
        """Return the states of all ranks. Every rank must call it, as `save_state` does."""
        return gathered(self.node, self.own_state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        Checkpoint(self.node, strict=self._strict).load_state_dict(state)
        self._step, self.end_of_dataloader = None, False

    def own_state(self) -> Mapping[str, Any]:
        step = self._step
        is_ahead = step is not None and not self.end_of_dataloader
        return step.state if is_ahead and step and step.state else self.node.state_dict()

    def real_rows(self, count: int) -> int:
        if self._warns:
            self._warns = False
            warnings.warn(
                "this graph was prepared for training, so a few samples may be left out or "
                "repeated to keep the ranks even. For exact metrics, use "
                "sn.hf.prepare(accelerator, graph, evaluation=True).",
                RuntimeWarning,
                stacklevel=2,
            )
        return super().real_rows(count)

    def _compare_ranks(self) -> None:
        graphs.agree_on_steps(self.node)

    def _steps(self) -> Iterator[Step]:
        for batch in self.node:
            yield Step(batch, self.node.state_dict(), int(self._ends_in_padding()))

    def _ends_in_padding(self) -> bool:
        if self._shard is None or self._shard._tail != "pad":
            return False
        rank, world_size = self._shard._placement()
        taken: int = self.node._driver.place().cursor.get("index", 0)
        return taken - world_size + rank >= self._shard.input._size()


class EvaluationLoader(GraphLoader):
    """Gives each sample to one rank. A rank that runs out repeats a batch, which does not count."""

    def __init__(self, accelerator: Accelerator, node: Node[Any]) -> None:
        super().__init__(accelerator, graphs.for_evaluation(node, placement(accelerator)))
        self._epoch, self._longest = 0, graphs.length_on(self.node, 0)

    def __len__(self) -> int:
        return super().__len__() if self._longest is None else self._longest

    def _compare_ranks(self) -> None:
        self._longest, _ = graphs.compare_ranks(self.node)

    def set_epoch(self, epoch: int) -> None:
        """Choose the random draws. Without this, every evaluation has the same."""
        self._epoch = epoch

    def _steps(self) -> Iterator[Step]:
        self.node.set_epoch(self._epoch)
        if self._accelerator.num_processes == 1 or has_equal_lengths(self.node):
            return map(Step, self.node)
        return self._evened(self.node)

    def _evened(self, batches: Iterable[Any]) -> Iterator[Step]:
        accelerator, steps = self._accelerator, map(Step, batches)
        last: Step | None = None
        while True:
            step = next(steps, None)
            have = accelerator.gather(torch.tensor([int(step is not None)]).to(accelerator.device))
            if not have.any():
                return
            if last is None and not have.all():  # Some rank has nothing at all to repeat.
                lent = [step and send_to_device(step.batch, "cpu")]
                last = Step(broadcast_object_list(lent, int(have.argmax()))[0])
            last = step or last
            assert last is not None
            yield step or Step(last.batch, padding=None)


def _first_sizes(batch: Any) -> Iterator[int]:
    if isinstance(batch, torch.Tensor) and batch.dim():
        yield len(batch)
    elif isinstance(batch, Mapping | list | tuple):
        for member in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _first_sizes(member)


def ranks_per_replica(accelerator: Accelerator) -> int:
    """Return how many neighbouring ranks read the same data, under tensor parallelism."""
    mesh = accelerator._prepare_device_mesh()
    names = [] if mesh is None else [name for name in ("tp", "cp") if name in mesh.mesh_dim_names]
    return math.prod(mesh[name].size() for name in names)


def placement(accelerator: Accelerator) -> graphs.Placement:
    peers = ranks_per_replica(accelerator)
    return accelerator.process_index // peers, accelerator.num_processes // peers
