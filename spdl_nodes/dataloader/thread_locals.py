"""Makes torch's per-process functions answer for the worker thread that calls them."""

import inspect
import threading
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch.utils.data._utils import worker as torch_worker


class _Local(threading.local):
    info: Any = None
    generator: Any = None


_local = _Local()

_IN_A_WORKER: dict[Any, Callable[..., Any]] = {
    torch_worker.get_worker_info: lambda: _local.info,
    torch.random.manual_seed: lambda seed: _local.generator.manual_seed(int(seed)),
    torch.random.seed: lambda: _local.generator.seed(),
    torch.random.initial_seed: lambda: _local.generator.initial_seed(),
    torch.random.get_rng_state: lambda: _local.generator.get_state(),
    torch.random.set_rng_state: lambda new_state: _local.generator.set_state(new_state),
}


def enter(info: Any, generator: torch.Generator | None) -> None:
    _local.info, _local.generator = info, generator


@cache
def install() -> None:
    """Other threads go on as before."""
    for function, in_a_worker in _IN_A_WORKER.items():
        _divert(inspect.unwrap(function), in_a_worker)


def _divert(function: Any, in_a_worker: Callable[..., Any]) -> None:
    """Replace the function's code, since rebinding its name would miss earlier `from` imports."""
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)

    def route(*args: Any, **kwargs: Any) -> Any:
        return (original if _local.info is None else in_a_worker)(*args, **kwargs)

    function.__signature__ = inspect.signature(function)
    function.__kwdefaults__ = {"_route": route}
    function.__code__ = _trampoline.__code__


def _trampoline(*args: Any, _route: Any, **kwargs: Any) -> Any:
    return _route(*args, **kwargs)
