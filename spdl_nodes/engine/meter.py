"""The running counts behind `Stats`. They move once a chunk, and each has one writer at a time."""

import threading
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from time import perf_counter
from typing import Any

from spdl_nodes.engine import histogram
from spdl_nodes.engine.chunk import Tap
from spdl_nodes.engine.stats import StageStats

_COUNTED_AT_ONCE = 2048
_FIELDS = [each.name for each in fields(StageStats)]


@dataclass
class Meter(StageStats):
    _recent: list[float] = field(default_factory=list, repr=False)

    def add(self, items: int, seconds: float, cpu: float, times: Sequence[float] = ()) -> None:
        """Count a chunk. Without `times` for its items, each is given an equal share."""
        self.items += items
        self.seconds += seconds
        self.cpu_seconds += cpu
        if times or items == 1:
            recent = self._recent
            recent += times or (seconds,)
            if len(recent) > _COUNTED_AT_ONCE:
                self._recent = []
                self._times.update(histogram.counted(recent))
        elif items:
            self._times[histogram.bucket(seconds / items)] += items

    def snapshot(self) -> StageStats:
        stats = StageStats(**{name: getattr(self, name) for name in _FIELDS})
        stats._times = Counter(dict(self._times))
        stats._times.update(histogram.counted(self._recent.copy()))
        return stats


class Ledger(threading.local):
    """How much of this thread's time the stages and buffers of one graph have accounted for."""

    seconds = cpu = 0.0


class Consumer:
    """The time in `next()` and between its calls. The clock stops between loops."""

    def __init__(self) -> None:
        self.items = 0
        self.startup = self.waited = self.away = 0.0
        #: When the present call began, if there is one.
        self.since: float | None = None
        #: When the last call of the present loop ended, and how many items it gave.
        self.left: float | None = None
        self._given = 0

    def take(self, tap: Tap) -> deque[Any] | None:
        """Return `tap.refill()`, and time it."""
        self.since = since = perf_counter()
        if self.left is not None:
            self.away += since - self.left
            self.left = None
        try:
            ready = tap.refill()
        finally:
            self.since, now = None, perf_counter()
            if self.items:
                self.waited += now - since
            else:
                self.startup += now - since
        if ready:
            self.left, self._given = now, len(ready)
            self.items += self._given
        return ready

    def pause(self) -> None:
        if self.left is not None:
            self.away, self.left = self.times()[1], None

    def times(self) -> tuple[float, float]:
        """Return the seconds spent waiting and those spent away, up to now."""
        since, left, now = self.since, self.left, perf_counter()
        waiting = now - since if since is not None and self.items else 0.0
        # Cheap items are handed over many at a time, and the steps on them count as they pass.
        stepping = now - left if left is not None and self._given > 1 else 0.0
        return self.waited + waiting, self.away + stepping
