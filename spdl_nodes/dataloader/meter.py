"""A loader's figures over all its epochs."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.dataloader.fetch import Reply
from spdl_nodes.engine import histogram
from spdl_nodes.engine.stats import StageStats, Stats

_FIGURES_A_REPLY = 5
_COUNTED_AT_ONCE = 1024 * _FIGURES_A_REPLY


class LoaderMeter:
    """A batch only leaves its figures in a list, which is counted many batches at a time."""

    name = "dataset"

    def __init__(self) -> None:
        #: The dataset's row, to which a `Tally` adds its failures.
        self.stats = StageStats(self.name, 0)
        self._rows = self.stats, StageStats("collate", 0), StageStats("pin_memory", 0)
        self._recent: list[float] = []

    def add(self, reply: Reply) -> None:
        recent, batches = self._recent, len(reply.batch)
        recent += (
            reply.samples,
            batches,
            reply.read_seconds,
            reply.collate_seconds,
            reply.pin_seconds,
        )
        if len(recent) >= _COUNTED_AT_ONCE:
            self._recent = []
            _count(self._rows, recent)

    def read(self, workers: int) -> Stats:
        pairs = zip(self._rows, (workers, workers, min(workers, 1)), strict=True)
        rows = tuple(replace(row, workers=n, _times=Counter(dict(row._times))) for row, n in pairs)
        _count(rows, self._recent.copy())
        return Stats(rows if rows[-1].seconds else rows[:-1])


def _count(rows: tuple[StageStats, ...], figures: list[float]) -> None:
    samples, batches, *times = np.fromiter(figures, float).reshape(-1, _FIGURES_A_REPLY).T
    for row, items, seconds in zip(rows, (samples, batches, batches), times, strict=True):
        if row.name != "pin_memory" or seconds.any():
            _add(row, items, seconds)


def _add(row: StageStats, items: NDArray[np.float64], seconds: NDArray[np.float64]) -> None:
    """A batch's samples are not timed apart, so each is given an equal share."""
    row.items += int(items.sum())
    row.seconds += float(seconds.sum())
    for size in map(int, np.unique(items[items > 0])):
        shares: Any = seconds[items == size] / size
        counts = histogram.counted(shares)
        row._times.update({bucket: count * size for bucket, count in counts.items()})
