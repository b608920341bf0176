"""The shape of a list of steps, checked without running or importing any of the user's code."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from spdl_nodes.config._errors import ConfigError, below, choices
from spdl_nodes.config._names import find_step
from spdl_nodes.config._values import FrozenDict
from spdl_nodes.engine.errors import describe

VERSION = 1
_KEYS = ("version", "steps")


@dataclass(frozen=True)
class Step:
    #: None for a `_target_` or a `_ref_` that gives a node; `arguments` is then that mapping.
    name: str | None
    arguments: Any
    path: str


def is_graph(value: Any) -> bool:
    """Whether an argument is a graph of its own, such as an input of `merge`."""
    return (
        isinstance(value, FrozenDict)
        and isinstance(value.get("steps"), tuple)
        and all(key in _KEYS for key in value)
    )


def read_steps(graph: Any, path: str) -> list[Step]:
    if not isinstance(graph, FrozenDict):
        raise ConfigError(path, f"expected a mapping with 'steps', got {describe(graph)}")
    version = graph.get("version", VERSION)
    if type(version) is not int or version != VERSION:
        problem = f"this spdl_nodes reads version {VERSION}, got {version!r}; a later one may"
        raise ConfigError(below(path, "version"), problem)
    for key in graph:
        if key not in _KEYS:
            raise ConfigError(below(path, key), f"unknown key; {choices(key, _KEYS)}")
    path, steps = below(path, "steps"), graph.get("steps")
    if not isinstance(steps, tuple):
        raise ConfigError(path, "expected a list of steps, like [{source: [1, 2]}, {batch: 2}]")
    return [_read_step(step, f"{path}[{at}]") for at, step in enumerate(steps)]


def _read_step(step: Any, path: str) -> Step:
    if isinstance(step, str):
        return Step(step, None, below(path, step))
    if not isinstance(step, FrozenDict) or "_target_" in step or "_ref_" in step:
        if step is None or isinstance(step, int | float | tuple):
            raise ConfigError(path, f"expected a step like {{batch: 64}}, got {describe(step)}")
        return Step(None, step, path)
    if len(step) != 1:
        raise ConfigError(
            below(path, list(step)[1]) if step else path,
            f"a step has one key, its name, but this has {list(step)}; "
            "indent its arguments under the name",
        )
    ((name, arguments),) = step.items()
    return Step(str(name), arguments, below(path, name))


def check(graph: Any, path: str = "") -> None:
    for step in read_steps(graph, path):
        if step.name is not None:
            find_step(step.name, step.path)
        for inner, where in _graphs_in(step.arguments, step.path):
            check(inner, where)


def _graphs_in(value: Any, path: str) -> Iterator[tuple[Any, str]]:
    if is_graph(value):
        yield value, path
    elif isinstance(value, FrozenDict):
        for key, each in value.items():
            yield from _graphs_in(each, below(path, key))
    elif isinstance(value, tuple):
        for at, each in enumerate(value):
            yield from _graphs_in(each, f"{path}[{at}]")
