"""Gives operations generators of their own, as Numba does.

Code written for FFCV calls `np.random.seed(index)` freely, since that does not reach the trainer's
generator there. So its names for `numpy.random` and `random` are bound to these stand-ins.
"""

import random
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray


class _Generators(threading.local):
    def __init__(self) -> None:
        self.numpy, self.python = RandomState(), random.Random()
        self.numba_seed: int | None = None
        self.numpy_seed: int | None = None
        self.python_seed: int | None = None


_generators = _Generators()


def reseed(seed: int) -> None:
    """It takes effect at the next draw, since most operations make none."""
    _generators.numba_seed = _generators.numpy_seed = _generators.python_seed = seed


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


NUMPY_RANDOM = _RandomModule(np.random, numpy_draws)
PYTHON_RANDOM = _RandomModule(random, _python_draws)


def seed_numba() -> None:
    """Seed this thread's generators in the code that a user has compiled."""
    if (seed := _generators.numba_seed) is not None:
        _numba_seeder()(*divmod(seed, 2**32))
        _generators.numba_seed = None


@cache
def _numba_seeder() -> Any:
    def seed(for_numpy: int, for_python: int) -> None:
        np.random.seed(for_numpy)
        random.seed(for_python)

    return sys.modules["numba"].njit(seed)
