"""Copies of graphs and items that can be run and changed without touching the user's."""

import copy
import dataclasses
import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from spdl_nodes.engine.errors import describe
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.source import IndexedSource, source
from spdl_nodes.nodes.staged import Staged
from spdl_nodes.nodes.transform import Map
from spdl_nodes.nodes.watching import unwatched

# A cache would be filled, or hide the work before it. `sync_ranks` would wait for other ranks.
_SHARED = ("cache", "sync_ranks")
#: The name of the stage that `on_copies` adds.
COPYING = "copying the samples"


def graph_of(subject: Any) -> Operation[Any]:
    """Return a node's graph, or the graph that does a DataLoader's work."""
    if isinstance(subject, DataLoader):
        subject = _as_node(subject)
    if not isinstance(subject, Node):
        raise TypeError(
            f"expected a node or a DataLoader, got {describe(subject)}; wrap it in sn.source(...)"
        )
    return subject._as_operation()


def _as_node(loader: DataLoader[Any]) -> Node[Any]:
    dataset = loader.dataset
    if isinstance(dataset, Node):
        return dataset
    node, size = source(dataset), getattr(loader.batch_sampler, "batch_size", loader.batch_size)
    if not isinstance(dataset, IterableDataset):
        node = node.shuffle()
    if size is None and loader.batch_sampler is not None:
        raise TypeError("this DataLoader's batch_sampler has no batch_size; write it as a graph")
    backend = getattr(loader, "backend", "process") if loader.num_workers else "thread"
    node = node if size is None else node.batch(size)
    options: Any = {"workers": loader.num_workers, "backend": backend}
    return node.collate(loader.collate_fn, **options)


def detached(graph: Operation[Any]) -> Operation[Any]:
    """Return `graph` without the parts that reach beyond one run of it, such as its hooks."""
    return graph._rebuilt(lambda node: node.input if node._kind in _SHARED else unwatched(node))


def on_copies(graph: Operation[Any]) -> Operation[Any]:
    """Return `graph` over copies of its lists' samples, which a function may take apart."""

    def copying(node: Operation[Any]) -> Operation[Any]:
        samples = node._dataset if isinstance(node, IndexedSource) else None
        if type(samples) in (list, tuple) and samples and isinstance(samples[0], dict | list):
            return Map(node, fresh, {"name": COPYING})
        return node

    return graph._rebuilt(copying)


def require_rereadable(graph: Operation[Any]) -> None:
    if once := read_once(graph):
        raise ValueError(
            f"{once[0]._label()} keeps its own position, so measuring would take items from the "
            "graph. Give sn.source a list or a generator function, or set SPDL_NODES_DIAGNOSE=1"
        )


def read_once(graph: Operation[Any]) -> list[Operation[Any]]:
    return [node for node in graph._walk() if getattr(node, "_claim", None) is not None]


def takes_workers(node: Operation[Any]) -> bool:
    internal = node._transparent or node._kind in ("router", "unbatch")
    return isinstance(node, Staged) and not internal


def with_options(node: Operation[Any], **options: Any) -> Operation[Any]:
    """Return a copy of a stage with other `Options`."""
    twin = copy.copy(node)
    vars(twin)["_settings"] = dataclasses.replace(vars(node)["_settings"], **options)
    return twin


def fresh(item: Any, depth: int = 0) -> Any:
    """Copy an item's containers, which functions often change in place, but not its arrays."""
    if depth > 4:
        return item
    if isinstance(item, dict):
        twin = copy.copy(item)
        for key, value in item.items():
            twin[key] = fresh(value, depth + 1)
        return twin
    if type(item) in (list, tuple):
        flat = not item or type(item[0]) in (int, float, str)
        return type(item)(item if flat else (fresh(each, depth + 1) for each in item))
    return copy.copy(item) if dataclasses.is_dataclass(item) else item


@contextmanager
def unnoticed() -> Iterator[None]:
    """Put the global generators back afterwards, and log no failure once for every run."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    logger = logging.getLogger("spdl_nodes")

    def is_other(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("stage %r")

    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
