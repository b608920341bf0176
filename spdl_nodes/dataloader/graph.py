"""`sn.DataLoader(node)`: a graph, for code that demands a DataLoader."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from spdl_nodes.nodes.node import Node

#: Arguments that a graph has its own way for: the values that leave it alone, and that way.
_INSTEAD: dict[str, tuple[tuple[Any, ...], str]] = {
    "batch_size": ((1, None), ".batch(size)"),
    "shuffle": ((None, False), ".shuffle()"),
    "sampler": ((None,), ".shuffle(), .sample() or .shard()"),
    "batch_sampler": ((None,), ".batch() or .aggregate()"),
    "num_workers": ((0,), "workers= on its stages, and .prefetch()"),
    "collate_fn": ((None,), ".collate(fn)"),
    "drop_last": ((False,), ".batch(size, drop_last=True)"),
    "timeout": ((0,), "timeout= on a stage"),
    "generator": ((None,), "seed= on its operations"),
    "on_error": (("raise",), "on_error= on a stage"),
}


class Graph(IterableDataset[Any]):
    """Iterable, so that trainers do not give the loader a sampler."""

    def __init__(self, node: Node[Any]) -> None:
        self.node = node

    def __iter__(self) -> Iterator[Any]:
        return iter(self.node)

    def __len__(self) -> int:
        return len(self.node)


def unchanged(batch: Any) -> Any:
    return batch


def as_dataset(dataset: Node[Any] | Graph, arguments: dict[str, Any]) -> Graph:
    """Raise if an argument asks for something that the graph would not do."""
    if isinstance(dataset, Graph):  # A trainer is building the loader again from its attributes.
        return dataset
    for name, (neutral, way) in _INSTEAD.items():
        if arguments[name] not in neutral:
            raise ValueError(
                f"a DataLoader runs a graph as it is, so {name}={arguments[name]!r} would have no "
                f"effect; give the graph {way} instead"
            )
    return Graph(dataset.pin_memory() if arguments["pin_memory"] else dataset)
