"""Scaling curves as a matplotlib figure."""

from __future__ import annotations

from typing import TYPE_CHECKING

from spdl_nodes.io._extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from spdl_nodes.tuning.findings import Profile

_COLUMNS = 3


def figure(profile: Profile) -> Figure:
    pyplot = require("matplotlib.pyplot", "plot", "Profile.plot")
    stages = [stage for stage in profile.stages if stage.curves]
    if not stages:
        raise ValueError("no stage of this graph takes workers, so there is no curve to plot")
    columns, rows = min(len(stages), _COLUMNS), -(-len(stages) // _COLUMNS)
    drawn: Figure = pyplot.figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for place, stage in enumerate(stages, 1):
        axes = drawn.add_subplot(rows, columns, place)
        for backend, curve in stage.curves.items():
            axes.plot(list(curve), list(curve.values()), marker="o", label=backend)
        counts = sorted({count for curve in stage.curves.values() for count in curve})
        axes.set_title(stage.name + " (holds the GIL)" * stage.holds_gil, parse_math=False)
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, list(map(str, counts)))
        axes.set(xlabel="workers", ylabel="items/s", ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.grid(alpha=0.3)
        axes.legend()
    return drawn
