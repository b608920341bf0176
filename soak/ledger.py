"""Judges the batches that trainers received against the model."""

from collections import Counter
from dataclasses import dataclass, field

from soak.jobs import JOBS
from soak.report import Report


@dataclass
class Epoch:
    """One trainer's current epoch."""

    job: str
    number: int
    #: What each step gave, unless a resume went back before it.
    steps: list[list[str]] = field(default_factory=list)
    #: Each step's checksum. These outlast a resume, since the step must come again as it was.
    checksums: dict[int, int] = field(default_factory=dict)


class Ledger:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._open: dict[str, Epoch] = {}
        self._first_runs: dict[tuple[str, int], int] = {}

    def begin(self, trainer: str, job: str, epoch: int, step: int) -> None:
        """Note that a trainer starts an epoch, or resumes it after `step` batches."""
        current = self._open.get(trainer)
        if not current or (current.job, current.number) != (job, epoch):
            current = self._open[trainer] = Epoch(job, epoch)
        del current.steps[step:]

    def batch(self, trainer: str, lines: list[str], checksum: int) -> None:
        epoch = self._open[trainer]
        step = len(epoch.steps)
        epoch.steps.append(lines)
        if epoch.checksums.setdefault(step, checksum) != checksum and JOBS[epoch.job].is_repeatable:
            self.fault(trainer, "not repeatable", f"step {step} differs from its last run")

    def end(self, trainer: str) -> None:
        epoch = self._open[trainer]
        job = JOBS[epoch.job]
        received = Counter(job.assemble([line for lines in epoch.steps for line in lines]))
        expected = set(job.expected)
        for kind, lines in {
            "lost": expected - received.keys(),
            "repeated": {line for line, times in received.items() if times > 1},
            "wrong contents": received.keys() - expected,
        }.items():
            if lines:
                self.fault(trainer, kind, f"{len(lines)}, such as {sorted(lines)[:3]}")
        order = hash(tuple(epoch.checksums.values()))
        first_order = self._first_runs.setdefault((epoch.job, epoch.number), order)
        if job.is_repeatable and first_order != order:
            self.fault(trainer, "not repeatable", "the batches differ from another run's")
        self._report.counts.update(epochs=1, samples=received.total())
        self._report.epochs[trainer, epoch.job] += 1

    def fault(self, trainer: str, kind: str, detail: str) -> None:
        epoch = self._open.get(trainer)
        place = f", {epoch.job}, epoch {epoch.number}, step {len(epoch.steps)}" if epoch else ""
        self._report.fault(kind, f"{trainer} trainer{place}: {detail}")
