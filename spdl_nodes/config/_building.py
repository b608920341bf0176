"""Turns a frozen configuration into nodes, by calling the same methods that a user would."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from inspect import Parameter
from itertools import takewhile
from typing import Any

from spdl_nodes.config._errors import ConfigError, below, choices
from spdl_nodes.config._names import chaining_methods, find_step, imported
from spdl_nodes.config._steps import Step, is_graph, read_steps
from spdl_nodes.config._values import FrozenDict, FrozenList
from spdl_nodes.engine.errors import describe
from spdl_nodes.nodes.metering import caller
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation

#: Parameters that take an object of the user's, though their annotation does not say `Callable`.
_OBJECTS = ("fn", "obj", "aggregator", "watchers")
_REFERENCE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY, Parameter.VAR_POSITIONAL)
_HYDRA_ONLY = ("_convert_", "_recursive_")


def built(graph: Any, path: str, node: Node[Any] | None = None) -> Node[Any]:
    """Return the graph that the steps make, on top of `node` if there is one."""
    for step in read_steps(graph, path):
        node = _own_node(step, node) if step.name is None else _take(step, step.name, node)
        _locate(node, step.path)
    if node is None:
        raise ConfigError(below(path, "steps"), "there is no step; begin with a source or a reader")
    return node


def _locate(node: Node[Any], path: str) -> None:
    """Give new stages their step as a location: the line that builds is the same for them all."""
    building = caller()
    for each in node._walk() if isinstance(node, Operation) else ():
        if each._location == building:
            each._location = path


def _own_node(step: Step, node: Node[Any] | None) -> Node[Any]:
    made = _value(step.arguments, step.path)
    if node is not None or not isinstance(made, Node):
        raise ConfigError(
            step.path,
            f"only the first step can be an object, and it must be a node; got {describe(made)}. "
            "Put a dataset under source.obj, a function under map.fn, a node class under apply",
        )
    return made


def _take(step: Step, name: str, node: Node[Any] | None) -> Node[Any]:
    function = find_step(name, step.path)
    parameters = list(inspect.signature(function).parameters.values())
    if node is None and name in chaining_methods():
        raise ConfigError(step.path, "it needs an input; begin with a source or a reader")
    takes_node = any("Node" in str(each.annotation) for each in parameters[:1])
    if node is not None and name not in chaining_methods() and not takes_node:
        raise ConfigError(step.path, "it starts a graph, so it must be the first step")
    if node is not None and parameters[0].kind is not Parameter.VAR_POSITIONAL:
        parameters = parameters[1:]
    args, keywords, keys = _arguments(step, parameters)
    pick = keywords.pop("_pick_", None)
    with _blaming(step.path, keys):
        result = function(*([] if node is None else [node]), *args, **keywords)
    if isinstance(result, tuple) or pick is not None:
        count = len(result) if isinstance(result, tuple) else 1
        if type(pick) is not int or not 0 <= pick < count:
            problem = f"{name} gives {count}; choose one with a number from 0, got {pick!r}"
            raise ConfigError(below(step.path, "_pick_"), problem)
        result = result[pick] if isinstance(result, tuple) else result
    if not isinstance(result, Node):
        raise ConfigError(step.path, f"it gave {describe(result)}, which is not a node")
    return result


def _arguments(
    step: Step, parameters: list[Parameter]
) -> tuple[list[Any], dict[str, Any], list[str]]:
    """Return the positional and keyword arguments, and the keys that they were given under."""
    given, path = step.arguments, step.path
    named = {each.name: each for each in parameters if each.kind in _BY_NAME}
    if given is None:
        return [], {}, []
    if not isinstance(given, FrozenDict) or is_graph(given) or {"_target_", "_ref_"} & set(given):
        spread = isinstance(given, tuple) and any(map(_is_many, parameters[:1]))
        return _positional(given if spread else (given,), parameters, path, spread), {}, []
    many = next((each.name for each in parameters if _is_many(each)), "_args_")
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
    args, keywords = [], {}
    for key, value in given.items():
        where = below(path, key)
        if key in ("_args_", many):
            args += _positional(value, parameters if key == "_args_" else [named[key]], where, True)
        elif isinstance(key, str) and (key in named or takes_any or key == "_pick_"):
            keywords[key] = _argument(value, key, named.get(key), where)
        else:
            raise ConfigError(where, f"unknown argument; {choices(key, named)}")
    return args, keywords, list(keywords)


def _is_many(parameter: Parameter) -> bool:
    return parameter.kind is Parameter.VAR_POSITIONAL


def _positional(values: Any, parameters: list[Parameter], path: str, listed: bool) -> list[Any]:
    if not isinstance(values, tuple):
        raise ConfigError(path, f"expected a list, got {describe(values)}")
    args, many = [], next(filter(_is_many, parameters), None)
    parameters = list(takewhile(lambda each: each is not many, parameters))
    for at, value in enumerate(values):
        parameter = parameters[at] if at < len(parameters) else many
        where = f"{path}[{at}]" if listed else path
        args.append(_argument(value, parameter.name if parameter else "", parameter, where))
    return args


def _argument(given: Any, name: str, parameter: Parameter | None, path: str) -> Any:
    """Return the argument, reading the short forms that its parameter allows."""
    value = _value(given, path)
    if name == "catch" and parameter is None:
        kinds = value if isinstance(value, list | tuple) else [value]
        return tuple(imported(kind, path) if isinstance(kind, str) else kind for kind in kinds)
    if not isinstance(value, str):
        return value
    if name == "max_failures":
        with _blaming(path, []):
            return Fraction(value)
    annotation = "" if parameter is None else str(parameter.annotation)
    takes_function = "Callable" in annotation
    may_be_text = re.search(r"(^|\| )str($| \|)", annotation) is not None
    if parameter is not None and (name in _OBJECTS or (takes_function and not may_be_text)):
        return imported(value, path)
    if (takes_function or (parameter and name == "key")) and _REFERENCE.fullmatch(value):
        return imported(value, path) if takes_function or "str" not in annotation else value
    return value


def _value(value: Any, path: str) -> Any:
    if isinstance(value, FrozenList) or type(value) is tuple:
        members = [_value(each, f"{path}[{at}]") for at, each in enumerate(value)]
        return members if isinstance(value, FrozenList) else tuple(members)
    if not isinstance(value, FrozenDict):
        return value
    if is_graph(value):
        steps = read_steps(value, path)
        is_branch = not steps or steps[0].name in chaining_methods()
        return partial(built, value, path) if is_branch else built(value, path)
    if "_ref_" in value:
        for key in value.keys() - {"_ref_"}:
            raise ConfigError(
                below(path, key), "_ref_ takes no arguments; to call it, use _target_"
            )
        return imported(value["_ref_"], below(path, "_ref_"))
    entries = {key: _value(each, below(path, key)) for key, each in value.items()}
    return _instance(entries, path) if "_target_" in entries else entries


def _instance(entries: Mapping[str, Any], path: str) -> Any:
    keywords = {key: value for key, value in entries.items() if key not in _HYDRA_ONLY}
    target: Callable[..., Any] = keywords.pop("_target_")
    if not callable(target):
        target = imported(target, below(path, "_target_"))
    args, is_partial = keywords.pop("_args_", []), keywords.pop("_partial_", False)
    if not isinstance(args, list | tuple):
        raise ConfigError(below(path, "_args_"), f"expected a list, got {describe(args)}")
    with _blaming(path, list(keywords)):
        return partial(target, *args, **keywords) if is_partial else target(*args, **keywords)


@contextmanager
def _blaming(path: str, keys: list[str]) -> Iterator[None]:
    """Put a call's error at the key that its message names, or at the only one with a value."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        message = str(error)
        subject = re.split(r"[;\n]", message)[0]
        for pattern in (r"^{}\b", r"(option|argument|field) '{}'", r"\b{}(=| must\b)"):
            named = [key for key in keys if re.search(pattern.format(re.escape(str(key))), subject)]
            if named:
                path = below(path, named[0])
                break
        else:
            if len(keys) == 1 and "got " in subject:
                path = below(path, keys[0])
        ours = isinstance(error, TypeError | ValueError)
        raise ConfigError(path, message if ours else f"{type(error).__name__}: {error}") from error
