"""Gives operations generators of their own, as Numba does.

Code written for FFCV calls `np.random.seed(index)` freely, since that does not reach the trainer's
generator there. So its names for `numpy.random` and `random` are bound to stand-ins here.
"""

import inspect
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray


class _Generators(threading.local):
    def __init__(self) -> None:
        self.numpy, self.python = RandomState(), random.Random()
        self.numpy_seed: int | None = None
        self.python_seed: int | None = None


_generators = _Generators()


def reseed(seed: int) -> None:
    """It takes effect at the next draw, since most operations make none."""
    _generators.numpy_seed = _generators.python_seed = seed


def numpy_draws() -> RandomState:
    if (seed := _generators.numpy_seed) is not None:
        _generators.numpy.seed(divmod(seed, 2**32))
        _generators.numpy_seed = None
    return _generators.numpy


def sample_seeds(count: int) -> NDArray[np.uint64]:
    return numpy_draws().randint(0, 2**64, count, np.uint64)


def _python_draws() -> random.Random:
    if (seed := _generators.python_seed) is not None:
        _generators.python.seed(seed)
        _generators.python_seed = None
    return _generators.python


class _RandomModule:
    def __init__(self, module: Any, generator: Callable[[], Any]) -> None:
        self._module, self._generator = module, generator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator(), name, None) or getattr(self._module, name)


class _NumPy:
    random = _RandomModule(np.random, numpy_draws)

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = value = getattr(np, name)
        return value


_MODULES = [(np.random, _NumPy.random), (random, _RandomModule(random, _python_draws))]


def with_own_generators(code: Any) -> Any:
    """Return `code`, and the user's functions that it names, drawing from those generators."""
    return _stand_in(code, {})


def _stand_in(value: Any, seen: dict[Any, Any]) -> Any:
    if value is np:
        return _NumPy()
    is_function = inspect.isroutine(value) and hasattr(value, "__name__")
    for module, stand_in in _MODULES:
        if value is module:
            return stand_in
        if is_function and getattr(module, name := value.__name__, None) is value:
            return _calling(stand_in, name)
    if not isinstance(value, FunctionType):
        return value
    if (value.__module__ or "").partition(".")[0] in ("numpy", "torch", "spdl_nodes"):
        return value
    if value not in seen:
        seen[value] = value  # For one that calls itself.
        seen[value] = _rebound(value, seen)
    return seen[value]


def _calling(module: _RandomModule, name: str) -> Callable[..., Any]:
    return lambda *arguments, **options: getattr(module, name)(*arguments, **options)


def _rebound(function: FunctionType, seen: dict[Any, Any]) -> FunctionType:
    code, names = function.__code__, function.__globals__
    used = set(_names(code))

    # Only what can reach a generator is replaced, so that other code keeps its live globals.
    def replaced(value: Any) -> Any:
        return value if value is np and "random" not in used else _stand_in(value, seen)

    changed = {n: new for n in used & names.keys() if (new := replaced(names[n])) is not names[n]}
    cells, is_same = list(function.__closure__ or ()), not changed
    for number, cell in enumerate(cells):
        with suppress(ValueError):  # It is empty.
            if (new := replaced(cell.cell_contents)) is not cell.cell_contents:
                cells[number], is_same = CellType(new), False
    if is_same:
        return function
    names = {**names, **changed} if changed else names
    twin = FunctionType(code, names, function.__name__, function.__defaults__, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
