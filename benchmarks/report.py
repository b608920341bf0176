"""Turns a job's runs into medians and ratios, and those into Markdown."""

from statistics import median
from typing import Any

FIGURES = ("items_per_s", "first_batch_s", "cpu_us_per_item", "memory_mib")
#: Those that only some jobs have, with their headings.
OPTIONAL = {"percent_of_ideal": "% of ideal", "next_us": "next(), µs", "step_ms": "step, ms"}
OURS = "spdl_nodes"

Row = dict[str, Any]
#: The figures of each round, by loader and worker count.
Runs = dict[tuple[str, int], list[dict[str, float]]]


def summarize(runs: Runs) -> list[Row]:
    """Return one row a loader and worker count, with the fastest first at each count."""
    rows = []
    for (loader, workers), samples in runs.items():
        row = {"loader": loader, "workers": workers}
        figures = [*FIGURES, *(figure for figure in OPTIONAL if figure in samples[0])]
        row |= {figure: median(sample[figure] for sample in samples) for figure in figures}
        speeds = [sample["items_per_s"] for sample in samples]
        row |= {"spread": (max(speeds) - min(speeds)) / median(speeds), "runs": samples}
        rows.append(row)
    for row in rows:
        own = (other for other in rows if other["loader"] == row["loader"])
        fewest = min(own, key=lambda other: other["workers"])
        row["scaling"] = row["items_per_s"] / fewest["items_per_s"]
    return sorted(rows, key=lambda row: (row["workers"], -row["items_per_s"]))


def slower_peers(runs: Runs, workers: int, finalists: int | None) -> list[str]:
    """Return the peers that have run with `workers` and are not among the fastest so far."""
    rows = [row for row in summarize(runs) if row["workers"] == workers]
    peers = [row["loader"] for row in rows if not row["loader"].startswith(OURS)]
    return peers[finalists:] if finalists else []


def compare(rows: list[Row]) -> list[Row]:
    """Set each of our rows against the best peers with as many workers."""
    ratios = []
    for ours in (row for row in rows if row["loader"].startswith(OURS)):
        peers = [
            row
            for row in rows
            if row["workers"] == ours["workers"] and not row["loader"].startswith(OURS)
        ]
        if peers:
            fastest = max(peers, key=lambda row: row["items_per_s"])
            leanest = min(peers, key=lambda row: row["memory_mib"])
            ratios.append(
                {
                    "loader": ours["loader"],
                    "workers": ours["workers"],
                    "fastest_peer": fastest["loader"],
                    "speed_ratio": ours["items_per_s"] / fastest["items_per_s"],
                    "leanest_peer": leanest["loader"],
                    "memory_ratio": ours["memory_mib"] / leanest["memory_mib"],
                }
            )
    return ratios


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(header: list[str], body: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = []
    for name, *cells in [header, rule, *body]:
        padded = [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
        lines.append(f"| {' | '.join(padded)} |")
    return lines


def markdown(name: str, result: dict[str, Any]) -> str:
    header = ["loader", "workers", "items/s", "rounds", "spread", "scaling"]
    header += ["first batch, s", "CPU µs/item", "PSS, MiB"]
    optional = [figure for figure in OPTIONAL if any(figure in row for row in result["rows"])]
    header += [OPTIONAL[figure] for figure in optional]
    body = [
        [
            row["loader"],
            str(row["workers"]),
            number(row["items_per_s"]),
            str(len(row["runs"])),
            f"{row['spread']:.0%}",
            f"{row['scaling']:.2f}x",
            f"{row['first_batch_s']:.2f}",
            number(row["cpu_us_per_item"]),
            number(row["memory_mib"]),
            *(number(row[figure]) for figure in optional),
        ]
        for row in result["rows"]
    ]
    lines = [f"{name}: {result['title']}", "", *table(header, body), ""]
    for ratio in result["ratios"]:
        lines.append(
            f"- {ratio['loader']}, workers={ratio['workers']}: "
            f"{ratio['speed_ratio']:.2f}x the speed of the fastest peer ({ratio['fastest_peer']}), "
            f"{ratio['memory_ratio']:.2f}x the memory of the leanest ({ratio['leanest_peer']})"
        )
    for outcome in ("skipped", "failed"):
        lines += [f"- {loader}: {outcome}, {why}" for loader, why in result[outcome].items()]
    return "\n".join(lines)
