"""Operations that rearrange a stream one window at a time, and resume by reading one again."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, Protocol

from spdl_nodes.engine.chunk import Cursor, Entry, Mark


class Gathering(Protocol):
    """One window. What it does must depend only on the items that it is given."""

    def add(self, item: Any, position: Any) -> bool:
        """Take an item, and return whether the window is complete."""

    def outputs(self) -> list[Any]: ...


class _Reading:
    def __init__(self, stream: Iterator[Entry], window: Gathering) -> None:
        self._stream, self.window = stream, window
        self.count = 0
        self.after: Mark | None = None
        self._complete = False
        self._error: Exception | None = None

    def read(self, count: int | None = None) -> None:
        if self._error is not None:
            raise self._error
        for item, position, after in islice(self._stream, 0 if self._complete else count):
            self.count, self.after = self.count + 1, after
            self._complete = self.window.add(item, position)
            if self._complete:
                return

    def read_ahead(self, count: int) -> None:
        try:
            self.read(count)
        except Exception as error:  # It takes its turn, after the window before it.
            self._error = error


def by_windows(
    stream: Iterator[Entry], windows: Iterator[Gathering], cursor: Cursor, taken: int
) -> Iterator[tuple[Any, Mark, int]]:
    """Yield each output, where its resume reads from, and how many outputs that must skip.

    The next window fills while this one empties, so that the consumer never waits for a whole one.
    """
    before: Mark = lambda: cursor  # noqa: E731
    reading = _Reading(stream, next(windows))
    while True:
        reading.read()
        if (after := reading.after) is None:
            return
        outputs = deque(reading.window.outputs()[taken:])
        share = -(-reading.count // max(taken + len(outputs), 1))
        reading = _Reading(stream, next(windows))
        while outputs:
            output, taken = outputs.popleft(), taken + 1
            yield (output, before, taken) if outputs else (output, after, 0)
            reading.read_ahead(share)
        before, taken = after, 0
