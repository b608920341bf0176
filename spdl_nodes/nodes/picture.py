"""Draws a graph as SVG, for notebooks and reports."""

from __future__ import annotations

import html
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from spdl_nodes.nodes.outline import Part, outline

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation

_HEIGHT, _ROW, _GAP, _MARGIN = 42, 62, 20, 8
_LETTER, _LONGEST = 7.3, 34
_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
# Fill and outline. Boxes carry their own colours, so that they read on light and dark pages.
_SOURCE, _STAGE, _BUFFER = ("#e3f4ea", "#4c9a6f"), ("#e4edfc", "#5581cf"), ("#f1eafb", "#9173c4")
_PLAIN, _MARKED = ("#f4f5f7", "#a9b0bc"), ("#fde9e4", "#d6512f")


def escaped(text: object) -> str:
    """Return `text` as it must be written to stay text in HTML or SVG, attributes included."""
    return html.escape(_NOT_IN_XML.sub("\ufffd", str(text)))


def draw(
    graph: Operation[Any], notes: Mapping[str, str] | None = None, marked: Collection[str] = ()
) -> str:
    """Return the picture. By a part's name, `notes` adds to its box and `marked` colours it red."""
    parts = outline(graph)
    texts = {part: _texts(part, (notes or {}).get(part.name)) for part in parts}
    width = max(len(_cut(text)) for pair in texts.values() for text in pair) * _LETTER + 28
    corners = {
        part: (_MARGIN + column * (width + _GAP), _MARGIN + row * _ROW)
        for part, (column, row) in _places(parts).items()
    }
    shapes = [
        _arrow(corners[source], corners[part], width) for part in parts for source in part.inputs
    ]
    for part in parts:
        colours = _MARKED if part.name in marked else _colours(part)
        shapes.append(_box(corners[part], width, texts[part], colours))
    right = max(x for x, _ in corners.values()) + width + _MARGIN
    bottom = max(y for _, y in corners.values()) + _HEIGHT + _MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{right:.0f}" '
        f'height="{bottom:.0f}" viewBox="0 0 {right:.0f} {bottom:.0f}" text-anchor="middle" '
        'style="max-width: 100%; height: auto" '
        f'font-family="ui-monospace, Menlo, Consolas, monospace">{"".join(shapes)}</svg>'
    )


def _texts(part: Part, note: str | None) -> tuple[str, str]:
    node = part.node
    if hasattr(node, "_settings"):
        settings = vars(node)["_settings"]
        backend = settings.backend
        kind = backend if isinstance(backend, str) else type(backend).__name__
        if getattr(node, "_is_async", False):
            kind = "async"
        count = settings.workers if settings.workers is not None else settings.worker_count()
        title, detail = part.name, f"{count} \u00d7 {kind}" if count else "inline"
    else:
        kind, _, arguments = node._label().partition("(")
        title, detail = kind, arguments.removesuffix(")")
    if note and detail:
        return title, f"{_cut(detail, _LONGEST - len(note) - 3)} \u00b7 {note}"
    return title, note or detail


def _colours(part: Part) -> tuple[str, str]:
    if not part.inputs or part.node._streams_files:
        return _SOURCE
    if hasattr(part.node, "_settings"):
        return _STAGE
    return _BUFFER if part.node._transparent else _PLAIN


def _places(parts: list[Part]) -> dict[Part, tuple[float, int]]:
    """Give each chain a column of its own, and put a part that joins several between them."""
    places: dict[Part, tuple[float, int]] = {}
    continued: set[Part] = set()
    columns = 0
    for part in parts:
        row = max((places[source][1] + 1 for source in part.inputs), default=0)
        if len(part.inputs) > 1:
            column = sum(places[source][0] for source in part.inputs) / len(part.inputs)
        elif part.inputs and part.inputs[0] not in continued:
            column = places[part.inputs[0]][0]
        else:
            column, columns = columns, columns + 1
        while any(row == at and abs(column - other) < 1 for other, at in places.values()):
            row += 1
        continued.update(part.inputs)
        places[part] = column, row
    return places


def _arrow(start: tuple[float, float], end: tuple[float, float], width: float) -> str:
    x0, y0, x1, y1 = start[0] + width / 2, start[1] + _HEIGHT, end[0] + width / 2, end[1]
    bend = y1 - 12
    return (
        f'<path d="M{x0:.0f} {y0}V{bend}H{x1:.0f}V{y1 - 5}" fill="none" stroke="#8a93a3" '
        f'stroke-width="1.4" stroke-linejoin="round"/>'
        f'<path d="M{x1 - 4:.0f} {y1 - 6}h8l-4 6z" fill="#8a93a3"/>'
    )


def _box(
    corner: tuple[float, float], width: float, texts: tuple[str, str], colours: tuple[str, str]
) -> str:
    (x, y), (title, detail) = corner, texts
    middle = f"{x + width / 2:.0f}"
    return (
        f"<g><title>{escaped(' '.join(texts))}</title>"
        f'<rect x="{x:.0f}" y="{y}" width="{width:.0f}" height="{_HEIGHT}" rx="8" '
        f'fill="{colours[0]}" stroke="{colours[1]}"/>'
        f'<text x="{middle}" y="{y + (18 if detail else 25)}" font-size="12" font-weight="600" '
        f'fill="#1c2330">{escaped(_cut(title))}</text>'
        f'<text x="{middle}" y="{y + 33}" font-size="11" fill="#525c6e">{escaped(_cut(detail))}'
        "</text></g>"
    )


def _cut(text: str, longest: int = _LONGEST) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "\u2026"
