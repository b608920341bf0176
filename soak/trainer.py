"""A trainer runs rounds, each of one epoch of every job, and tells the supervisor every batch."""

import gc
import json
import logging
import os
import random
import time
import traceback
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import psutil

from soak import resources
from soak.child import Tell
from soak.graphs import Setup
from soak.jobs import JOBS
from soak.observe import checksum
from soak.sabotage import Saboteur

#: The chances at each step of a new graph.
SAVE, REBUILD, KILL_WORKER = 0.3, 0.04, 0.04
#: The jobs whose lasting graph is on processes. Each of their workers may hold a copy of torch.
KEPT_ON_PROCESSES = {"folder", "parquet", "merged", "subprocess", "drop_in", "drop_in_stream"}


@dataclass(frozen=True)
class Plan:
    setup: Setup
    jobs: list[str]
    sabotage: list[str]
    grace_seconds: float
    torch_workers: float

    def should_stop(self) -> bool:
        return (self.setup.folder / "stop").exists()


@dataclass
class Place:
    """A trainer's checkpoint."""

    epoch: int = 0
    job: int = 0
    step: int = 0
    state: Any = None


class Trainer:
    def __init__(self, tell: Tell, plan: Plan, seed: int) -> None:
        self.tell, self.plan, self.rng = tell, plan, random.Random(seed)
        self.saboteur = Saboteur(plan.sabotage, plan.setup.folder)
        self.held: deque[tuple[Any, int]] = deque()
        logging.getLogger("spdl_nodes").setLevel(logging.ERROR)  # The bad files are no news.

    def save(self, place: Place) -> None:
        """A trainer that is never killed needs no file."""

    def places(self, place: Place) -> Iterator[Place]:
        while not self.plan.should_stop():
            self.save(place)
            yield place
            rounds, job = divmod(place.job + 1, len(self.plan.jobs))
            place = Place(place.epoch + rounds, job)

    def steps(self, graph: Any, place: Place) -> Iterator[None]:
        """Run the rest of an epoch, and pause after each batch."""
        name = self.plan.jobs[place.job]
        self.tell("begin", job=name, epoch=place.epoch, step=place.step)
        for batch in graph:
            lines, crc = JOBS[name].observe(batch), checksum(batch)
            self.hold(batch, crc)
            self.tell("batch", lines=self.saboteur.spoil(lines, place.step), checksum=crc)
            place.step += 1
            yield
        self.tell("end")

    def hold(self, batch: Any, crc: int) -> None:
        """Keep batches for a while, past the end of their graph: they must never change."""
        self.held.append((batch, crc))
        self.saboteur.touch(batch)
        if len(self.held) > 8:
            old, crc = self.held.popleft()
            if checksum(old) != crc:
                self.tell("fault", name="changed batch", detail="a batch changed while it was held")

    def build(self, place: Place) -> Any:
        """Return the job's graph at `place`, with any settings."""
        job, rng = JOBS[self.plan.jobs[place.job]], self.rng
        on_processes = 0.5 if job.starts_quickly else self.plan.torch_workers
        backend = "process" if rng.random() < on_processes else "thread"
        workers = rng.randint(1, 2) if backend == "process" else rng.randint(0, 4)
        setup = replace(self.plan.setup, workers=workers, backend=backend, depth=rng.randint(0, 3))
        graph = job.build(setup)
        if place.state:
            graph.load_state_dict(json.loads(place.state))
        graph.set_epoch(place.epoch)
        return graph

    def run_with_mishaps(self, place: Place) -> None:
        """Finish an epoch on new graphs, which are closed, dropped or robbed of a worker."""
        others = set(psutil.Process().children())
        graph, has_killed = self.build(place), False
        while True:
            try:
                for _ in self.steps(graph, place):
                    if self.rng.random() < SAVE:
                        self.save(replace(place, state=json.dumps(graph.state_dict())))
                    if self.rng.random() < KILL_WORKER and not has_killed:
                        has_killed = self.kill_worker(set(psutil.Process().children()) - others)
                    if self.rng.random() < REBUILD:
                        break
                else:
                    return
            except RuntimeError as error:
                if not has_killed or not any(w in str(error) for w in ("SIGKILL", "Killed")):
                    raise
                self.tell("count", name="deaths of workers reported")
                if self.rng.random() < 0.5:  # The same graph can go on too.
                    graph.load_state_dict(graph.state_dict())
                    graph.set_epoch(place.epoch)
                    has_killed = False
                    continue
            place.state = json.dumps(graph.state_dict())
            if self.rng.random() < 0.5:
                graph.close()
            graph, has_killed = self.build(place), False
            self.tell("count", name="resumes in a new graph")

    def kill_worker(self, workers: set[psutil.Process]) -> bool:
        if workers:
            self.rng.choice(sorted(workers, key=lambda worker: worker.pid)).kill()
            self.tell("count", name="workers killed")
        return bool(workers)

    def attempt(self, work: Any, place: Place) -> None:
        """Report an error and go on, so that one fault does not hide the others."""
        try:
            work(replace(place))
        except Exception:
            self.tell("fault", name="error", detail=traceback.format_exc())


class SteadyTrainer(Trainer):
    """Is never killed, so that leaks add up. It also keeps one graph of each job for good."""

    def run(self) -> None:
        self.kept: dict[str, Any] = {}
        at_start = resources.holdings()
        for place in self.places(Place()):
            self.attempt(self.run_kept_graph, place)
            self.attempt(self.run_with_mishaps, place)
            if place.job == len(self.plan.jobs) - 1:
                self.saboteur.after_round()
                gc.collect()
                self.tell("reading", values=resources.measure())
        self.let_go(at_start)

    def let_go(self, at_start: set[str]) -> None:
        """With every graph closed, nothing of theirs may be left. This finds even a rare leak."""
        while self.kept:
            self.kept.popitem()[1].close()
        self.held.clear()
        gc.collect()
        deadline = time.monotonic() + self.plan.grace_seconds
        while (left := resources.holdings() - at_start) and time.monotonic() < deadline:
            time.sleep(0.05)
        if left:
            self.tell("fault", name="left after closing", detail=", ".join(sorted(left)))

    def run_kept_graph(self, place: Place) -> None:
        name = self.plan.jobs[place.job]
        if name not in self.kept:
            backend = "process" if name in KEPT_ON_PROCESSES else "thread"
            self.kept[name] = JOBS[name].build(replace(self.plan.setup, backend=backend))
        for _ in self.steps(self.kept[name], place):
            pass


class KilledTrainer(Trainer):
    """Is killed at any moment, and goes on from the file that it last saved."""

    def run(self) -> None:
        self.path = self.plan.setup.folder / "checkpoint.json"
        saved = json.loads(self.path.read_text()) if self.path.exists() else {}
        for place in self.places(Place(**saved)):
            self.attempt(self.run_with_mishaps, place)

    def save(self, place: Place) -> None:
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(vars(place)))
        os.replace(draft, self.path)


def train(tell: Tell, kind: type[SteadyTrainer | KilledTrainer], plan: Plan, seed: int) -> None:
    kind(tell, plan, seed).run()
