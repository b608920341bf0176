"""What watches a graph: its hooks and background tasks, and the callbacks for any graph's build."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from spdl_nodes.engine import background
from spdl_nodes.engine.background import BackgroundTask, Steps
from spdl_nodes.engine.errors import describe
from spdl_nodes.engine.hooks import Hook
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.stalls import StallWarning

if TYPE_CHECKING:
    from spdl_nodes.nodes.node import Node
    from spdl_nodes.nodes.operation import Operation

T = TypeVar("T")

_callbacks: dict[object, Callable[[Node[Any]], object]] = {}


def on_build(callback: Callable[[Node[Any]], object]) -> Callable[[], None]:
    """Call `callback(graph)` whenever a graph is about to start its workers.

    It runs on the consumer's thread, with a copy of the graph. Returns a function that ends this.

    >>> stop = sn.on_build(lambda graph: print(len(graph)))
    >>> next(sn.source("abc"))
    3
    'a'
    >>> stop()
    """
    if not callable(callback):
        raise TypeError(f"on_build takes a function of a graph, got {describe(callback)}")
    _callbacks[token := object()] = callback

    def stop() -> None:
        _callbacks.pop(token, None)

    return stop


def announce(graph: Operation[Any]) -> None:
    for callback in list(_callbacks.values()):
        callback(copy.copy(graph))
    if os.environ.get("SPDL_NODES_DIAGNOSE", "") not in ("", "0"):
        import_module("spdl_nodes.tuning.diagnose").diagnose(copy.copy(graph))


def watched(graph: Operation[T], watchers: tuple[Hook | BackgroundTask, ...]) -> Operation[T]:
    for watcher in watchers:
        if not isinstance(watcher, Hook) and not _makes_generator(watcher):
            raise TypeError(
                "watch takes instances of sn.Hook, and background tasks: generator functions that "
                f"take the running graph and yield seconds to sleep. It got {describe(watcher)}."
            )

    def add(node: Operation[Any]) -> Operation[Any]:  # To each, since adapters take some out.
        node._watchers = (*node._watchers, *watchers)
        return node

    return graph._rebuilt(add)


def unwatched(node: Operation[Any]) -> Operation[Any]:
    """For `Operation._rebuilt`."""
    node._watchers = ()
    return node


def hooks_of(graph: Operation[Any]) -> list[Hook]:
    return [watcher for watcher in _watchers(graph) if isinstance(watcher, Hook)]


def start_tasks(graph: Operation[Any], run: Run) -> list[Steps]:
    tasks = [watcher for watcher in _watchers(graph) if not isinstance(watcher, Hook)]
    stalls = [task for task in tasks if isinstance(task, StallWarning)] or [StallWarning()]
    others = [task for task in tasks if not isinstance(task, StallWarning)]
    return [background.start(task, run) for task in (*others, stalls[-1])]


def _watchers(graph: Operation[Any]) -> Iterable[Any]:
    return {id(each): each for node in graph._walk() for each in node._watchers}.values()


def _makes_generator(task: Any) -> bool:
    while isinstance(task, partial):
        task = task.func
    if isinstance(task, type) or not callable(task):
        return False
    return any(map(inspect.isgeneratorfunction, (task, type(task).__call__)))
