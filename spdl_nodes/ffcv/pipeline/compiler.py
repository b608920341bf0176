from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Compiler:
    """Nothing is compiled: an operation's code runs as the Python that it is."""

    is_enabled = False
    num_threads = 1

    @classmethod
    def set_enabled(cls, enabled: bool) -> None:
        """Has no effect."""

    @classmethod
    def set_num_threads(cls, count: int) -> None:
        """Has no effect: a loader has its own `num_workers`."""

    @classmethod
    def compile(cls, code: F, signature: Any = None) -> F:
        """Return `code` as it is."""
        return code

    @classmethod
    def get_iterator(cls) -> type[range]:
        """Return `range`, where FFCV has Numba's `prange`."""
        return range
