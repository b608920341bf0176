"""The settings that change a graph's speed and nothing else, as plain data."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from spdl_nodes.nodes.buffer import Prefetch
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.outline import identity, outline
from spdl_nodes.tuning.copies import takes_workers, with_options
from spdl_nodes.tuning.records import ADDED, Settings, settings_in

T = TypeVar("T")

#: What stays on the consumer's side of an added prefetch.
_TAIL = ("pin_memory", "to_device", "sync_ranks", "prefetch")


def apply(node: Node[T], settings: Mapping[str, Any] | str | os.PathLike[str]) -> Node[T]:
    """Return `node` with the settings that `spdl-nodes tune` found, given as a dict or their file.

    >>> with apply(sn.source([-1]).map(abs), {"map(abs)": {"workers": 2}}) as node:
    ...     list(node), node.stats()["map(abs)"].workers
    ([1], 2)
    """
    if not isinstance(settings, Mapping):
        settings = settings_in(json.loads(Path(settings).read_text(encoding="utf-8")))
    graph = node._as_operation()
    known = knobs_of(graph)
    for name, values in settings.items():
        if name not in known and name != ADDED:
            raise ValueError(f"no stage is called {name!r}; they are {list(known)}")
        allowed = (
            ("depth", "backend")
            if "depth" in known.get(name, ["depth"])
            else ("workers", "backend")
        )
        if not isinstance(values, Mapping) or values.keys() - allowed:
            raise ValueError(f"the settings of {name!r} are {' and '.join(allowed)}, got {values}")
    changes = {identity(part.node): settings.get(part.name) for part in outline(graph)}
    graph = graph._rebuilt(lambda each: _changed(each, changes.get(identity(each))))
    return _with_prefetch(graph, settings[ADDED]) if ADDED in settings else graph


def _changed(node: Operation[Any], values: Mapping[str, Any] | None) -> Operation[Any]:
    if not values:
        return node
    if not isinstance(node, Prefetch):
        if getattr(node, "_is_async", False) and values.get("backend", "thread") != "thread":
            raise ValueError(f"{node._label()} runs on the event loop, so it takes no backend")
        return with_options(node, **values)
    depth, backend = values.get("depth", node._depth), values.get("backend", node._backend)
    checked, twin = Prefetch(node.input, depth, backend, node._across_epochs), copy.copy(node)
    twin._depth, twin._backend = checked._depth, checked._backend
    return twin


def _with_prefetch(graph: Operation[Any], values: Mapping[str, Any]) -> Operation[Any]:
    if graph._kind in _TAIL:
        return graph._over(_with_prefetch(graph.input, values))
    return graph.prefetch(**values)._as_operation()


def knobs_of(graph: Operation[Any]) -> Settings:
    """Return how each stage and prefetch is set, and the prefetch that could be `ADDED`."""
    knobs: Settings = {}
    for part in outline(graph):
        node = part.node
        if isinstance(node, Prefetch):
            knobs[part.name] = {"depth": node._depth, "backend": node._backend}
            knobs[part.name]["can_leave"] = _can_leave(node.input)
        elif takes_workers(node):
            own = vars(node)["_settings"]
            backend = own.backend if isinstance(own.backend, str) else "executor"
            backend = "async" if getattr(node, "_is_async", False) else backend
            workers = own.worker_count() if own.workers is None else own.workers
            knobs[part.name] = {"workers": workers, "count": own.worker_count(), "backend": backend}
    usable = False
    while graph._kind in _TAIL:
        usable |= isinstance(graph, Prefetch) and _can_leave(graph.input)
        graph = graph.input
    if not usable:
        knobs[ADDED] = {"depth": 0, "backend": "thread", "can_leave": _can_leave(graph)}
    return knobs


def _can_leave(graph: Operation[Any]) -> bool:
    """Whether a prefetch may run `graph` in a subprocess."""
    try:
        graph.prefetch(backend="process")
    except ValueError:
        return False
    return True
