"""Finds what a name in a configuration stands for. No list of operations is kept here."""

import builtins
import inspect
import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import Any, get_origin

from spdl_nodes.config._errors import ConfigError, choices
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.root import Root

_PACKAGE = "spdl_nodes"


def chaining_methods() -> list[str]:
    return [
        name
        for name, method in inspect.getmembers(Node, inspect.isfunction)
        if not name.startswith("_") and (not hasattr(Root, name) or method is Root.watch)
    ]


def find_step(name: str, path: str) -> Callable[..., Any]:
    """Return the chaining method `name`, or the package's public function that makes a node."""
    methods = chaining_methods()
    function: Callable[..., Any] | None
    function = getattr(Node, name) if name in methods else _node_maker(name)
    if function is None:
        makers = filter(_node_maker, dir(import_module(_PACKAGE)))
        raise ConfigError(path, f"no such step; {choices(name, [*methods, *makers])}")
    return function


def _node_maker(name: str) -> Callable[..., Any] | None:
    found: Any = import_module(_PACKAGE)
    for part in name.split("."):
        found = None if part.startswith("_") else getattr(found, part, None)
    return found if inspect.isfunction(found) and _returns_node(found) else None


def _returns_node(function: Callable[..., Any]) -> bool:
    returned = function.__annotations__.get("return")
    if isinstance(returned, str):
        name = returned.partition("[")[0]
        returned = Node if name == "Node" else inspect.unwrap(function).__globals__.get(name)
    kind = get_origin(returned) or returned
    return isinstance(kind, type) and issubclass(kind, Node)


def imported(name: object, path: str) -> Any:
    """Return the object called `module:name`, `module.name`, or `name` if that is built in."""
    if not isinstance(name, str):
        raise ConfigError(path, f"expected a name like 'module:function', got {name!r}")
    try:
        return getattr(builtins, name) if hasattr(builtins, name) else pkgutil.resolve_name(name)
    except Exception as error:
        problem = f"cannot import {name!r} ({type(error).__name__}: {error})"
        raise ConfigError(path, problem) from error


def name_of(value: Any) -> str | None:
    """Return the name under which another process can import `value`, if it has one."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if module is None:  # A method of a class that is written in C.
        owner = getattr(value, "__objclass__", getattr(value, "__self__", None))
        module = getattr(owner, "__module__", None)
    if not isinstance(module, str) or not isinstance(name, str):
        return None
    # Shortest first: public names outlast the private modules that define them.
    packages = module.split(".")
    for count in range(1, len(packages) + 1):
        for ending in (name, name.rpartition(".")[2]):
            candidate = ".".join([*packages[:count], ending])
            try:
                if pkgutil.resolve_name(candidate) == value:
                    return candidate
            except (ImportError, AttributeError, ValueError):
                continue
    return None
