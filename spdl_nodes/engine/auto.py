"""`workers="auto"`: measures a window on the pulling thread, and resizes it within the limits."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, Any

from spdl_nodes.engine import limits
from spdl_nodes.engine.climb import Climber, Sample, Sampler
from spdl_nodes.engine.work import Outcome

if TYPE_CHECKING:
    from spdl_nodes.engine.window import Window

#: For each backend: the most workers, and each one's descriptors and bytes before any data.
_KINDS = {
    "thread": (1024, 2, 1 << 18),
    "async": (4096, 2, 1 << 15),
    "process": (128, 16, 1 << 25),
    "interpreter": (128, 4, 1 << 24),
}
#: How much of the rank's free memory the adapting stages of a graph may fill together.
_MEMORY_SHARE = 0.5
_MEMORY_SECONDS = 1.0
_STEP_SECONDS = 0.002
_MEMBERS_WEIGHED = 4


class Budget:
    """What the adapting stages of one graph share."""

    def __init__(self) -> None:
        self.cpus = limits.own_cpus()
        self.cores: dict[int, float] = {}


class Adapter:
    def __init__(
        self, kind: str, workers: int, budget: Budget, resize: Callable[[int], None]
    ) -> None:
        """`resize` changes the backend."""
        self._kind, self._budget, self._resize = kind, budget, resize
        self._number = len(budget.cores)
        budget.cores[self._number] = 0.0
        self._sampler, self._climber = Sampler(), Climber(workers, kind in ("thread", "async"))
        self._last = self._measured_at = 0.0
        #: What has not gone to the sampler yet. The window adds to it.
        self.step = Sample()
        self._free = self._room = self._process_bytes = self._chunk_bytes = 0.0

    def resume(self) -> None:
        """The time since the last stream does not count."""
        self._last, self.step = perf_counter(), Sample()

    def finished(
        self, window: Window, outcome: Outcome, inputs: Callable[[], Any], cold: bool
    ) -> None:
        step, now = self.step, perf_counter()
        if cold:  # A worker has only now started, and the others' results have piled up.
            self._sampler.restart(2 * window.workers)
        elif now - self._last < _STEP_SECONDS:
            return
        step.seconds, self._last, self.step = now - self._last, now, Sample()
        sample = self._sampler.add(step, window.workers)
        if sample is not None or not self._measured_at:
            weight = weigh(inputs().items) + weigh(outcome.outputs)
            self._chunk_bytes = max(weight, 0.8 * self._chunk_bytes)
            self._adapt(window, sample, outcome.process)

    def _adapt(self, window: Window, sample: Sample | None, process: int) -> None:
        now = self._last
        if not self._measured_at or now - self._measured_at > _MEMORY_SECONDS:
            self._measured_at, self._free = now, limits.own_free_memory()
            if self._kind == "process":
                self._process_bytes = limits.private_bytes(process)
            self._room = self._room_for(window)
        most = self._most()
        if sample is None:  # The first job: only memory can be judged so soon.
            workers = self._climber.workers = min(window.workers, most)
        else:
            cores = self._budget.cores
            cores[self._number] = sample.cores
            others = sum(cores.values()) - sample.cores
            cpus = max(self._budget.cpus - others, self._budget.cpus / len(cores))
            workers = self._climber.choose(sample, cpus, most)
        spare = (self._room / workers - self._worker_bytes()) / max(self._chunk_bytes, 1)
        window.widest = int(max(2, min(spare, 16)))
        if workers != window.workers:
            # The jobs in flight say nothing of the new count.
            self._sampler.restart(workers + 2 * window.workers)
            window.workers = workers
            self._resize(workers)

    def _worker_bytes(self) -> float:
        return max(_KINDS[self._kind][2], self._process_bytes)

    def _room_for(self, window: Window) -> float:
        held = window.workers * (self._worker_bytes() + 2 * self._chunk_bytes)
        return (self._free + held) * _MEMORY_SHARE / len(self._budget.cores)

    def _most(self) -> int:
        most, descriptors, _ = _KINDS[self._kind]
        fitting = self._room / (self._worker_bytes() + 2 * self._chunk_bytes)
        allowed = max(limits.descriptor_limit() / descriptors / len(self._budget.cores), 1)
        return int(max(1, min(max(most, self._budget.cpus), fitting, allowed)))


def weigh(value: Any, depth: int = 4) -> float:
    """Estimate the bytes in `value`, from a few members of each container."""
    try:
        if isinstance(size := getattr(value, "nbytes", None), int):
            return size
        if type(value).__module__.startswith("PIL."):
            return float(4 * value.width * value.height)
        if isinstance(value, Mapping):
            members = list(islice(value.values(), 64)) if isinstance(value, dict) else []
        elif isinstance(value, list | tuple):
            members = list(value[:: max(len(value) // _MEMBERS_WEIGHED, 1)])
        else:
            return sys.getsizeof(value) + (
                depth and weigh(getattr(value, "__dict__", ()), depth - 1)
            )
        if not members or not depth:
            return sys.getsizeof(value)
        return sum(weigh(member, depth - 1) for member in members) * len(value) / len(members)
    except Exception:  # A user's object may refuse anything; a sparse tensor has no nbytes.
        return 0.0
