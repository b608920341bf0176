"""What `iter(node)` returns."""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

from spdl_nodes.nodes.driver import Driver

T = TypeVar("T", covariant=True)


class EpochIterator(Generic[T]):
    """One `for` loop over a graph. It takes effect at its first `next()`."""

    __slots__ = ("__weakref__", "_driver", "_ended", "_number", "_ready")

    def __init__(self, driver: Driver) -> None:
        driver.iterators += 1
        self._driver, self._number, self._ended = driver, driver.iterators, False
        self._ready: deque[T] = deque()  # The driver empties it when the stream is dropped.

    def __del__(self) -> None:
        self._driver.iterator_dropped(self._number)

    def __iter__(self) -> EpochIterator[T]:
        return self

    def __next__(self) -> T:
        if self._ready:
            return self._ready.popleft()
        driver = self._driver
        if self._number != driver.current_iterator or self._ended:
            self._take_over()
        try:
            self._ready = ready = driver.ready or driver.fetch()
        except StopIteration:
            self._ended = True
            raise
        item: T = ready.popleft()
        return item

    def _take_over(self) -> None:
        if self._ended:
            raise StopIteration
        if self._number < self._driver.current_iterator:
            raise RuntimeError(
                "this iterator is no longer valid: the graph was closed, or a newer loop over it "
                "has begun. For two loops at once, give each its own copy.copy(node)."
            )
        self._driver.switch_iterator(self._number)
