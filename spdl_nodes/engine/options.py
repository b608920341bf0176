"""The options that every transform takes."""

import platform
import sys
from collections.abc import Hashable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, TypedDict

from spdl_nodes.engine.errors import check_seconds, one_of, whole_number
from spdl_nodes.engine.limits import own_cpus

Catch = type[Exception] | tuple[type[Exception], ...]


class Options(TypedDict, total=False):
    """Keyword options of `map`, `random_map`, `filter`, `flat_map`, `collate` and `fields`."""

    #: 0 runs on the pulling thread; "auto" finds a count while the graph runs.
    workers: int | Literal["auto"]
    backend: Literal["thread", "process", "interpreter"] | Executor
    #: False delivers items as they finish.
    ordered: bool
    #: The stage's name in errors and statistics.
    name: str
    #: Seconds allowed for one call.
    timeout: float | None
    #: Apply the function to this field of the item only.
    key: Hashable
    on_error: Literal["raise", "skip", "replace"]
    #: The errors that `on_error` applies to.
    catch: Catch
    #: How many failures to tolerate in an epoch: a count, or a share of the items.
    max_failures: int | Fraction | None


@dataclass(frozen=True)
class Settings:
    """`Options`, checked and with their defaults."""

    workers: int | str | None = None
    backend: Any = "thread"
    ordered: bool = True
    name: str | None = None
    timeout: float | None = None
    key: Any = None
    on_error: str = "raise"
    catch: Catch = Exception
    max_failures: int | Fraction | None = None

    @classmethod
    def of(cls, options: Options) -> "Settings":
        if unknown := options.keys() - Options.__annotations__:
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"unknown option {min(unknown)!r}; the options are {known}")
        return cls(**options)

    def __post_init__(self) -> None:
        if isinstance(self.workers, str):
            one_of("workers, if not a count,", self.workers, ("auto",))
        elif self.workers is not None:
            whole_number("workers", self.workers)
        if not isinstance(self.backend, Executor):
            check_backend("backend, if not a concurrent.futures.Executor,", self.backend)
        if self.timeout is not None:
            check_seconds("timeout", self.timeout)
        one_of("on_error", self.on_error, ("raise", "skip", "replace"))
        kinds = self.catch if isinstance(self.catch, tuple) else (self.catch,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise TypeError(f"catch must be an Exception class or a tuple of them, got {kinds}")
        self._check_budget()

    def _check_budget(self) -> None:
        budget = self.max_failures
        if isinstance(budget, float):
            raise TypeError(
                f"max_failures must be a count or a fractions.Fraction, got {budget}; "
                "for a share of the items, write it like Fraction(1, 100)"
            )
        if isinstance(budget, Fraction):
            if not 0 <= budget <= 1:
                raise ValueError(f"max_failures must be a share from 0 to 1, got {budget}")
        elif budget is not None:
            whole_number("max_failures", budget)

    @property
    def tolerated(self) -> Catch:
        return () if self.on_error == "raise" else self.catch

    def in_processes(self) -> bool:
        """Whether the function runs in processes of ours, whose global generators we may seed."""
        return self._kind() == "process"

    def shares_memory(self) -> bool:
        return self._kind() == "thread"

    def keeps_functions(self) -> bool:
        """Whether workers get a function once and can hold any object, such as a dataset."""
        return self._kind() in ("thread", "process")

    def _kind(self) -> str:
        if not self.worker_count() or isinstance(self.backend, ThreadPoolExecutor):
            return "thread"
        if isinstance(self.backend, str):
            return self.backend
        return str(getattr(self.backend, "_worker_kind", "executor"))  # A PriorityExecutor says.

    def worker_count(self) -> int:
        if self.workers is None and self.backend == "thread":
            return 0
        if self.workers in (None, "auto"):
            return int(getattr(self.backend, "_max_workers", 0)) or own_cpus()
        return int(self.workers or 0)


def check_backend(name: str, backend: Any) -> None:
    one_of(name, backend, ("thread", "process", "interpreter"))
    if backend == "interpreter" and sys.version_info < (3, 14):
        raise ValueError(
            f"backend='interpreter' needs Python 3.14, and this is {platform.python_version()}; "
            "use backend='process'"
        )
