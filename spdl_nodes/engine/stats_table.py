"""`Stats` as text, and how any report writes a time or a share."""

from spdl_nodes.engine.stats import BufferStats, StageStats, Stats

_HEADINGS = (
    *("stage", "workers", "items", "failed", "items/s", "mean", "p50", "p90", "p99"),
    *("use", "buffer", "in wait", "out wait"),
)
_LONGEST_NAME = 40


def table(stats: Stats) -> str:
    rows: list[StageStats | BufferStats] = [*stats.stages, *stats.buffers]
    cells = [list(_HEADINGS), *(_cells(row) for row in sorted(rows, key=lambda row: row.id))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    ]
    if stats.waited is not None:
        lines.append(
            f"The consumer took {stats.items:,} items in {duration(stats.seconds)} and waited "
            f"{stats.waited:.0%} of that time."
        )
    return "\n".join([*lines, stats.advice])


def _cells(row: StageStats | BufferStats) -> list[str]:
    name = row.name if len(row.name) <= _LONGEST_NAME else row.name[: _LONGEST_NAME - 3] + "..."
    if isinstance(row, BufferStats):
        return [name, *[""] * 9, percent(row.occupancy), "", percent(row.output_wait)]
    rate = "" if row.rate is None else f"{row.rate:,.{0 if row.rate >= 100 else 1}f}"
    return [
        *(name, str(row.workers), f"{row.items:,}", f"{row.failures:,}", rate),
        *map(duration, (row.mean, row.p50, row.p90, row.p99)),
        *map(percent, (row.use, row.occupancy, row.input_wait, row.output_wait)),
    ]


def percent(share: float | None, unknown: str = "") -> str:
    return unknown if share is None else f"{share:.0%}"


def duration(seconds: float | None, unknown: str = "") -> str:
    if seconds is None:
        return unknown
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"
