"""Runs a graph briefly, and keeps some of the items that enter each of its stages."""

import copy
import threading
from time import perf_counter
from typing import Any

from spdl_nodes.engine.auto import weigh
from spdl_nodes.engine.indices import is_endless
from spdl_nodes.nodes.batch import Batch
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.outline import identity
from spdl_nodes.nodes.rearranging import Rearranging
from spdl_nodes.nodes.transform import Map
from spdl_nodes.tuning.copies import fresh, on_copies, takes_workers, with_options

_MOST_ITEMS, _MOST_BYTES = 128, 128 << 20


class Sample:
    """A map function that keeps the first items to pass through it."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.seen, self._bytes = 0, 0.0
        self._lock = threading.Lock()

    @property
    def full(self) -> bool:
        return len(self.items) >= _MOST_ITEMS or self._bytes >= _MOST_BYTES

    def __call__(self, item: Any) -> Any:
        with self._lock:
            self.seen += 1
            if not self.full:
                self.items.append(fresh(item))
                self._bytes += weigh(item)
        return item


def works_on_items(node: Operation[Any]) -> bool:
    """Whether `node` is a stage that can run alone, on copies of its input's items."""
    if takes_workers(node):
        return True
    plumbing = isinstance(node, Rearranging) or node._kind in ("route", "fork", "unbatch")
    return len(node.inputs) == 1 and node._replays and not plumbing and not node._streams_files


def feeder(node: Operation[Any]) -> Operation[Any]:
    """Return the node whose items a stage is measured in."""
    return node.input.input if _takes_samples(node) else node.input


def fed_by(node: Operation[Any], items: Operation[Any]) -> Operation[Any]:
    """Return a copy of a stage that takes `items` in place of its `feeder`."""
    twin = copy.copy(node)
    if _takes_samples(node):
        items = Batch(items, node.input._batch_sizes()[0], drop_last=False)
    twin.inputs = (items,)
    return twin


def _takes_samples(node: Operation[Any]) -> bool:
    return node._kind == "fields" and isinstance(node.input, Batch)


def capture(graph: Operation[Any], epoch: int, seconds: float) -> tuple[dict[int, Sample], int]:
    """Return each stage's inputs by its `identity`, and how many items the graph gave for them."""
    samples: dict[int, Sample] = {}

    def recording(node: Operation[Any]) -> Operation[Any]:
        if node._kind == "prefetch":
            return node.input
        if not works_on_items(node):
            return node
        sample, workers = samples.setdefault(identity(node), Sample()), 0
        if takes_workers(node):
            workers = vars(node)["_settings"].worker_count()
            node = with_options(node, workers=workers, backend="thread")
        # The source is read by the first stage after it, which is now this map.
        return fed_by(node, Map(feeder(node), sample, {"workers": workers}))

    # A bucket takes many items before its first, so only a longer run shows how many go to one.
    must_count = any(node._count_varies for node in graph._walk())
    count, deadline = 0, None
    with on_copies(graph._rebuilt(recording)) as running:
        running.set_epoch(epoch)
        for _ in running:
            count, deadline = count + 1, deadline or perf_counter() + seconds
            enough = not must_count and all(sample.full for sample in samples.values())
            if enough or perf_counter() > deadline:
                break
    if not count:
        raise ValueError("the graph gave no item, so there is nothing to measure")
    return samples, count


def share_of(node: Operation[Any], graph: Operation[Any]) -> float | None:
    """Return how many items `node` gives for each of the graph's, if the way between shows it."""
    if identity(node) == identity(graph):
        return 1.0
    if len(graph.inputs) == 1:
        own = graph._batch_sizes()[0] if isinstance(graph, Batch) else 1
        # What a stage may skip is too rare to matter here.
        steady = not graph._count_varies or graph._kind in ("map", "random_map", "fields")
        known = isinstance(graph, Rearranging | Batch) or graph._kind == "prefetch"
        if not (known or (steady and hasattr(graph, "_settings"))):
            return None
        below = share_of(node, graph.input)
        return below and below * own
    lengths = [each._length() or 0 for each in graph.inputs]
    if graph._kind not in ("zip", "concat") or not all(lengths) or is_endless(max(lengths)):
        return None
    parts = [1.0 if graph._kind == "zip" else length / sum(lengths) for length in lengths]
    shares = [share_of(node, each) or 0 for each in graph.inputs]
    return sum(part * share for part, share in zip(parts, shares, strict=True)) or None
