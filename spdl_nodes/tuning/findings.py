"""What `profile` returns."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from spdl_nodes.engine.stats import Stats
    from spdl_nodes.nodes.operation import Operation

#: A count of workers is enough if it gives this share of the best rate.
ENOUGH = 0.9


@dataclass(frozen=True)
class StageProfile:
    """One stage, measured alone. Its rates count the items that it takes, a second."""

    name: str
    location: str | None = None
    #: As the graph sets them.
    workers: int = 0
    backend: str = "thread"
    #: For a dataset's read: the stage whose workers do it.
    runs_in: str | None = None
    #: How many items it takes for each that the graph gives. After a filter, an estimate.
    items_per_output: float = 1.0
    #: The rate with no worker.
    inline: float | None = None
    #: The rate by "thread", "process" or "async", then by worker count.
    curves: Mapping[str, Mapping[int, float]] = field(default_factory=dict)
    #: The share of its time that it holds the GIL.
    gil_share: float | None = None
    #: Why it was not measured, or not in processes.
    error: str | None = None

    @property
    def holds_gil(self) -> bool:
        """Whether it holds the GIL for so long that threads cannot double its rate."""
        return (self.gil_share or 0) >= 0.5

    @property
    def seconds_per_output(self) -> float:
        """The time that one worker needs for each item of the graph."""
        return self.items_per_output / self.inline if self.inline else 0.0

    @property
    def best(self) -> tuple[int, str, float] | None:
        """The fewest workers that come near its top rate, their backend, and their rate."""
        return self._fewest_for(math.inf)

    def _fewest_for(self, rate: float) -> tuple[int, str, float] | None:
        points = [(0, "thread", self.inline)] if self.inline else []
        for backend, curve in self.curves.items():
            points += [(workers, backend, found) for workers, found in curve.items()]
        needed = min(rate, ENOUGH * max((point[2] for point in points), default=0))
        return next((point for point in points if point[2] >= needed), None)


@dataclass(frozen=True, repr=False)
class Profile:
    """What `sn.profile` found: a `StageProfile` for each stage, and the whole graph's rate.

    It prints as a table, and shows as a report in a notebook. `profile["name"]` is one stage.
    """

    stages: tuple[StageProfile, ...]
    #: The items a second of the whole graph as it is set up, under the step if there was one.
    rate: float | None
    #: The step's rate on cached items.
    ceiling: float | None
    #: The statistics of the run that gave `rate`.
    stats: Stats | None
    _graph: Operation[Any]

    def __getitem__(self, name: str) -> StageProfile:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise KeyError(f"no stage is called {name!r}; they are {[s.name for s in self.stages]}")

    @property
    def bottleneck(self) -> str | None:
        """The stage that held the whole graph back, or None if the step did."""
        if self.stats is not None:
            return self.stats.bottleneck
        loads = {s.name: s.seconds_per_output / max(s.workers, 1) for s in self.stages}
        return max(loads, key=loads.__getitem__, default=None)

    def __repr__(self) -> str:
        from spdl_nodes.tuning.wording import as_text

        return as_text(self)

    def plot(self) -> Figure:
        """Return a matplotlib figure of each stage's scaling."""
        from spdl_nodes.tuning.plotting import figure

        return figure(self)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return a report that needs no other file, script or network, and save it at `path`."""
        from spdl_nodes.tuning.report import page

        text = page(self)
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def _repr_html_(self) -> str:
        from spdl_nodes.tuning.report import body

        return body(self)
