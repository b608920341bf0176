"""Background tasks: generators that run beside a graph, and yield the seconds to sleep."""

import logging
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from spdl_nodes.engine.errors import check_seconds, describe
from spdl_nodes.engine.pool import Pool, Worker
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.stats import Stats

_log = logging.getLogger("spdl_nodes")


class RunningGraph:
    """What a background task is given. It does not keep the graph alive."""

    def __init__(self, run: Run) -> None:
        self._run = run
        #: As in `StageInfo.graph`.
        self.id = run.id

    def stats(self) -> Stats:
        """Return the graph's figures so far, as `node.stats()` does."""
        return self._run.read_stats()


Steps = Generator[float, None, None]
BackgroundTask = Callable[[RunningGraph], Steps]


def start(task: BackgroundTask, run: Run) -> Steps:
    """Run `task` on a thread until `run` closes. The caller must keep what this returns.

    The sleeping thread holds the task weakly, since it may well refer to the graph's owner.
    """
    name, steps = getattr(task, "__name__", type(task).__name__), task(RunningGraph(run))
    run.own(Pool(name, 1, partial(_Stepper, name, weakref.ref(steps)))).start()
    return steps


class _Stepper(Worker):
    def __init__(self, name: str, steps: "weakref.ref[Steps]") -> None:
        super().__init__()
        self._name, self._steps = name, steps
        self._stop: SimpleQueue[None] = SimpleQueue()

    def open(self) -> None:
        try:
            while (seconds := self._apply(_advance)) is not None and not self.retired:
                with suppress(Empty):
                    self._stop.get(timeout=seconds)
                    break
            self._apply(lambda steps: steps.close())
        except Exception:
            _log.exception("the background task %r failed; the graph goes on", self._name)
        self.retired = True

    def interrupt(self) -> None:
        self.retired = True
        self._stop.put(None)

    def _apply(self, function: Callable[[Steps], Any]) -> Any:
        steps = self._steps()
        return None if steps is None else function(steps)


def _advance(steps: Steps) -> float | None:
    for seconds in steps:
        if not isinstance(seconds, int | float) or not seconds >= 0:
            steps.throw(TypeError(f"a background task yields seconds to sleep, got {seconds!r}"))
        return min(seconds, 1e9)
    return None


@dataclass(frozen=True)
class StatsReporter:
    """A background task that reports each interval's `Stats`, and the rest when the graph stops.

    They go to `callback`, on the task's own thread, or else to the "spdl_nodes" logger at level
    INFO. An interval in which the graph was not read is left out.

    >>> reports = []
    >>> with sn.source(range(9)).map(abs).watch(sn.StatsReporter(60, reports.append)) as node:
    ...     _ = list(node)
    >>> reports[0]["map(abs)"].items
    9
    """

    every: float = 60
    callback: Callable[[Stats], object] | None = None

    def __post_init__(self) -> None:
        check_seconds("every", self.every)
        check_callback(self.callback)

    def __call__(self, graph: RunningGraph) -> Steps:
        earlier = Stats(())
        while True:
            try:
                yield self.every
            finally:
                stats = graph.stats()
                recent, earlier = stats.since(earlier), stats
                if recent.items or recent.wait_seconds:
                    self._report(graph, recent)

    def _report(self, graph: RunningGraph, stats: Stats) -> None:
        if self.callback is None:
            _log.info("graph %d:\n%s", graph.id, stats)
        else:
            self.callback(stats)


def check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function or None, got {describe(callback)}")
