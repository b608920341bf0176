"""Check a graph, or a node of your own, against the library's promises."""

import copy
import dataclasses
import gc
import glob
import json
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spdl_nodes.engine.errors import describe
from spdl_nodes.io._arrow import is_table
from spdl_nodes.nodes.foreign import Stepped
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.staged import Staged
from spdl_nodes.nodes.state import as_json

__all__ = ["check_node"]

_EPOCHS = 2
_MAX_ITEMS = 2000
_TUNABLE = ("map", "random_map", "filter", "flat_map", "collate", "fields")


def check_node(
    node: Node[Any] | Callable[[], Node[Any]],
    *,
    workers: Sequence[int] = (0, 1, 3),
    backends: Sequence[Any] = ("thread", "process"),
) -> list[list[Any]]:
    """Raise `AssertionError` unless the graph keeps its promises; return two epochs' items.

    It checks that a resume at every position of two epochs equals the uninterrupted run, that
    `len` is right, that kept items do not change, that giving every transform each of `workers`
    on each of `backends` changes nothing, and that no thread, process or descriptor is left.
    Under `ordered=False` it checks that nothing is lost or repeated.

    The time grows with the square of the epoch's length, so use a small input. For a graph over a
    torchdata node, pass a function that builds it.

    >>> check_node(sn.source(range(3)).map(str), backends=["thread"])
    [['0', '1', '2'], ['0', '1', '2']]
    """
    build = partial(copy.copy, node) if isinstance(node, Node) else node
    before = _resources()
    checker = _Checker(build)
    checker.check_resumes(build, "as built", stride=1)
    nodes = list(build()._as_operation()._walk())
    if any(isinstance(each, Stepped) for each in nodes):
        stepwise = _Checker(partial(_snapshotting_always, build))
        stepwise.check_resumes(build, "from its own get_state()", stride=1)
    tunable = any(each._kind in _TUNABLE for each in nodes)
    for backend in backends if tunable else ():
        counts = workers if backend == "thread" else [count for count in workers if count][-1:]
        for count in counts:
            retuned = partial(_retuned, build, count, backend)
            label = f"with workers={count}, backend={backend!r}"
            checker.compare(_record(retuned())[0], checker.epochs, label)
            # Starting other workers is slow, so those resume once, in the middle.
            checker.check_resumes(retuned, label, stride=3 if backend == "thread" else None)
    # The workers of an executor are its owner's to end.
    if not _uses_executor(build(), backends) and _resources() - before:
        gc.collect()  # Only now, because it is slow.
        if leaked := _resources() - before:
            raise AssertionError(f"left behind after close(): {', '.join(sorted(leaked))}")
    return checker.epochs


class _Checker:
    def __init__(self, build: Callable[[], Node[Any]]) -> None:
        graph = build()
        nodes = graph._as_operation()._walk()
        self._ordered = all(each._settings.ordered for each in nodes if isinstance(each, Staged))
        self.epochs, self._states = _record(graph)
        with suppress(TypeError):
            if (length := len(graph)) != len(self.epochs[0]):
                raise AssertionError(f"len() is {length}, but an epoch has {len(self.epochs[0])}")

    def check_resumes(self, build: Callable[[], Node[Any]], label: str, stride: int | None) -> None:
        states = self._states[::stride] if stride else [self._states[len(self._states) // 4]]
        for epoch, taken, state in states:
            done = [*self.epochs[:epoch], self.epochs[epoch][:taken]]
            with build() as graph:
                graph.load_state_dict(state)
                graph.set_epoch(epoch)
                done[-1] += graph
                done += [list(graph) for _ in range(epoch + 1, _EPOCHS)]
            self.compare(done, self.epochs, f"{label}, resumed after {taken} of epoch {epoch}")
            if stride == 1 and taken == len(self.epochs[epoch]) and epoch + 1 < _EPOCHS:
                with build() as graph:
                    graph.load_state_dict(state)
                    rolled = [*self.epochs[: epoch + 1], list(graph)]
                self.compare(rolled, self.epochs, f"{label}, resumed at the end of epoch {epoch}")

    def compare(self, got: list[list[Any]], wanted: list[list[Any]], label: str) -> None:
        for epoch, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
            if not self._ordered:
                if Counter(_members(ours)) != Counter(_members(theirs)):
                    raise AssertionError(f"{label}: epoch {epoch} has lost or repeated items")
                continue
            for place, (item, other) in enumerate(zip(ours, theirs, strict=False)):
                if _frozen(item) != _frozen(other):
                    raise AssertionError(
                        f"{label}: item {place} of epoch {epoch} is {describe(item)}, "
                        f"but it was {describe(other)}"
                    )
            if len(ours) != len(theirs):
                raise AssertionError(
                    f"{label}: epoch {epoch} has {len(ours)} items, but it had {len(theirs)}"
                )


def _record(graph: Node[Any]) -> tuple[list[list[Any]], list[tuple[int, int, Any]]]:
    """Return two epochs, and the state at each place in them with the count of items before it."""
    epochs, states, as_received = [], [(0, 0, _stored(graph.state_dict()))], []
    with graph:
        for epoch in range(_EPOCHS):
            items = []
            for item in islice(graph, _MAX_ITEMS + 1):
                items.append(item)
                as_received.append(_frozen(item))
                states.append((epoch, len(items), _stored(graph.state_dict())))
            if len(items) > _MAX_ITEMS:
                raise ValueError(
                    f"check_node takes epochs of up to {_MAX_ITEMS} items; add .take()"
                )
            states.append((epoch, len(items), _stored(graph.state_dict())))
            epochs.append(items)
    if as_received != [_frozen(item) for items in epochs for item in items]:
        raise AssertionError("an item changed after it was handed over")
    return epochs, states


def _stored(state: dict[str, Any]) -> Any:
    """Put the state through JSON, unless a foreign node has put something else in it."""
    return state if (text := as_json(state)) is None else json.loads(text)


def _snapshotting_always(build: Callable[[], Node[Any]]) -> Node[Any]:
    """A node's own `get_state` is otherwise asked only now and then, as the timing decides."""

    def change(node: Operation[Any]) -> Operation[Any]:
        if isinstance(node, Stepped):
            node._snapshots_always = True
        return node

    return build()._as_operation()._rebuilt(change)


def _retuned(build: Callable[[], Node[Any]], workers: int, backend: Any) -> Node[Any]:
    def retune(node: Operation[Any]) -> Operation[Any]:
        if isinstance(node, Staged) and node._kind in _TUNABLE:
            kind = "thread" if getattr(node, "_is_async", False) else backend
            node._settings = dataclasses.replace(node._settings, workers=workers, backend=kind)
        return node

    return build()._as_operation()._rebuilt(retune)


def _uses_executor(graph: Node[Any], backends: Sequence[Any]) -> bool:
    stages = [each for each in graph._as_operation()._walk() if isinstance(each, Staged)]
    used = [*backends, *(stage._settings.backend for stage in stages)]
    return not all(isinstance(backend, str) for backend in used)


def _frozen(item: Any) -> Any:
    """Return a hashable value that is equal for equal items."""
    if isinstance(item, torch.Tensor):
        flat = item.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return item.dtype, item.shape, flat.view(torch.uint8).numpy().tobytes()
    if isinstance(item, np.ndarray):
        return (
            item.dtype,
            item.shape,
            _frozen(item.tolist()) if item.dtype.hasobject else item.tobytes(),
        )
    if is_table(item):  # Its repr shows only some rows.
        return type(item), str(item.schema), _frozen(item.to_pydict())
    if isinstance(item, Mapping):
        return dict, frozenset((key, _frozen(value)) for key, value in item.items())
    if isinstance(item, list | tuple):
        return type(item), tuple(map(_frozen, item))
    if isinstance(item, float):
        return float, item.hex()  # NaN is not equal to itself.
    if hasattr(item, "__array_interface__"):
        return _frozen(np.asarray(item))
    kind: Any = type(item)
    if hasattr(item, "__dict__") and (kind.__eq__ is object.__eq__ or not item.__hash__):
        return type(item), _frozen(vars(item))
    return item if item.__hash__ else repr(item)


def _members(items: Any) -> Iterator[Any]:
    """Look inside batches, whose make-up depends on the order."""
    for item in items:
        if isinstance(item, Mapping):
            yield from _members(item.values())
        elif isinstance(item, list) or bool(getattr(item, "ndim", False)):
            yield from _members(item)
        else:
            yield _frozen(item)


def _resources() -> set[str]:
    found = {f"thread {each.name} ({each.ident})" for each in threading.enumerate()}
    for path in glob.glob("/proc/self/task/*/children"):
        with suppress(OSError):
            found.update(f"process {pid}" for pid in Path(path).read_text().split())
    for path in glob.glob("/proc/self/fd/*"):
        with suppress(OSError):
            found.add(f"descriptor {os.readlink(path)}")
    return found
