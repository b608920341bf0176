"""A graph's figures at one moment. `meter.py` gathers them, and `bottleneck.py` judges them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from spdl_nodes.engine import bottleneck, histogram

R = TypeVar("R", "StageStats", "BufferStats")


def _total(default: Any = 0.0) -> Any:
    """Declare a field that only grows, so that two snapshots can be subtracted."""
    return field(default=default, repr=False, metadata={"total": True})


@dataclass
class StageStats:
    """One stage's figures. Times are in seconds, and what is not known is None."""

    name: str
    #: As it is now; 0 is inline.
    workers: int
    #: The inputs worked on; for a source, its outputs.
    items: int = field(default=0, metadata={"total": True})
    #: The errors that were tolerated.
    failures: int = field(default=0, metadata={"total": True})
    #: Time spent in the stage's function, summed over its workers.
    seconds: float = field(default=0.0, metadata={"total": True})
    #: How much of that was on a CPU.
    cpu_seconds: float = _total()
    #: Unique in its graph, and rising downstream.
    id: int = 0
    #: "inline", "thread", "async", "process", "interpreter" or "executor".
    backend: str = "inline"
    #: The "path:line" that added it to the graph.
    location: str | None = None

    #: The id of the stage whose tasks do this one's work.
    _host: int | None = field(default=None, repr=False)
    _is_source: bool = field(default=False, repr=False)
    #: It cannot be given workers.
    _is_fixed: bool = field(default=False, repr=False)
    _adapts: bool = field(default=False, repr=False)
    #: The time that the figures cover.
    _span: float = field(default=0.0, repr=False)
    #: The time that its tasks took, divided by the workers that it had then.
    _load: float = _total()
    #: The same, for only its own part of the tasks.
    _own_load: float = _total()
    #: How long it kept the pulling thread, working there or making it wait.
    _held: float = _total()
    #: The part of `seconds` that was on the pulling thread, though it has workers.
    _unshared: float = _total()
    #: The part of `seconds` in which it was ready to run, but had no core.
    _queued: float = _total()
    _pulling: float = _total()
    #: From the submission of each task to its end.
    _in_flight: float = _total()
    _fullness: float = _total()
    _looks: int = _total(0)
    _times: Counter[int] = field(default_factory=Counter, repr=False, metadata={"total": True})

    @property
    def rate(self) -> float | None:
        """Items a second."""
        return self.items / self._span if self._span else None

    @property
    def mean(self) -> float | None:
        """The time for one item."""
        return self.seconds / self.items if self.items else None

    @property
    def p50(self) -> float | None:
        """The median time for one item."""
        return histogram.quantile(self._times, 0.5)

    @property
    def p90(self) -> float | None:
        """The time that 90% of the items stay within."""
        return histogram.quantile(self._times, 0.9)

    @property
    def p99(self) -> float | None:
        """The time that 99% of the items stay within."""
        return histogram.quantile(self._times, 0.99)

    @property
    def use(self) -> float | None:
        """The share of its workers' time, or of the pulling thread's, that it took."""
        return _share(self._own_load or self.seconds / max(self.workers, 1), self._span)

    @property
    def occupancy(self) -> float | None:
        """The share of its window that was finished and waiting, on average."""
        return _share(self._fullness, self._looks)

    @property
    def input_wait(self) -> float | None:
        """The share of the time that it waited for input, if it has workers of its own."""
        return _share(self._pulling, self._span) if self._looks else None

    @property
    def output_wait(self) -> float | None:
        """The share of the time that what follows it waited for it."""
        return _share(self._held, self._span) if self._host is None else None


@dataclass
class BufferStats:
    """One `prefetch`'s figures. What is not known is None."""

    name: str
    #: How many items it may hold.
    depth: int
    #: From the same series as the stages' ids.
    id: int = 0
    #: Its thread pulls the stages from this id up to its own.
    _first_id: int = field(default=0, repr=False)
    _span: float = field(default=0.0, repr=False)
    _made: int = _total(0)
    _taken: int = _total(0)
    _held: float = _total()
    _fullness: float = _total()
    _looks: int = _total(0)

    @property
    def occupancy(self) -> float | None:
        """How full it was when an item was asked for, on average."""
        return _share(self._fullness, self._looks)

    @property
    def output_wait(self) -> float | None:
        """The share of the time that what follows it waited for it."""
        return _share(self._held, self._span)


_STAGE_FIGURES = (
    *("items", "failures", "workers", "rate", "mean", "p50", "p90", "p99"),
    *("use", "occupancy", "input_wait", "output_wait"),
)


@dataclass(frozen=True, repr=False)
class Stats:
    """Figures for each stage that calls a function or reads data, upstream first.

    It prints as a table with a line of advice. `stats["name"]` is one stage.

    >>> node = sn.source(range(5)).map(abs)
    >>> _ = list(node)
    >>> node.stats()["map(abs)"].items
    5
    """

    stages: tuple[StageStats, ...]
    #: One for each `prefetch`.
    buffers: tuple[BufferStats, ...] = ()
    #: What the consumer has been handed.
    items: int = 0
    #: The time in loops over the graph, less `startup_seconds`.
    seconds: float = 0.0
    #: How much of `seconds` the consumer spent in `next()`.
    wait_seconds: float = 0.0
    #: The wait for the very first item.
    startup_seconds: float = 0.0

    def __post_init__(self) -> None:
        # Work begun before the clock was, or beyond what was taken, must not raise the rates.
        span = self.seconds and max(self.seconds, bottleneck.longest_work(self))
        names = _distinct([stage.name for stage in self.stages], "#")
        for stage, name in zip(self.stages, names, strict=True):
            stage._span, stage.name = span, name
        for buffer in self.buffers:
            buffer._span = self.seconds

    @property
    def waited(self) -> float | None:
        """The share of the time that the consumer waited for data."""
        return _share(self.wait_seconds, self.seconds)

    @property
    def slowest(self) -> StageStats | None:
        """The stage that limits the graph, even if the trainer is slower still."""
        return bottleneck.judge(self).stage

    @property
    def bottleneck(self) -> str | None:
        """The slowest stage's name, or None if the trainer is the limit or nothing has run."""
        verdict = bottleneck.judge(self)
        return None if verdict.stage is None or verdict.trainer_limits else verdict.stage.name

    @property
    def advice(self) -> str:
        """One line on what to do."""
        return bottleneck.advise(self)

    def since(self, earlier: Stats) -> Stats:
        """Return the figures for the time after an `earlier` snapshot of the same graph."""
        if earlier.items > self.items or earlier.startup_seconds not in (0, self.startup_seconds):
            return self  # The graph was closed in between, and began to count again.
        return Stats(
            _subtracted(self.stages, earlier.stages),
            _subtracted(self.buffers, earlier.buffers),
            self.items - earlier.items,
            max(self.seconds - earlier.seconds, 0.0),
            max(self.wait_seconds - earlier.wait_seconds, 0.0),
            self.startup_seconds - earlier.startup_seconds,
        )

    def to_dict(self) -> dict[str, float]:
        """Return the known figures as flat numbers, under keys like "map_decode/p99".

        Names keep only the characters that all loggers take.
        """
        figures = {"items": self.items, "seconds": self.seconds, "waited": self.waited}
        names = iter(_distinct([_plain(name) for name in self._names()], "_"))
        verdict = bottleneck.judge(self)
        for stage, name in zip(self.stages, names, strict=False):
            figures |= {f"{name}/{figure}": getattr(stage, figure) for figure in _STAGE_FIGURES}
            figures[f"{name}/is_bottleneck"] = stage is verdict.stage and not verdict.trainer_limits
        for buffer, name in zip(self.buffers, names, strict=True):
            figures[f"{name}/occupancy"] = buffer.occupancy
            figures[f"{name}/output_wait"] = buffer.output_wait
        return {key: float(value) for key, value in figures.items() if value is not None}

    def __iter__(self) -> Iterator[StageStats]:
        return iter(self.stages)

    def __getitem__(self, name: str) -> StageStats:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise KeyError(f"no stage is called {name!r}; they are {[s.name for s in self.stages]}")

    def __repr__(self) -> str:
        from spdl_nodes.engine.stats_table import table

        return table(self)

    def _names(self) -> list[str]:
        return [row.name for row in self.stages] + [row.name for row in self.buffers]


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_")


def _distinct(names: list[str], mark: str) -> list[str]:
    """Number the repeats of a name, from 2."""
    distinct: list[str] = []
    for name in names:
        numbered, number = name, 1
        while numbered in distinct:
            number += 1
            numbered = f"{name}{mark}{number}"
        distinct.append(numbered)
    return distinct


def _share(part: float, whole: float) -> float | None:
    return min(part / whole, 1.0) if whole else None


def _subtracted(rows: tuple[R, ...], earlier: tuple[R, ...]) -> tuple[R, ...]:
    before, result = {(row.id, row.name): row for row in earlier}, []
    for row in rows:
        old = before.get((row.id, row.name))
        totals = [each.name for each in fields(row) if each.metadata] if old else []
        result.append(replace(row, **{n: getattr(row, n) - getattr(old, n) for n in totals}))
    return tuple(result)
