"""Draw the README's chart: `python -m benchmarks.chart results.json docs/speed.svg`."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

WORKERS = 2
OURS, THEIRS = "#d9480f", "#adb5bd"
NAMES = {
    "spdl_nodes": "spdl_nodes",
    "spdl-torchcodec": "SPDL + torchcodec",
    "spdl-io": "SPDL",
    "torchdata-nodes": "torchdata.nodes",
    "dataloader-torchcodec": "DataLoader + torchcodec",
    "dataloader-pillow": "DataLoader + Pillow",
    "dali-cpu": "DALI on the CPU",
    "ffcv": "FFCV",
}


def draw(rows: list[dict]) -> Figure:
    rows = sorted(rows, key=lambda row: row["items_per_s"])
    figure = Figure(figsize=(7.5, 0.32 * len(rows) + 0.6), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [NAMES.get(row["loader"], row["loader"]) for row in rows],
        [row["items_per_s"] for row in rows],
        color=[OURS if row["loader"] == "spdl_nodes" else THEIRS for row in rows],
    )
    axes.bar_label(bars, fmt="{:,.0f}", padding=4)
    figure.suptitle(f"Images a second: JPEG, RandomResizedCrop(224) and flip, on {WORKERS} workers")
    axes.spines[:].set_visible(False)
    axes.tick_params(left=False, bottom=False, labelbottom=False)
    axes.margins(x=0.08, y=0.01)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="from `python -m benchmarks images --json`")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    rows = json.loads(options.results.read_text())["jobs"]["images"]["rows"]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 10}):
        draw([row for row in rows if row["workers"] == WORKERS]).savefig(options.picture)


if __name__ == "__main__":
    main()
