"""A new thread's current GPU is the first, so "cuda" in a worker would put every rank on it."""

import sys
from collections.abc import Callable
from typing import Any


def on_current_gpu(function: Callable[..., None]) -> Callable[..., None]:
    """Return `function` for another thread to run, with this thread's current GPU."""
    cuda: Any = sys.modules.get("torch.cuda")  # It may be half imported.
    if not getattr(cuda, "is_initialized", bool)() or not (index := cuda.current_device()):
        return function

    def run(*arguments: Any) -> None:
        cuda.set_device(index)
        function(*arguments)

    return run
