"""Loaders that differ by less than two runs of one loader do, timed by turns in one process.

It suits only loaders that rest between their turns: those without workers after any batch, and
those that do not prefetch across epochs after an epoch.
"""

import argparse
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter
from unittest.mock import patch

from benchmarks.__main__ import cache_folder
from benchmarks.isolate import prepare_task
from benchmarks.job import Epochs, load_job

TURN_SECONDS = 0.02


@dataclass(frozen=True)
class Contest:
    peers: tuple[str, ...]
    workers: int
    rounds: int


CONTESTS = {
    "drop_in_tiny": Contest(("dataloader",), workers=0, rounds=200),
    "drop_in_short": Contest(("dataloader",), workers=0, rounds=200),
    "drop_in_python": Contest(("dataloader",), workers=0, rounds=200),
    "text_packing": Contest(("tokenizer-alone-threads", "datasets"), workers=2, rounds=80),
}


def steps_of(epochs: Epochs, whole: bool) -> Iterator[object]:
    while True:
        if whole:
            yield deque(epochs(), maxlen=0)
        else:
            yield from epochs()


class Contestant:
    def __init__(self, job: str, loader: str, workers: int) -> None:
        data = Path(prepare_task(job, loader, str(cache_folder())))
        with patch.dict(os.environ):  # A loader's settings hold for its own turns only.
            epochs = load_job(job).loaders[loader].build(data, workers)
            self._environment = dict(os.environ)
        self._steps = steps_of(epochs, whole=workers > 0)
        self.seconds_a_step()  # The warm-up.

    def seconds_a_step(self) -> float:
        with patch.dict(os.environ, self._environment):
            started, count = perf_counter(), 0
            while (seconds := perf_counter() - started) < TURN_SECONDS:
                count += 1
                next(self._steps)
        return seconds / count


def compare(job: str, contest: Contest) -> dict[str, float]:
    """Return our speed over each peer's: the median of the rounds' ratios."""
    names, order = ["spdl_nodes", *contest.peers], Random(0)
    contestants = {name: Contestant(job, name, contest.workers) for name in names}
    rounds = [
        {name: contestants[name].seconds_a_step() for name in order.sample(names, len(names))}
        for _ in range(contest.rounds)
    ]
    return {
        peer: median(each[peer] / each["spdl_nodes"] for each in rounds) for peer in contest.peers
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=CONTESTS, help="default: all")
    chosen = parser.parse_args().job
    for job in [chosen] if chosen else CONTESTS:
        contest, loaders = CONTESTS[job], load_job(job).loaders
        if missing := {name for peer in contest.peers for name in loaders[peer].missing_packages()}:
            print(f"{job}: skipped; it needs {', '.join(sorted(missing))}")
            continue
        for peer, ratio in compare(job, contest).items():
            print(f"{job}: {ratio:.2f}x the speed of {peer}, over {contest.rounds} rounds")


if __name__ == "__main__":
    main()
