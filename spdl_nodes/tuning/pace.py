"""How fast a loop over a graph goes, and how fast it would go if loading cost nothing."""

from collections.abc import Callable, Iterator
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

from spdl_nodes.engine.errors import whole_number
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.source import source
from spdl_nodes.tuning.copies import (
    detached,
    fresh,
    graph_of,
    on_copies,
    require_rereadable,
    unnoticed,
)

T = TypeVar("T")
Step = Callable[[Any], object]

_WARM_UP = 0.2
# Items can come in bursts, one from each worker. A few more than a burst are worth a longer wait.
_FEW, _PATIENCE = 16, 4


def replay(node: Node[T], batches: int = 4) -> Node[T]:
    """Return a graph as long as `node` that gives its first `batches` items over and over.

    Train on it for a minute to see the ceiling: the most that any loader could give this trainer.
    If `node` has no `len()`, it has no end.

    >>> list(replay(sn.source(range(5)), batches=2))
    [0, 1, 0, 1, 0]
    """
    graph, count = graph_of(node), whole_number("batches", batches, least=1)
    require_rereadable(graph)
    with unnoticed(), on_copies(detached(graph)) as running:
        kept = list(islice(epochs(running, 1), count))
    endless = source(kept).repeat()
    length = graph._length()
    sized = endless if length is None or graph._is_endless() else endless.take(length)
    return sized.map(fresh, name="replay")


def epochs(node: Node[T], count: int | None = None) -> Iterator[T]:
    """Yield the items of `count` epochs, or of one after another."""
    while count is None or (count := count - 1) >= 0:
        empty = True
        for item in node:
            empty = False
            yield item
        if empty:
            raise ValueError("the graph gave no item, so there is nothing to measure")


def pace(
    items: Iterator[Any], seconds: float, step: Step | None, warm: Callable[[], object] = tuple
) -> float:
    """Return the items a second that a loop takes, once it is warm. It calls `warm` then."""
    _loop(items, 0, 1, step)
    _loop(items, _WARM_UP * seconds, 1, step)
    warm()
    return _loop(items, seconds, _FEW, step)


def _loop(items: Iterator[Any], seconds: float, few: int, step: Step | None) -> float:
    count, elapsed, started = 0, 0.0, perf_counter()
    for item in items:
        if step is not None:
            step(item)
        del item
        count, elapsed = count + 1, perf_counter() - started
        if elapsed >= seconds and (count >= few or elapsed >= _PATIENCE * seconds):
            break
    return count / elapsed if count else 0.0


def ceiling(graph: Operation[Any], seconds: float, step: Step) -> float:
    """Return the rate of `step` on cached items."""
    return pace(epochs(replay(graph)), seconds, step)
