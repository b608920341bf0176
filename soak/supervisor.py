"""Starts the server and the trainers, kills one of them again and again, and hears them all."""

import random
import select
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import spdl_nodes
from soak import data, resources, server
from soak.child import Child, Tell, adopt_orphans
from soak.graphs import Setup
from soak.jobs import JOBS
from soak.ledger import Ledger
from soak.report import Report
from soak.trainer import KilledTrainer, Plan, SteadyTrainer, train

#: The killed trainer lives for up to so many batches.
LONGEST_LIFE = 200


@dataclass(frozen=True)
class Options:
    minutes: float = 30
    seed: int = 0
    jobs: list[str] = field(default_factory=lambda: list(JOBS))
    #: A trainer that is silent for this long hangs.
    hang_seconds: float = 120
    #: Workers may outlive their trainer for this long.
    grace_seconds: float = 20
    #: The share of new graphs that run on processes, of those whose workers import torch.
    torch_workers: float = 0.02
    sabotage: list[str] = field(default_factory=list)


def _write_data(tell: Tell, folder: Path, jobs: list[str]) -> None:
    for name in {JOBS[job].data for job in jobs} - {None}:
        (folder / name).mkdir()
        data.WRITERS[name](folder / name)


class Supervisor:
    """It runs no graph and no thread itself, so that it is safe to fork."""

    def __init__(self, options: Options, folder: Path) -> None:
        self.options, self.folder, self.rng = options, folder, random.Random(options.seed)
        self.report = Report()
        self.ledger = Ledger(self.report)
        self.readings: list[resources.Reading] = []
        self.children: dict[str, Child] = {}
        self.shared_memory: dict[str, set[str]] = {}
        self.url, self.batches_to_live = "", 0

    def run(self) -> Report:
        adopt_orphans()
        try:
            self.prepare()
            self.watch()
        finally:
            for name in reversed(list(self.children)):
                self.end(name)
        resources.judge_growth(self.readings, self.report)
        return self.report

    def prepare(self) -> None:
        for name in "DataLoader", "read_beton", "read_jsonl", "read_webdataset":
            getattr(spdl_nodes, name)  # Imported here, or else again after every kill.
        writer = Child(self.folder / "data.log", _write_data, self.folder, self.options.jobs)
        writer.process.join()
        writer.kill()
        if writer.process.exitcode:
            raise RuntimeError(f"the data could not be written:\n{writer.log.read_text()}")
        self.start("server", server.serve, self.folder, self.options.seed)
        while not self.url:
            if not self.listen():
                raise RuntimeError("the server did not start")
        self.start_trainer("steady", SteadyTrainer)
        self.start_trainer("killed", KilledTrainer)

    def watch(self) -> None:
        deadline = time.monotonic() + 60 * self.options.minutes
        stop = self.folder / "stop"
        while self.children.keys() != {"server"} and self.listen():
            if time.monotonic() > deadline and self.has_seen_enough():
                stop.touch()
            if self.batches_to_live <= 0 and not stop.exists():
                self.end("killed")
                self.report.counts["trainers killed and resumed"] += 1
                self.start_trainer("killed", KilledTrainer)

    def has_seen_enough(self) -> bool:
        """However short the time, growth needs three rounds, and each job a run with kills."""
        has_all = all(self.report.epochs["killed", job] for job in self.options.jobs)
        has_killed = self.report.counts["trainers killed and resumed"]
        return len(self.readings) >= 3 and bool((has_all and has_killed) or self.report.faults)

    def listen(self) -> bool:
        """Take in the children's news. Return False if one has hung or crashed."""
        select.select(self.children.values(), [], [], 0.1)
        for name, child in list(self.children.items()):
            self.record(name, child.events())
            if (code := child.process.exitcode) is not None:
                self.end(name)
                if code:
                    log = child.log.read_text(errors="replace")[-4000:]
                    self.ledger.fault(name, "crash", f"exit code {code}\n{log}")
                    return False
            elif (
                name != "server" and time.monotonic() - child.last_heard > self.options.hang_seconds
            ):
                self.ledger.fault(name, "hang", f"its threads are at\n{child.stacks()}")
                return False
        return True

    def record(self, name: str, events: list[tuple[str, dict[str, Any]]]) -> None:
        for kind, details in events:
            match kind:
                case "begin":
                    self.ledger.begin(name, **details)
                case "batch":
                    self.ledger.batch(name, **details)
                    self.batches_to_live -= name == "killed"
                case "end":
                    self.ledger.end(name)
                case "fault":
                    self.ledger.fault(name, details["name"], details["detail"])
                case "count":
                    self.report.counts[details["name"]] += 1
                case "reading":
                    self.readings.append(details["values"])
                    self.note_shared_memory(name)
                case "listening":
                    self.url = details["url"]

    def start(self, name: str, *work: Any) -> None:
        self.children[name] = Child(self.folder / f"{name}.log", *work)
        self.shared_memory[name] = set()

    def start_trainer(self, name: str, kind: type) -> None:
        setup, options = Setup(self.folder, self.url), self.options
        plan = Plan(
            setup, options.jobs, options.sabotage, options.grace_seconds, options.torch_workers
        )
        self.start(name, train, kind, plan, self.rng.getrandbits(64))
        self.batches_to_live = self.rng.randint(1, self.rng.choice([20, LONGEST_LIFE]))

    def note_shared_memory(self, name: str) -> None:
        if child := self.children.get(name):
            self.shared_memory[name] |= resources.named_shared_memory(child.process.pid)

    def end(self, name: str) -> None:
        self.note_shared_memory(name)
        self.record(name, self.children.pop(name).kill())
        living = {child.process.pid for child in self.children.values()}
        grace = self.options.grace_seconds
        resources.judge_remains(living, self.shared_memory[name], grace, self.report)
