"""Runs the real command on each graph, and times its answer beside the best of a grid.

The grid is written by hand and timed by a plain loop, so it owes nothing to the tuner. The exit
status is 1 if a graph stays under 90% of its best.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import spdl_nodes as sn
from benchmarks.photos import write_photos
from benchmarks.tuner import graphs
from spdl_nodes.engine.limits import own_cpus

CPUS = own_cpus()
TARGET = 0.9
#: For each graph: the seconds of the trainer's step, and the values to try for each argument.
CASES = {
    "waiting": (0, {"workers": [16, 32, 64], "prefetch": [None, (4,)]}),
    "python": (0, {"workers": [CPUS, 2 * CPUS], "backend": ["process"], "prefetch": [None, (4,)]}),
    "images": (
        0.01,
        {"label_workers": [0], "workers": [CPUS, 2 * CPUS], "prefetch": [None, (2,), (8,)]},
    ),
}


def rate(node, step, seconds):
    """Return the batches a second of a loop, after a fifth as long to warm up."""
    batches = iter(node)
    next(batches)
    for length in (seconds / 5, seconds):
        count, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < length:
            next(batches)
            count += 1
            if step:
                time.sleep(step)
    node.close()
    return count / elapsed


def run_case(name, folder, arguments):
    (step, grid), make = CASES[name], getattr(graphs, name)
    command = [sys.executable, "-m", "spdl_nodes", "tune", f"{graphs.__name__}:{name}"]
    command += ["--log", str(folder), "--seconds", str(arguments.seconds)]
    command += ["--trials", str(arguments.trials), *(["--step", str(step)] if step else [])]
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=None if arguments.verbose else subprocess.DEVNULL)
    took = time.perf_counter() - started
    settings = json.loads((folder / "settings.json").read_text())["settings"]

    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    best = max(points, key=lambda point: rate(make(**point), step, 0.6))
    # Timed again, in turn: the winner of a sweep is flattered by its luck.
    pair = sn.tuning.apply(make(), settings), make(**best)
    rounds = [[rate(node, step, 0.8) for node in pair] for _ in range(3)]
    tuned, top = map(median, zip(*rounds, strict=True))
    print(
        f"{name}: mistuned {rate(make(), step, 0.6):.1f}/s, tuned {tuned:.1f}/s, best {top:.1f}/s: "
        f"{tuned / top:.0%} of the best, in {took:.0f} s\n  tuned {settings}\n  best  {best}",
        flush=True,
    )
    return tuned / top


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuner", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="GRAPH", help=f"of {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, default=0.7, help="for each trial")
    parser.add_argument("--trials", type=int, default=9, help="for each graph, at most")
    parser.add_argument("--verbose", action="store_true", help="show the tuner's output")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.names) - CASES.keys():
        parser.error(f"no graph {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as folder:
        (photos := Path(folder, "photos")).mkdir()
        write_photos(photos, 64)
        os.environ[graphs.PHOTOS] = str(photos)
        shares = [
            run_case(name, Path(folder, name), arguments) for name in arguments.names or CASES
        ]
    return int(min(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
