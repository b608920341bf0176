"""Tells a gain from noise, with as few trials as it can.

It works on the logarithms of rates. Noise is the spread between trials of one candidate, pooled
over all candidates, since much of it differs from one process to the next.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from spdl_nodes.tuning.records import Candidate, Result, TuningError

#: A smaller gain is not worth a change.
_LEAST_GAIN = math.log(1.05)
#: A gain that may be believed without timing the other side again.
_PLAIN_GAIN = math.log(2)
_MOST_ROUNDS = 4
#: Two trials can agree by luck, so the estimate starts from this noise, with this weight.
_PRIOR_NOISE, _PRIOR_WEIGHT = 0.05, 1
#: Student's t at 99%, one-sided, from each number of degrees of freedom on.
_T = {1: 31.8, 2: 6.96, 3: 4.54, 4: 3.75, 5: 3.36, 6: 3.14, 8: 2.90, 10: 2.76, 15: 2.60, 30: 2.46}


@dataclass(frozen=True)
class Verdict:
    keep: bool
    text: str


class Judge:
    """`measure` runs a trial. Every candidate must give the output of the `first` result."""

    def __init__(
        self, measure: Callable[[Candidate], Result], baseline: Candidate, first: Result
    ) -> None:
        self._measure, self._digest = measure, first.digest
        self._logs: dict[str, list[float]] = defaultdict(list)
        self._faults: dict[str, str] = {}
        self._baseline = baseline
        self.record(baseline, first)

    @property
    def noise(self) -> float:
        """The standard deviation of one trial, as a share of its rate."""
        squares = sum((x - fmean(logs)) ** 2 for logs in self._logs.values() for x in logs)
        return math.sqrt((squares + _PRIOR_WEIGHT * _PRIOR_NOISE**2) / self._freedom())

    def rate(self, candidate: Candidate) -> float:
        return math.exp(fmean(self._logs[_key(candidate)]))

    def count(self, candidate: Candidate) -> int:
        return len(self._logs[_key(candidate)])

    def fault(self, candidate: Candidate) -> str | None:
        """What has gone wrong in any of its trials."""
        return self._faults.get(_key(candidate))

    def sample(self, candidate: Candidate) -> None:
        self.record(candidate, self._measure(candidate))

    def record(self, candidate: Candidate, result: Result) -> None:
        if result.error is not None:
            self._faults[_key(candidate)] = f"the trial {result.error}"
        elif result.digest == self._digest:
            self._logs[_key(candidate)].append(math.log(result.rate))
        elif candidate == self._baseline:
            raise TuningError(
                "the graph gives other output each time it is run, so no change can be checked. "
                "Draw with random_map or sn.seeded, not from a global generator; or pass "
                "--compare shapes to check only types and shapes"
            )
        else:
            self._faults[_key(candidate)] = "the output changed"

    def compare(self, candidate: Candidate, best: Candidate) -> Verdict:
        """Run trials until it is clear whether `candidate` is faster than `best`."""
        for rounds in range(1, _MOST_ROUNDS + 1):
            if rounds > 1:  # In turn, so that a machine whose load drifts favours neither.
                self.sample(best)
            self.sample(candidate)
            if fault := self.fault(candidate):
                return Verdict(False, f"rejected: {fault}")
            gain = math.log(self.rate(candidate) / self.rate(best))
            error = self.noise * math.sqrt(1 / self.count(candidate) + 1 / self.count(best))
            margin = error * _T[max(key for key in _T if key <= self._freedom())]
            figures = f"{self.rate(candidate):,.1f}/s, {math.expm1(gain):+.0%}"
            if gain > max(margin, _LEAST_GAIN if rounds > 1 else _PLAIN_GAIN):
                return Verdict(True, f"{figures}: kept")
            if gain + error / 2 < _LEAST_GAIN:
                break
        return Verdict(False, f"{figures}: {'slower' if gain < -margin else 'within the noise'}")

    def _freedom(self) -> int:
        return _PRIOR_WEIGHT + sum(len(logs) - 1 for logs in self._logs.values() if logs)


def _key(candidate: Candidate) -> str:
    return json.dumps([candidate.patch, candidate.settings], sort_keys=True)
