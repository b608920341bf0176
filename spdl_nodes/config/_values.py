"""Arguments in their three forms: as given, frozen in a definition, and as plain data."""

import dataclasses
import enum
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spdl_nodes.config._errors import ConfigError, below
from spdl_nodes.config._names import name_of
from spdl_nodes.engine.errors import describe

_DEEPEST = 64
_SCALARS = (bool, int, float, str)
_OBJECT_KEYS = {"_target_", "_ref_"}


class FrozenList(tuple[Any, ...]):
    """A tuple that is a list again when the graph is built."""


class FrozenDict(Mapping[Any, Any]):
    def __init__(self, entries: Mapping[Any, Any]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def frozen(value: Any, path: str, depth: int = 0) -> Any:
    """Return a copy whose containers cannot change. Other objects are kept as they are."""
    if depth > _DEEPEST:
        raise ConfigError(path, f"nested more than {_DEEPEST} deep; does it contain itself?")
    value = _without_omegaconf(value, path)
    if type(value) is dict:
        entries = {key: frozen(each, below(path, key), depth + 1) for key, each in value.items()}
        return FrozenDict(entries)
    if type(value) in (list, tuple):
        members = (frozen(each, f"{path}[{at}]", depth + 1) for at, each in enumerate(value))
        return FrozenList(members) if type(value) is list else tuple(members)
    return value


def _without_omegaconf(value: Any, path: str) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not omegaconf.OmegaConf.is_config(value):
        return value
    try:
        # OmegaConf takes apart the dataclasses that Hydra has made, such as image operations.
        return omegaconf.OmegaConf.to_container(
            value,
            resolve=True,
            throw_on_missing=True,
            structured_config_mode=omegaconf.SCMode.INSTANTIATE,
        )
    except omegaconf.errors.OmegaConfBaseException as error:
        raise ConfigError(error.full_key or path, str(error).splitlines()[0]) from error


def plain_steps(steps: Any, path: str, strict: bool = True) -> list[Any]:
    """Return `steps` as JSON-like data. Unless `strict`, what has no such form stays itself."""
    written = []
    for at, step in enumerate(steps):
        if isinstance(step, FrozenDict) and not _OBJECT_KEYS & set(step):
            step = {name: _simple_arguments(name, arguments) for name, arguments in step.items()}
        written.append(_plain(step, f"{path}[{at}]", strict))
    return written


def _simple_arguments(step: str, arguments: Any) -> Any:
    if step == "apply":  # They go to the user's code.
        return arguments
    if isinstance(arguments, FrozenDict) and not _OBJECT_KEYS & set(arguments):
        return {name: each if name == "key" else _simple(each) for name, each in arguments.items()}
    return _simple(arguments)


def _simple(value: Any) -> Any:
    """Our own functions take a list for a tuple, text for a path or a device, and any number."""
    if _is_numpy_scalar(value):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.device):
        return str(value)
    return list(value) if type(value) is tuple else value


def _is_numpy_scalar(value: Any) -> bool:
    """Whether it is one that a Python number or text stands for exactly, which a time is not."""
    is_time = isinstance(value, np.datetime64 | np.timedelta64)
    return isinstance(value, np.generic) and not is_time and type(value.item()) in _SCALARS


def _plain(value: Any, path: str, strict: bool) -> Any:
    """Return data that builds an object of the same type: the user's code may tell them apart."""
    if value is None or type(value) in _SCALARS:
        return value
    if type(value) in (dict, FrozenDict):
        return {key: _entry(key, each, below(path, key), strict) for key, each in value.items()}
    if type(value) in (list, FrozenList):
        return [_plain(each, f"{path}[{at}]", strict) for at, each in enumerate(value)]
    if (described := _described(value)) is not None:
        return _plain(described, path, strict)
    if strict:
        raise ConfigError(
            path,
            f"{describe(value)} cannot be written down, because it has no importable name. Use a "
            "function at the top of a module, or {'_target_': 'module.Class', ...arguments}",
        )
    return value


def _entry(key: Any, value: Any, path: str, strict: bool) -> Any:
    if strict and key is not None and type(key) not in _SCALARS:
        raise ConfigError(path, "this key cannot be written down; use text or a number")
    if key == "steps" and type(value) in (list, FrozenList):
        return plain_steps(value, path, strict)
    return _plain(_simple(value) if key == "_args_" else value, path, strict)


def _described(value: Any) -> Any:
    if type(value) is tuple:
        return _call(tuple, [list(value)], {})
    if _is_numpy_scalar(value) or isinstance(value, torch.device):
        return _call(type(value), [_simple(value)], {})
    if isinstance(value, Path):
        return _call(Path, [str(value)], {})
    if isinstance(value, torch.dtype):
        return {"_ref_": str(value)}
    if isinstance(value, enum.Enum):
        return _call(type(value), [value.value], {})
    if isinstance(value, range):
        return _call(range, [value.start, value.stop, value.step], {})
    if isinstance(value, Fraction):
        return _call(Fraction, [value.numerator, value.denominator], {})
    if isinstance(value, partial):
        return _call(value.func, list(value.args), {"_partial_": True, **value.keywords})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        if set(fields) != set(inspect.signature(type(value)).parameters):
            return None
        keywords = {name: getattr(value, name) for name in fields}
        if type(value).__module__.startswith("spdl_nodes."):
            keywords = {name: _simple(each) for name, each in keywords.items()}
        return _call(type(value), [], keywords)
    name = name_of(value)
    return name and {"_ref_": name}


def _call(target: Any, args: list[Any], keywords: dict[str, Any]) -> dict[str, Any] | None:
    name = name_of(target)
    if name is None:
        return None
    return {"_target_": name, **({"_args_": args} if args else {}), **keywords}
