"""Readers turn keys into items. Streams carry keys for as long as they can, so that workers read.

Workers import this module, so it may not import NumPy or torch when loaded.
"""

import threading
from dataclasses import dataclass
from typing import Any, Protocol

from spdl_nodes.engine.errors import noted


class Reader(Protocol):
    @property
    def name(self) -> str: ...

    def __call__(self, key: Any, /) -> Any: ...


@dataclass(eq=False)
class Read:
    """Reads one index of a map-style dataset."""

    name: str
    dataset: Any

    def __call__(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except Exception as error:
            raise noted(error, f"Raised in stage {self.name!r}, reading index {index}.")  # noqa: B904


class OneAtATime:
    """A dataset that is not thread-safe, behind a lock."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._lock = dataset, threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return OneAtATime, (self._dataset,)

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            return self._dataset[index]


@dataclass(eq=False)
class _Wrapping:
    read: Reader

    @property
    def name(self) -> str:
        return self.read.name


class ReadEach(_Wrapping):
    """Reads a batch of keys."""

    def __call__(self, keys: list[Any]) -> list[Any]:
        if not hasattr(self.read, "read_run"):
            return [self.read(key) for key in keys]
        items, error = self.read.read_run(keys, ())
        if error is not None:
            raise error
        return items  # type: ignore[no-any-return]


class ReadSecond(_Wrapping):
    """Reads a numbered key."""

    def __call__(self, pair: tuple[int, Any]) -> tuple[int, Any]:
        return pair[0], self.read(pair[1])


@dataclass(eq=False)
class ReadFrom:
    """Reads a key that comes with the number of its input."""

    reads: list[Reader | None]

    @property
    def name(self) -> str:
        return " + ".join(read.name for read in self.reads if read)

    def __call__(self, pair: tuple[int, Any]) -> Any:
        read = self.reads[pair[0]]
        return pair[1] if read is None else read(pair[1])


class ReadTogether(ReadFrom):
    """Reads a key from each input."""

    def __call__(self, keys: tuple[Any, ...]) -> Any:
        return tuple(map(super().__call__, enumerate(keys)))
