"""`Definition`: a graph as frozen data."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spdl_nodes.config import _yaml
from spdl_nodes.config._building import built
from spdl_nodes.config._errors import ConfigError
from spdl_nodes.config._names import chaining_methods, find_step
from spdl_nodes.config._steps import VERSION, check
from spdl_nodes.config._values import FrozenDict, frozen, plain_steps
from spdl_nodes.nodes.node import Node

_HYDRA_TARGET = "spdl_nodes.config.build"
_HYDRA_KEYS = ("_target_", "_recursive_", "_convert_")


@dataclass(frozen=True, eq=False, repr=False)
class Definition:
    """The steps that build a graph. It cannot change, holds no run state, and builds any number.

    >>> definition = Definition().then("source", range(5)).then("map", abs, workers=2)
    >>> definition.to_dict()["steps"][1]
    {'map': {'fn': {'_ref_': 'builtins.abs'}, 'workers': 2}}
    >>> list(Definition.from_dict(definition.to_dict()).then("batch", 3).build())
    [[0, 1, 2], [3, 4]]
    """

    #: Each is a name, or a mapping from a name to its arguments, as in YAML.
    steps: Sequence[Any] = ()

    def __post_init__(self) -> None:
        steps = list(self.steps) if type(self.steps) is tuple else self.steps
        graph = frozen({"steps": _as_data(steps)}, "")
        check(graph)
        object.__setattr__(self, "steps", graph["steps"])

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Definition:
        """Read what `to_dict` gives, or the same as an OmegaConf config."""
        graph = frozen(data, "")
        if isinstance(graph, FrozenDict) and graph.get("_target_") == _HYDRA_TARGET:
            graph = FrozenDict({key: graph[key] for key in graph if key not in _HYDRA_KEYS})
        check(graph)
        return cls(graph["steps"])

    @classmethod
    def from_yaml(cls, text: str) -> Definition:
        """Read YAML text. For a file, use `load`."""
        return cls.from_dict(_yaml.parsed(text))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Definition:
        """Read a YAML or JSON file."""
        try:
            return cls.from_yaml(Path(path).read_text(encoding="utf-8"))
        except UnicodeDecodeError:
            raise ConfigError("", f"{os.fspath(path)} is not UTF-8 text") from None
        except ConfigError as error:
            error.add_note(f"In {os.fspath(path)}.")
            raise

    def to_dict(self, hydra: bool = False) -> dict[str, Any]:
        """Return plain data; with `hydra`, in the form that `hydra.utils.instantiate` builds."""
        head = {"_target_": _HYDRA_TARGET, "_recursive_": False} if hydra else {}
        return {**head, "version": VERSION, "steps": plain_steps(self.steps, "steps")}

    def to_yaml(self, hydra: bool = False) -> str:
        """Return `to_dict` as YAML text."""
        return _yaml.dumped(self.to_dict(hydra))

    def then(self, step: str, /, *args: Any, **kwargs: Any) -> Definition:
        """Return this with one more step: a chaining method or a reader, with its arguments."""
        function = find_step(step, f"steps[{len(self.steps)}].{step}")
        parameters = list(inspect.signature(function).parameters.values())
        parameters = parameters[step in chaining_methods() :][: len(args)]
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        if len(names) == len(args) and not kwargs.keys() & names:
            arguments = {**dict(zip(names, args, strict=True)), **kwargs}
        else:
            arguments = {"_args_": list(args), **kwargs}
        return Definition([*self.steps, {step: arguments} if arguments else step])

    def build(self) -> Node[Any]:
        """Import what the steps name, and return a new graph."""
        return built(FrozenDict({"steps": self.steps}), "")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Definition) and self._comparable() == other._comparable()

    def __hash__(self) -> int:
        return hash(len(self.steps))

    def __repr__(self) -> str:
        return f"Definition({self._comparable()!r})"

    def _comparable(self) -> Any:
        return plain_steps(self.steps, "steps", strict=False)


def _as_data(value: Any, depth: int = 0) -> Any:
    """Replace the definitions among the arguments by their steps."""
    if isinstance(value, Definition):
        return {"steps": value.steps}
    if depth < 8 and type(value) is dict:
        return {key: _as_data(each, depth + 1) for key, each in value.items()}
    if depth < 8 and type(value) in (list, tuple):
        return type(value)(_as_data(each, depth + 1) for each in value)
    return value


def build(steps: Any, version: int = VERSION) -> Node[Any]:
    """Build a graph from a list of steps, or from a whole configuration. It is Hydra's `_target_`.

    >>> list(build([{"source": [1, 2, 3]}, {"batch": 2}]))
    [[1, 2], [3]]
    """
    whole = steps if isinstance(steps, Mapping) else {"version": version, "steps": steps}
    return Definition.from_dict(whole).build()
