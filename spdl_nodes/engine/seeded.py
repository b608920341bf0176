"""`seeded`: torch's global random draws, made a function of the item's own seed."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from numpy.random import Generator
from torch.overrides import TorchFunctionMode

from spdl_nodes.engine.errors import describe

_TAKE_A_GENERATOR = frozenset(
    [getattr(torch, name) for name in ("rand", "randn", "randint", "randperm", "normal")]
    + [torch.rand_like, torch.randn_like, torch.randint_like]
    + [torch.bernoulli, torch.multinomial, torch.poisson, torch.binomial]
    + [getattr(torch.Tensor, name) for name in ("bernoulli", "multinomial", "bernoulli_")]
    + [getattr(torch.Tensor, name) for name in ("uniform_", "normal_", "random_", "exponential_")]
    + [getattr(torch.Tensor, name) for name in ("cauchy_", "geometric_", "log_normal_")]
    + [torch._standard_gamma, torch._sample_dirichlet]
    + [torch.nn.init.uniform_, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_]
)
_OTHER_DRAWS = ("dropout", "rrelu", "gumbel_softmax")
_borrowing = threading.Lock()


class OwnGenerator(TorchFunctionMode):
    """A mode is local to its thread, where seeding the global generator would not be."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _TAKE_A_GENERATOR:
            if kwargs.get("generator") in (None, torch.default_generator):
                kwargs = {**kwargs, "generator": self._generator}
        elif any(name in getattr(func, "__name__", "") for name in _OTHER_DRAWS):
            return self._borrow_global(func, args, kwargs)
        return func(*args, **kwargs)

    def _borrow_global(self, func: Any, args: Any, kwargs: Any) -> Any:
        default = torch.default_generator
        with _borrowing:
            theirs = default.get_state()
            default.set_state(self._generator.get_state())
            try:
                return func(*args, **kwargs)
            finally:
                self._generator.set_state(default.get_state())
                default.set_state(theirs)


class _Seeded:
    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self._transform = transform
        self.__name__ = getattr(transform, "__name__", type(transform).__name__)

    def __call__(self, item: Any, rng: Generator) -> Any:
        with OwnGenerator(torch.Generator().manual_seed(int(rng.integers(2**63)))):
            return self._transform(item)


def seeded(transform: Callable[[Any], Any]) -> Callable[[Any, Generator], Any]:
    """Make a `random_map` function of code that draws from torch's global generator.

    Its draws then depend only on the seed, the epoch and the item's position, on any backend.
    Draws from `random` and `numpy.random` are not covered.

    >>> noisy = sn.source([0.0]).random_map(seeded(lambda x: x + torch.rand(()).item()))
    >>> 0 <= next(noisy) < 1
    True
    """
    if not callable(transform):
        raise TypeError(f"seeded takes a function or a transform, got {describe(transform)}")
    return _Seeded(transform)
