"""A profile in words, for the terminal and for the report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from spdl_nodes.engine import stats_table

if TYPE_CHECKING:
    from spdl_nodes.tuning.findings import Profile, StageProfile

_AT_CEILING = 0.95
_MINOR = 0.05
_SPARE = 2


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= 1e4:
        return f"{value / 1e6:.3g}M" if value >= 999_500 else f"{value / 1e3:.3g}k"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float | None) -> str:
    return stats_table.duration(seconds or None, "-")


def percent(share: float | None) -> str:
    return stats_table.percent(share, "-")


def crew(workers: int, backend: str) -> str:
    if not workers:
        return "inline"
    names = {"thread": ("thread", "threads"), "process": ("process", "processes")}
    return f"{workers} {names.get(backend, (backend, backend))[workers != 1]}"


def best_of(stage: StageProfile) -> str:
    if stage.best is None:
        return "-"
    workers, backend, rate = stage.best
    return f"{crew(workers, backend)}: {number(rate)}/s"


def advice(profile: Profile) -> list[str]:
    """Return what to do, the costliest stage first."""
    if profile.rate and profile.ceiling and profile.rate >= _AT_CEILING * profile.ceiling:
        return ["The trainer is the limit: a faster loader would gain nothing."]
    major = major_stages(profile)
    tops = [stage.best[2] / stage.items_per_output for stage in major if stage.best]
    reachable = min([*tops, profile.ceiling or math.inf])
    lines = [_advice(stage, reachable) for stage in major]
    lines += [f"{s.name} was not measured: {s.error}" for s in profile.stages if s.error]
    return [line for line in lines if line]


def major_stages(profile: Profile) -> list[StageProfile]:
    """Return the stages that take enough of the time to matter, the costliest first."""
    least = _MINOR * sum(stage.seconds_per_output for stage in profile.stages)
    major = [stage for stage in profile.stages if stage.seconds_per_output > least]
    return sorted(major, key=lambda stage: -stage.seconds_per_output)


def _advice(stage: StageProfile, reachable: float) -> str | None:
    """`reachable` is the graph's rate if every stage did its best."""
    needed = _SPARE * reachable * stage.items_per_output
    enough = stage._fewest_for(needed)
    assert enough is not None and stage.inline is not None
    workers, backend, rate = enough
    gil = f"holds the GIL {percent(stage.gil_share)} of the time"
    if not stage.curves:
        return (
            f"{stage.name} {f'{gil} and ' * stage.holds_gil}takes no workers: move its work into "
            "a map, or put a prefetch after it."
        )
    curve = stage.curves.get(stage.backend, {})
    now = max((r for count, r in curve.items() if count <= stage.workers), default=stage.inline)
    if now >= needed:
        return None
    if rate > 1.2 * now:
        options = f"workers={workers}" + f', backend="{backend}"' * (backend != "async")
        target = "it" if stage.runs_in is None else f"{stage.runs_in}, which reads it,"
        why = f"{gil}, and " * stage.holds_gil
        return (
            f"{stage.name} {why}would go {rate / now:.1f} times as fast: give {target} {options}."
        )
    if stage.holds_gil and stage.backend != "process":
        return f"{stage.name} {gil}, so more threads will not help: make it do less in Python."
    return f"{stage.name} gains nothing from more workers: make its work cheaper, or add CPUs."


def headline(profile: Profile) -> str:
    if profile.rate is None:
        return "The graph as a whole was not timed, because its source can be read only once."
    text = f"The graph gives {number(profile.rate)} items/s"
    if profile.ceiling:
        share = percent(min(profile.rate / profile.ceiling, 1))
        text += f", {share} of the trainer's ceiling of {number(profile.ceiling)}"
    return text + (f". The bottleneck is {profile.bottleneck}." if profile.bottleneck else ".")


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def as_text(profile: Profile) -> str:
    rows = [("stage", "set to", "an item", "an output", "GIL", "items/s by workers")]
    for stage in profile.stages:
        curves = [
            f"{backend} " + " ".join(f"{count}:{number(rate)}" for count, rate in curve.items())
            for backend, curve in stage.curves.items()
        ]
        times = duration(stage.inline and 1 / stage.inline), duration(stage.seconds_per_output)
        gil = percent(stage.gil_share) + " held" * stage.holds_gil
        setting = crew(stage.workers, stage.backend)
        rows.append((stage.name, setting, *times, gil, curves[0] if curves else "-"))
        rows += [("", "", "", "", "", curve) for curve in curves[1:]]
    return "\n".join([*table(rows), "", headline(profile), *advice(profile)])
