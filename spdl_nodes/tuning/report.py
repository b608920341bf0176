"""A profile as one HTML page. It has no script, and every text in it goes through `escaped`."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from importlib.resources import files
from typing import TYPE_CHECKING

from spdl_nodes.nodes.outline import outline
from spdl_nodes.nodes.picture import draw, escaped
from spdl_nodes.tuning.wording import advice, best_of, crew, duration, major_stages, number, percent

if TYPE_CHECKING:
    from spdl_nodes.tuning.findings import Profile, StageProfile

_LEFT, _RIGHT, _TOP, _BOTTOM = 40, 288, 12, 132


def page(profile: Profile) -> str:
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        "<title>Data loading profile</title>"
        "<style>body { margin: 0 } .sn-report { min-height: 100vh; box-sizing: border-box }</style>"
        f"</head><body>{body(profile)}</body></html>\n"
    )


def body(profile: Profile) -> str:
    style = files("spdl_nodes.tuning").joinpath("report.css").read_text(encoding="utf-8")
    lines = "".join(f"<li>{escaped(line)}</li>" for line in advice(profile))
    major = major_stages(profile)
    ranked = major + [stage for stage in profile.stages if stage not in major]
    charts = "".join(_chart(stage, stage in major) for stage in ranked if stage.curves)
    column = [
        _section("What to do", "", lines and f"<ul>{lines}</ul>"),
        _section(
            "Each stage alone",
            "Times are for one worker. An output is one item of the graph.",
            _alone(profile),
        ),
        _section("The graph as it ran", "Times are for one item of the stage.", _together(profile)),
    ]
    scaling = _section(
        "Scaling",
        "Items a second by the number of workers. A ring marks the graph's own setting.",
        charts and f'<div class="charts">{charts}</div>',
    )
    return (
        f'<div class="sn-report"><style>{style}</style><h1>Data loading profile</h1>'
        f'<div class="row">{_figures(profile)}</div>'
        f'<div class="row"><section class="graph">{_graph(profile)}</section>'
        f'<div class="column">{"".join(column)}</div></div><div class="row">{scaling}</div></div>'
    )


def _section(title: str, note: str, content: str) -> str:
    return content and f"<section><h2>{title}</h2>{note and f'<p>{note}</p>'}{content}</section>"


def _figures(profile: Profile) -> str:
    figures = {"Outputs a second": number(profile.rate)}
    if profile.ceiling:
        figures["Ceiling: the trainer on cached batches"] = number(profile.ceiling)
        if profile.stats is not None:
            figures["Time that the trainer waited"] = percent(profile.stats.waited)
    figures["Bottleneck"] = profile.bottleneck or ("the trainer" if profile.ceiling else "none")
    return "".join(
        f'<section><small>{label}</small><div class="figure">{escaped(value)}</div></section>'
        for label, value in figures.items()
    )


def _graph(profile: Profile) -> str:
    times = {stage.name: stage.seconds_per_output for stage in profile.stages}
    notes, marked = {}, []
    for part in outline(profile._graph):
        names = (part.name, part.node._label())
        if seconds := next(filter(None, map(times.get, names)), None):
            notes[part.name] = duration(seconds)
        if profile.bottleneck in names:
            marked.append(part.name)
    return draw(profile._graph, notes, marked)


def _table(heads: Sequence[str], rows: Sequence[tuple[bool, Sequence[str]]]) -> str:
    """Cells are HTML. A row whose flag is set is the bottleneck's."""
    lines = ["<tr>" + "".join(f"<th>{head}</th>" for head in heads) + "</tr>"]
    for slow, cells in rows:
        opening = '<tr class="slow">' if slow else "<tr>"
        lines.append(opening + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>")
    return f"<table>{''.join(lines)}</table>" if rows else ""


def _bar(text: str, share: float | None) -> str:
    return f'{text}<span class="bar"><i style="width:{min(share or 0, 1):.0%}"></i></span>'


def _alone(profile: Profile) -> str:
    longest = max((stage.seconds_per_output for stage in profile.stages), default=0) or 1
    rows, major = [], major_stages(profile)
    for stage in profile.stages:
        gil = percent(stage.gil_share)
        location = os.path.basename(stage.location or "")
        cells = (
            f"{escaped(stage.name)}<small>{escaped(location)}</small>",
            duration(stage.inline and 1 / stage.inline),
            _bar(duration(stage.seconds_per_output), stage.seconds_per_output / longest),
            f'<span class="warn">{gil}</span>' if stage.holds_gil and stage in major else gil,
            escaped(crew(stage.workers, stage.backend)),
            escaped(best_of(stage)),
        )
        rows.append((stage.name == profile.bottleneck, cells))
    return _table(("Stage", "An item", "An output", "GIL held", "Set to", "Best"), rows)


def _together(profile: Profile) -> str:
    rows = []
    for stage in profile.stats.stages if profile.stats else ():
        times = map(duration, (stage.mean, stage.p50, stage.p90, stage.p99))
        use = _bar(percent(stage.use), stage.use)
        cells = (escaped(stage.name), f"{stage.items:,}", f"{stage.failures:,}", *times, use)
        rows.append((stage.name == profile.bottleneck, cells))
    return _table(("Stage", "Items", "Failed", "Mean", "p50", "p90", "p99", "Workers busy"), rows)


def _chart(stage: StageProfile, matters: bool) -> str:
    counts = sorted({count for curve in stage.curves.values() for count in curve})
    top = _round_up(max(rate for curve in stage.curves.values() for rate in curve.values()))

    def x(count: int) -> float:
        return _LEFT + 10 + (_RIGHT - _LEFT - 20) * math.log2(count) / math.log2(max(counts[-1], 2))

    def y(rate: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * rate / top

    shapes = [
        f'<path d="M{_LEFT} {y(rate):.1f}H{_RIGHT}" stroke="var(--line)"/>'
        f'<text x="{_LEFT - 6}" y="{y(rate) + 3:.1f}" text-anchor="end">{number(rate)}</text>'
        for rate in (0, top / 2, top)
    ]
    shapes += [
        f'<text x="{x(count):.1f}" y="{_BOTTOM + 15}" text-anchor="middle">{count}</text>'
        for count in counts
    ]
    legend = []
    for backend, curve in stage.curves.items():
        colour = f"var(--{escaped(backend)})"
        points = " ".join(f"{x(count):.1f},{y(rate):.1f}" for count, rate in curve.items())
        shapes.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        for count, rate in curve.items():
            circle = f'<circle cx="{x(count):.1f}" cy="{y(rate):.1f}"'
            tip = escaped(f"{crew(count, backend)}: {number(rate)} items/s")
            shapes.append(f'{circle} r="3" fill="{colour}"><title>{tip}</title></circle>')
            if (count, backend) == (max(stage.workers, 1), stage.backend):
                shapes.append(f'{circle} r="6.5" fill="none" stroke="{colour}"/>')
        legend.append(f'<span style="color:{colour}">\u25cf</span> {escaped(backend)}')
    tag = ' <span class="tag">holds the GIL</span>' * (stage.holds_gil and matters)
    return (
        f"<div><h3>{escaped(stage.name)}{tag}</h3><small>{' &nbsp; '.join(legend)}</small>"
        f'<svg role="img" viewBox="0 0 {_RIGHT + 2} {_BOTTOM + 20}">{"".join(shapes)}</svg></div>'
    )


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value)
