"""Times one stage alone, with more and more workers."""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import chain, islice
from time import perf_counter
from typing import Any

from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.source import IndexedSource
from spdl_nodes.nodes.transform import Map
from spdl_nodes.tuning.capture import fed_by
from spdl_nodes.tuning.copies import fresh, takes_workers, with_options
from spdl_nodes.tuning.gil import GilProbe

#: Twice the workers have to give this much more to count as scaling.
_SCALES = 1.15
# Enough that reads are not answered by a cache of the last few.
_KEYS = 1 << 16
_GIL_SECONDS = 0.2


class _Cycle:
    """A dataset of any length, that gives copies of a few items in turn."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items, self.length, self.start = items, 1, 0

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return fresh(self.items[(self.start + index) % len(self.items)])


class Bench:
    """A stage and items for it. Rates are in those items a second."""

    def __init__(self, node: Operation[Any], items: Sequence[Any], seconds: float) -> None:
        self._items, self._seconds = _Cycle(items), seconds
        # Read on this thread, so that a worker process is sent each item as it would be in use.
        self.node = fed_by(node, IndexedSource(self._items, thread_safe=False))
        self._last_rate = 0.0

    def inline(self) -> tuple[float, float]:
        """Return the rate with no worker, and the share of that time that the GIL is held."""
        probe = GilProbe()
        return self._rate(0, "thread", max(self._seconds, _GIL_SECONDS), probe), probe.share

    def curve(self, backend: str, most: int, cpus: int) -> dict[int, float]:
        """Return the rates by worker count, until two rises in a row have gained nothing."""
        rates: dict[int, float] = {}
        for workers in sorted({min(most, count) for count in (cpus, *(2**n for n in range(12)))}):
            rates[workers] = self._rate(workers, backend, self._seconds)
            earlier = [rate for count, rate in rates.items() if count <= workers / 4]
            if earlier and max(rates.values()) < _SCALES * max(earlier):
                break
        return rates

    def _rate(self, workers: int, backend: str, seconds: float, probe: Any = None) -> float:
        node, step = self.node, max(workers, 1)
        if takes_workers(node):
            node = with_options(node, workers=workers, backend=backend, max_failures=None)
        with node:
            self._time(node, 2 * step)  # Starts the workers.
            with probe or nullcontext():
                count = self._last_rate * seconds if workers > 1 else 0
                while True:
                    count = step * max(2, round(count / step))  # No worker idles at the end.
                    elapsed = self._time(node, count)
                    if elapsed > 0.7 * seconds:
                        self._last_rate = count / elapsed
                        return self._last_rate
                    count = count * min(seconds / elapsed, 30) + step

    def _time(self, node: Operation[Any], count: int) -> float:
        self._items.start += self._items.length
        self._items.length, started = count, perf_counter()
        deque(node, maxlen=0)
        return perf_counter() - started


def reading(source: Operation[Any], seconds: float) -> Bench | None:
    """Return a bench for the reads of an indexed source, if workers would do them."""
    run = Run()
    try:
        plan = source.shuffle()._as_operation()._plan(run)
        if plan._read is None:
            return None
        chunks = plan._stream(Epoch(0, scope=run.scope()), {}, None)
        keys = list(islice(chain.from_iterable(chunk.items for chunk in chunks), _KEYS))
        read = plan._read
    finally:
        run.close(5)
    return Bench(Map(IndexedSource(keys), read, {"name": read.name}), keys, seconds)
