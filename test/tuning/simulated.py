"""Stands in for the tuner's trials: a model of a graph on eight cores, with noise."""

import itertools
import math
import random
from dataclasses import asdict, dataclass, field

from spdl_nodes.tuning import StageProfile
from spdl_nodes.tuning.records import ADDED, Result

CPUS = 8
COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclass
class Stage:
    """Seconds an item: waiting, in native code and in Python."""

    wait: float = 0
    native: float = 0
    python: float = 0
    workers: int = 0
    backend: str = "thread"

    @property
    def seconds(self):
        return self.wait + self.native + self.python

    def alone(self, workers, backend):
        trip = 0 if not workers else 1e-3 if backend == "process" else 1e-5
        gil = self.python if backend == "thread" else 0
        crowding = 1 + 0.004 * workers
        spread = (self.seconds + trip) / max(workers, 1)
        return 1 / (crowding * max(spread, gil, trip, (self.native + self.python) / CPUS))


@dataclass
class Model:
    stages: dict
    step: float = 0
    #: The step holds the GIL, and so slows all threads beside it.
    python_step: bool = False
    noise: float = 0.03
    seed: int = 0
    #: Gives the `Result` of a request that goes wrong, or None.
    fault: object = lambda request: None
    requests: list = field(default_factory=list)

    def rate(self, settings):
        setups = [
            (stage, {"workers": stage.workers, "backend": stage.backend, **settings.get(name, {})})
            for name, stage in self.stages.items()
        ]
        inline = sum(stage.seconds for stage, setup in setups if not setup["workers"])
        load = max(inline, *(1 / stage.alone(**setup) for stage, setup in setups))
        prefetch = settings.get(ADDED)
        if prefetch is None or (self.python_step and prefetch.get("backend") != "process"):
            return 1 / (load + self.step)
        return 1 / max(load + (2e-4 if "backend" in prefetch else 0), self.step)

    def best(self):
        setups = [{"workers": 0, "backend": "thread"}]
        setups += [{"workers": n, "backend": b} for n in COUNTS for b in ("thread", "process")]
        buffers = [{}, {ADDED: {"depth": 2}}, {ADDED: {"depth": 2, "backend": "process"}}]
        return max(
            self.rate({**dict(zip(self.stages, chosen, strict=True)), **buffer})
            for chosen in itertools.product(setups, repeat=len(self.stages))
            for buffer in buffers
        )

    def __call__(self, request, folder, launcher, timeout):
        self.requests.append(request)
        draws = random.Random(f"{self.seed} {request.number}")

        def noisy(rate):
            return rate * math.exp(draws.gauss(0, self.noise))

        rate, survey = noisy(self.rate(request.settings)), self.survey(noisy)
        found = Result(rate, "same", [8], seconds=1, survey=survey if request.survey else {})
        return self.fault(request) or found

    def survey(self, noisy):
        knobs, stages = {}, []
        for name, stage in self.stages.items():
            knobs[name] = {"workers": stage.workers, "count": stage.workers}
            knobs[name]["backend"] = stage.backend
            share = stage.python / stage.seconds
            backends = ("thread", "process") if share > 0.5 else ("thread",)
            curves = {b: {n: noisy(stage.alone(n, b)) for n in COUNTS} for b in backends}
            inline = noisy(1 / stage.seconds)
            stages.append(asdict(StageProfile(name, inline=inline, curves=curves, gil_share=share)))
        knobs[ADDED] = {"depth": 0, "backend": "thread", "can_leave": True}
        ceiling = 1 / self.step if self.step else None
        fixed = {"cpus": CPUS, "text": "the profile", "sources": {}}
        return {"knobs": knobs, "stages": stages, "ceiling": ceiling, **fixed}


MISTUNED = {
    "few threads": lambda **more: Model({"fetch": Stage(wait=0.05, workers=2)}, **more),
    "threads under the GIL": lambda **more: Model({"parse": Stage(python=0.02, workers=8)}, **more),
    "two limits at once": lambda **more: Model(
        {"fetch": Stage(wait=0.02, workers=1), "decode": Stage(native=0.02, workers=1)}, **more
    ),
    "processes for nothing": lambda **more: Model(
        {"tag": Stage(python=1e-6, workers=4, backend="process"), "decode": Stage(native=0.002)},
        **more,
    ),
    "no prefetch": lambda **more: Model({"decode": Stage(native=0.05)}, step=0.01, **more),
    "a trainer in Python": lambda **more: Model(
        {"decode": Stage(native=0.05, workers=8)}, step=0.01, python_step=True, **more
    ),
}
