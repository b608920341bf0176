"""Runs an operation's Python with the generators and the arithmetic that Numba would give it."""

import dis
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from spdl_nodes.ffcv.pipeline._draws import NUMPY_RANDOM, PYTHON_RANDOM, seed_numba
from spdl_nodes.ffcv.pipeline._promotion import giving_promoting, plain, promoting

_MAKERS = {"array", "asarray", "arange", "empty", "full", "ones", "zeros"}
_MODULES = [(np.random, NUMPY_RANDOM), (random, PYTHON_RANDOM)]


class _NumPy:
    random = NUMPY_RANDOM

    def __getattr__(self, name: str) -> Any:
        value = getattr(np, name)
        vars(self)[name] = value = giving_promoting(value) if name in _MAKERS else value
        return value


class _Globals(dict[str, Any]):
    """Stand-ins, in front of a module's live globals."""

    def __init__(self, real: dict[str, Any], stand_ins: dict[str, Any]) -> None:
        # The interpreter looks for `__name__` and its like without asking `__missing__`.
        self._own = {name: real[name] for name in list(real) if name.startswith("__")} | stand_ins
        self._real = real
        super().__init__(self._own)

    def __missing__(self, name: str) -> Any:
        value = self._real[name]
        return promoting(value) if type(value) is np.ndarray else value

    def write_back(self) -> None:
        """An assignment to a global cannot be intercepted, so it is passed on afterwards."""
        for name, value in list(self.items()):
            if name not in self._own or self._own[name] is not value:
                self._real[name] = plain(value) if isinstance(value, np.ndarray) else value
                self.pop(name, None)


def as_under_numba(code: Any) -> Any:
    """Return `code`, changed along with the user's functions that it names."""
    if not _is_users(code) and not _is_compiled(code):
        return code
    seen: dict[Any, Any] = {}
    twin = _stand_in(code, seen)
    uses_numba = any(map(_is_compiled, seen))

    def run(*arguments: Any) -> Any:
        if uses_numba:
            seed_numba()
        return twin(*arguments) if _is_compiled(code) else plain(twin(*promoting(arguments)))

    vars(run)["with_indices"] = getattr(code, "with_indices", False)
    return run


def _package(value: Any) -> str:
    return (value.__module__ or "").partition(".")[0]


def _is_users(value: Any) -> bool:
    libraries = ("numpy", "numba", "scipy", "torch", "torchvision", "spdl_nodes")
    return isinstance(value, FunctionType) and _package(value) not in libraries


def _is_compiled(value: Any) -> bool:
    return _package(type(value)) == "numba" and hasattr(value, "py_func")


def _stand_in(value: Any, seen: dict[Any, Any]) -> Any:
    if value is np:
        return _NumPy()
    if type(value) is np.ndarray:
        return promoting(value)
    is_function = inspect.isroutine(value) and hasattr(value, "__name__")
    for module, stand_in in _MODULES:
        if value is module:
            return stand_in
        if is_function and getattr(module, name := value.__name__, None) is value:
            return _calling(stand_in, name)
    if _is_compiled(value):
        seen[value] = value
    if not _is_users(value):
        return value
    if value not in seen:
        seen[value] = value  # For one that calls itself.
        seen[value] = _rebound(value, seen)
    return seen[value]


def _calling(module: Any, name: str) -> Callable[..., Any]:
    return lambda *arguments, **options: getattr(module, name)(*arguments, **options)


def _rebound(function: FunctionType, seen: dict[Any, Any]) -> Callable[..., Any]:
    code, real = function.__code__, function.__globals__
    instructions = list(_instructions(code))
    read = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"} & real.keys()
    changed = {n: new for n in read if (new := _stand_in(real[n], seen)) is not real[n]}
    assigned = {each.argval for each in instructions if each.opname == "STORE_DEREF"}
    cells, is_same = list(function.__closure__ or ()), not changed
    for number, (name, cell) in enumerate(zip(code.co_freevars, cells, strict=True)):
        with suppress(ValueError):  # It is empty.
            new = _stand_in(cell.cell_contents, seen)
            if name not in assigned and new is not cell.cell_contents:
                cells[number], is_same = CellType(new), False
    if is_same:
        return function
    names = _Globals(real, {n: v for n, v in changed.items() if not isinstance(v, np.ndarray)})
    twin = FunctionType(code, names, function.__name__, function.__defaults__, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    if all(each.opname != "STORE_GLOBAL" for each in instructions):
        return twin

    @wraps(function)
    def assigning(*arguments: Any, **options: Any) -> Any:
        try:
            return twin(*arguments, **options)
        finally:
            names.write_back()

    return assigning


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
