"""How `workers="auto"` chooses a count: it tries another, and keeps it if that pays.

Nothing here reads a clock or knows a backend, so it can be run on a simulation.
"""

import math
from collections import deque
from dataclasses import dataclass

_LEAST_SECONDS = 0.1
_LEAST_JOBS = 4
_WIDEST_STEP, _NARROWEST_STEP = 4.0, 1.5
#: More workers must raise the rate by this factor, and fewer may lower it by those.
_GAIN, _LOSS, _NOISE = 1.07, 0.96, 0.8
_FIRST_REST, _LONGEST_REST = 1.0, 30.0
#: The rest after a trial that slowed the stage is so long that the loss is this share of it.
_LOSS_TO_TRIALS = 0.03
_BRIEF_SECONDS = 0.3
#: A job with less CPU time than this spends it under the GIL. Such jobs get only part of a core:
#: once hundreds of threads queue for the GIL, their timed wakes can take every core for seconds.
_LIGHT_JOB_CPU, _LIGHT_JOBS_CORES = 250e-6, 0.8


@dataclass
class Sample:
    """What a stage did in a stretch of time, with one count of workers."""

    seconds: float = 0.0
    jobs: int = 0
    items: int = 0
    busy: float = 0.0
    cpu: float = 0.0
    #: How long the puller waited for the stage.
    waited: float = 0.0
    #: That, and its time handing jobs out and taking them in.
    attended: float = 0.0

    def add(self, jobs: int, items: int, busy: float, cpu: float) -> None:
        self.jobs += jobs
        self.items += items
        self.busy += busy
        self.cpu += cpu

    @property
    def rate(self) -> float:
        return self.items / self.seconds

    @property
    def latency(self) -> float:
        return self.busy / self.items

    @property
    def cores(self) -> float:
        return self.cpu / self.seconds


class Sampler:
    """Cuts a stage's finished jobs into samples that are long enough to compare."""

    def __init__(self) -> None:
        self._sample, self._ignored = Sample(), 1
        #: The longest recent pause, such as a trainer's step. A sample must span a few.
        self._gap = self._gap_in_sample = 0.0

    def restart(self, ignored: int) -> None:
        """Begin anew, after that many more jobs."""
        self._sample, self._ignored = Sample(), max(ignored, self._ignored)

    def add(self, step: Sample, workers: int) -> Sample | None:
        """Add a few jobs, and the time since the last ones. Return a sample if it is full."""
        if self._ignored > 0:
            self._ignored -= step.jobs
            return None
        sample = self._sample
        # A sample ends just as a pause does, so that it holds whole bursts.
        ends_pause = step.seconds > self._gap / 4
        self._gap_in_sample = max(self._gap_in_sample, step.seconds)
        self._gap = max(self._gap, step.seconds)
        sample.seconds += step.seconds
        sample.add(step.jobs, step.items, step.busy, step.cpu)
        sample.waited += step.waited
        sample.attended += step.attended
        least = max(_LEAST_SECONDS, min(2 * self._gap, 10.0))
        if sample.seconds < (least if ends_pause else 2 * least):
            return None
        if sample.jobs < max(2 * workers, _LEAST_JOBS):
            return None
        self._sample, self._gap, self._gap_in_sample = Sample(), self._gap_in_sample, 0.0
        return sample


@dataclass
class _Trial:
    """While another count is tried: the one to go back to, and the rate to beat."""

    workers: int
    rate: float
    seconds: float = 0.0


class Climber:
    """Grows while that is faster and CPUs are left, and shrinks while that is no slower."""

    def __init__(self, workers: int, shares_gil: bool) -> None:
        self.workers, self._shares_gil = workers, shares_gil
        self._trial: _Trial | None = None
        #: The latest rates of the count that is kept. Noise only lowers one, so the best counts.
        self._rates: deque[float] = deque(maxlen=3)
        #: The rate when the last trial ended. Far less than that means that the work has changed.
        self._settled_rate = 0.0
        #: The directions, 1 and -1, that have not paid since the last rest.
        self._failed: set[int] = set()
        self._step = _WIDEST_STEP
        self._resting, self._next_rest = 0.0, _FIRST_REST
        #: The time for an item when workers are not in each other's way.
        self._quickest = math.inf

    def choose(self, sample: Sample, cpus: float, most: int) -> int:
        """Return the next count, given the CPUs left to this stage and the most that fit."""
        is_alone = self.workers == 1 or not self._shares_gil
        self._quickest = sample.latency if is_alone else min(self._quickest, sample.latency)
        if sample.cores > 1.15 * cpus:
            most = min(most, max(int(self.workers * cpus / sample.cores), int(cpus), 1))
        if self.workers > most:
            self.workers, self._trial = most, None
            self._rates.clear()
            self._failed.add(1)
            return most
        if self._trial is not None and not self._judge(self._trial, sample):
            self.workers = min(self.workers, most)
            return self.workers
        self._rates.append(sample.rate)
        self._resting -= sample.seconds
        if max(self._rates) < self._settled_rate / 3:
            self._settled_rate = self._resting = 0.0
            self._step, self._next_rest = _WIDEST_STEP, _FIRST_REST
            self._failed.clear()
        if self._resting <= 0 and (count := self._worth_trying(sample, cpus, most)):
            self._trial, self.workers = _Trial(self.workers, max(self._rates)), count
        elif self._resting <= 0 and self._failed:
            self._failed.clear()
            self._resting = self._next_rest
            self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
        return self.workers

    def _judge(self, trial: _Trial, sample: Sample) -> bool:
        """Return whether the count on trial is kept. If not, go back or sample again."""
        grew, factor = self.workers > trial.workers, self.workers / trial.workers
        is_first, trial.seconds = not trial.seconds, trial.seconds + sample.seconds
        # If the rest still have time to spare, a slightly lower rate is the machine's noise.
        loss = _NOISE if sample.cores < 0.7 and self._explained(sample) < 0.7 else _LOSS
        if sample.rate >= trial.rate * (_GAIN if grew else loss):
            self._rates.clear()
            if grew:
                self._step, self._next_rest = _WIDEST_STEP, _FIRST_REST
            else:
                self._step = 1 / factor
                self._failed.add(1)
                self._rates.append(trial.rate)  # Or small losses would add up.
            self._trial, self._settled_rate = None, sample.rate
            return True
        if grew and is_first and sample.seconds < _BRIEF_SECONDS:
            return False  # New workers are slow at first.
        if grew:
            self._step = max(math.sqrt(factor), _NARROWEST_STEP)
            lost = 2 * trial.seconds * (1 - sample.rate / trial.rate)  # Resizing takes as long.
            rest = lost / _LOSS_TO_TRIALS if factor <= 2 else 0.0
            self._next_rest = min(max(self._next_rest, rest), _LONGEST_REST)
        elif sample.rate < 0.7 * trial.rate:  # All were needed, so the work itself is this slow.
            self._quickest = sample.latency
        if factor <= 2:  # Else the best count may lie between the two.
            self._failed.add(1 if grew else -1)
        self.workers, self._trial, self._settled_rate = trial.workers, None, trial.rate
        return False

    def _explained(self, sample: Sample) -> float:
        """Return the share of the puller's time here that so few workers would need at best."""
        return self._quickest * sample.items / self.workers / max(sample.attended, 1e-9)

    def _worth_trying(self, sample: Sample, cpus: float, most: int) -> int | None:
        workers, cores = self.workers, sample.cores
        if sample.waited < 0.03 * sample.seconds:
            return None  # Something else is the limit.
        can_shrink = self._shares_gil and workers > 1 and -1 not in self._failed
        half_would_do = max(self._quickest * max(self._rates), cores) < 0.52 * workers
        # Near its first count, even the quickest item may have been waiting for the GIL.
        if can_shrink and 0.7 < cores < 1.15 and (half_would_do or workers <= 2 * cpus):
            return workers // 2
        explained = self._explained(sample)
        if self._shares_gil and sample.cpu < _LIGHT_JOB_CPU * sample.jobs:
            cpus = min(cpus, _LIGHT_JOBS_CORES)
        if 1 not in self._failed and explained > 0.6 and cores < 0.85 * cpus and workers < most:
            step = self._step if explained > 0.85 else _NARROWEST_STEP
            factor = min(step, cpus / max(cores, 1e-9))
            return min(max(int(workers * factor), workers + 1), most)
        return workers // 2 if can_shrink and explained < 0.7 and half_would_do else None
