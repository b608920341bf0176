"""The iterable that Lightning validates, tests or predicts on."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from spdl_nodes.adapters.graphs import (
    Placement,
    compare_ranks,
    for_evaluation,
    length_on,
    shards,
    steps_or_raise,
)
from spdl_nodes.lightning._counters import graph_epoch, is_asking_all_ranks
from spdl_nodes.lightning._package import pl
from spdl_nodes.nodes.auto_shard import has_equal_lengths, is_sharded
from spdl_nodes.nodes.node import Node


class EvaluationFeed:
    """Gives each sample to one rank, so some ranks may take a step less than others."""

    def __init__(
        self, name: str, node: Node[Any], trainer: pl.Trainer | None, placement: Placement
    ) -> None:
        self._name, self._trainer = name, trainer
        in_lockstep = trainer is not None and placement[1] > 1 and _shards_weights(trainer)
        pads = in_lockstep and is_sharded(node)
        self.node = for_evaluation(node, placement, "pad" if pads else "exact")
        longest, shortest = length_on(self.node, 0), length_on(self.node, -1)
        if is_asking_all_ranks():
            longest, shortest = compare_ranks(self.node)
        equal = has_equal_lengths(self.node) or (longest is not None and longest == shortest)
        if in_lockstep and not equal:
            raise ValueError(
                f"the {name} graph may give ranks different numbers of batches, and with sharded "
                "weights they would wait for each other for ever. Add .shard(tail='mask'), which "
                "gives (batch, valid), or .shard(), which repeats a few samples."
            )
        if trainer is not None and placement[1] > 1 and "reduce" not in vars(trainer.strategy):
            vars(trainer.strategy)["reduce"] = _FractionalMean(trainer.strategy.reduce)
        # Lightning skips the hooks on a rank without batches, and logged metrics wait for it.
        self._may_be_empty = name != "predict" and not equal and placement[1] > 1
        if self._may_be_empty and longest is not None:
            self._may_be_empty = False
            if longest and not shortest:
                raise self._empty_rank()

    def __len__(self) -> int:
        return steps_or_raise(self.node)

    def __iter__(self) -> Iterator[Any]:
        trainer = self._trainer
        if trainer is not None:  # As Lightning does for samplers. Sanity checks must not count.
            self.node.set_epoch(graph_epoch(trainer, trainer.current_epoch))
        batches = iter(self.node)
        if self._may_be_empty and trainer is not None and _is_evaluating(trainer):
            first = [batch for _, batch in zip(range(1), batches, strict=False)]
            count = torch.tensor(len(first), device=trainer.strategy.root_device)
            if 0 < trainer.strategy.reduce(count, reduce_op="sum") < trainer.world_size:
                raise self._empty_rank()
            self._may_be_empty = False
            while first:
                yield first.pop()
        yield from batches

    def _empty_rank(self) -> ValueError:
        ranks = max((each._placement()[1] for each in shards(self.node)), default="all")
        return ValueError(
            f"the {self._name} graph has too few samples to give each of {ranks} ranks a batch. "
            "Use fewer devices, or .shard(tail='mask'), which pads and gives (batch, valid)."
        )


class _FractionalMean:
    """A strategy's `reduce`, except that the mean of whole numbers is not rounded down.

    `self.log(sync_dist=True)` divides by the ranks' mean count of samples, which Lightning keeps as
    an integer. With 3, 2 and 2 samples it would divide by 2, and report an accuracy of 1.17.
    """

    def __init__(self, reduce: Callable[..., Any]) -> None:
        self._reduce = reduce

    def __call__(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        is_count = isinstance(tensor, torch.Tensor) and tensor.dtype == torch.int64
        if is_count and not tensor.dim() and reduce_op in ("mean", "avg"):
            tensor = tensor.float()
        return self._reduce(tensor, group=group, reduce_op=reduce_op)

    def __eq__(self, other: object) -> bool:
        """Lightning refuses a metric that is logged again with another function."""
        return other is self or other == self._reduce


def _is_evaluating(trainer: pl.Trainer) -> bool:
    return trainer.evaluating or trainer.sanity_checking


def _shards_weights(trainer: pl.Trainer) -> bool:
    kinds = pl.strategies.FSDPStrategy, pl.strategies.ModelParallelStrategy
    return isinstance(trainer.strategy, kinds) or getattr(trainer.strategy, "zero_stage_3", False)
