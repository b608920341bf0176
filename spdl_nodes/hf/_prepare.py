"""`prepare`."""

from typing import Any

from accelerate import Accelerator

from spdl_nodes.adapters.graphs import graph_of
from spdl_nodes.dataloader.loader import DataLoader
from spdl_nodes.hf import _gather
from spdl_nodes.hf._data_loaders import PreparedDataLoader
from spdl_nodes.hf._graph_loaders import EvaluationLoader, GraphLoader, TrainingLoader
from spdl_nodes.nodes.node import Node


def prepare(
    accelerator: Accelerator, *objects: Any, evaluation: bool = False, strict: bool = True
) -> Any:
    """Do what `accelerator.prepare(*objects)` does, but keep graphs and `sn.DataLoader`s.

    They are sharded, their batches go to the device, and `save_state` holds every rank's place in
    them. With `evaluation=True` they have no state, and `gather_for_metrics` gives each sample of
    any graph once. With `strict=False` a stream resumes on another number of ranks too, and may
    repeat samples.

    What it returns for each is an iterable with `len`, `set_epoch` and `close`, and unless it is
    for evaluation also `epoch`, `state_dict` and `load_state_dict`.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(
            f"the first argument must be the Accelerator, got {type(accelerator).__name__}: "
            "sn.hf.prepare(accelerator, model, optimizer, loader)"
        )
    others = [each for each in objects if not is_ours(each)]
    done = accelerator.prepare(*others) if others else ()
    prepared_others = iter([done] if len(others) == 1 else done)
    results = []
    for each in objects:
        if is_ours(each):
            results.append(prepare_one(accelerator, each, evaluation, strict))
            if isinstance(results[-1], GraphLoader):
                results[-1]._compare_ranks()
            if not evaluation:
                accelerator.register_for_checkpointing(results[-1])
        else:
            results.append(next(prepared_others))
    return results[0] if len(results) == 1 else tuple(results)


def is_ours(given: object) -> bool:
    return isinstance(given, Node | DataLoader)


def prepare_one(
    accelerator: Accelerator, given: Any, evaluation: bool = False, strict: bool = True
) -> Any:
    if (node := graph_of(given)) is None:
        return PreparedDataLoader(accelerator, given)
    if accelerator.num_processes > 1 and accelerator.split_batches:
        raise ValueError(
            "each rank makes its own batches of a graph, so split_batches=True cannot work; turn "
            "it off, and divide the graph's batch size by accelerator.num_processes"
        )
    _gather.teach(accelerator)
    if evaluation:
        return EvaluationLoader(accelerator, node)
    return TrainingLoader(accelerator, node, strict)
