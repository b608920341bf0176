"""`profile`: each stage of a graph alone, at rising concurrency, on the graph's own items."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from spdl_nodes.engine.errors import check_seconds, describe, whole_number
from spdl_nodes.engine.limits import own_cpus
from spdl_nodes.nodes.batch import Batch
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.outline import Part, identity, outline
from spdl_nodes.nodes.source import IndexedSource
from spdl_nodes.tuning import copies
from spdl_nodes.tuning.capture import Sample, capture, feeder, share_of, works_on_items
from spdl_nodes.tuning.findings import Profile, StageProfile
from spdl_nodes.tuning.gil import GilProbe
from spdl_nodes.tuning.pace import Step, ceiling, epochs, pace
from spdl_nodes.tuning.scaling import Bench, reading
from spdl_nodes.tuning.settings import knobs_of

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from spdl_nodes.engine.stats import Stats

#: The whole graph is timed for this many times as long as one point of a curve.
_WHOLE = 4
#: Processes take seconds to start, so they are tried only for a stage with this share of the work.
_WORTH_PROCESSES = 0.1


def profile(
    node: Node[Any] | DataLoader[Any],
    step: Step | None = None,
    *,
    seconds: float = 0.25,
    max_workers: int = 256,
    processes: bool = True,
) -> Profile:
    """Measure how each stage scales and whether it holds the GIL. Print the result, or plot it.

    It runs copies, so the graph's state and the global generators stay as they are. Your functions
    are called many times on the same few items, from several threads.

    `step(batch)` is your training step. With it, the result has the `ceiling`: the step's rate on
    cached batches, which no loader can beat. `seconds` is the time for one point of a curve. A
    costly stage that holds the GIL is also tried in `processes`. No curve goes past
    `max_workers`.
    """
    check_seconds("seconds", seconds)
    if step is not None and not callable(step):
        raise TypeError(f"step must be a function of one batch, got {describe(step)}")
    graph = copies.graph_of(node)
    copies.require_rereadable(graph)
    most = whole_number("max_workers", max_workers, least=1)
    epoch = node.epoch if isinstance(node, Node) else 0
    return Profiler(graph, seconds, most, processes, epoch).run(step)


@dataclass
class Profiler:
    graph: Operation[Any]
    seconds: float = 0.25
    max_workers: int = 256
    processes: bool = True
    epoch: int = 0

    def run(self, step: Step | None) -> Profile:
        graph = copies.detached(self.graph)
        rate = stats = top = None
        with copies.unnoticed():
            stages = self.stages()
            if not copies.read_once(graph):
                rate, stats = self._whole(graph, step)
                top = step and ceiling(graph, _WHOLE * self.seconds, step)
        return Profile(tuple(stages), rate, top, stats, self.graph)

    def stages(self) -> list[StageProfile]:
        graph = copies.detached(self.graph)
        samples, outputs = capture(graph, self.epoch, _WHOLE * self.seconds)
        parts, knobs = outline(graph), knobs_of(graph)
        found: list[tuple[StageProfile, Bench | None]] = []
        for part in parts:
            node, host = part.node, _host(part, parts)
            if not (works_on_items(node) or _is_source(part, parts)):
                continue
            counted = feeder(node) if works_on_items(node) else node
            share = share_of(counted, graph) or _seen(part, parts, samples) / outputs or 1.0
            own = knobs.get(host.name if host else part.name, {})
            stage = StageProfile(
                name=part.name if works_on_items(node) else node._label(),
                location=getattr(node, "_location", None),
                workers=own.get("count", 0),
                backend=own.get("backend", "thread"),
                runs_in=host.name if host else None,
                items_per_output=share,
            )
            try:
                found += self._in_threads(stage, node, samples.get(identity(node), Sample()))
            except Exception as error:
                found.append((replace(stage, error=_brief(error)), None))
        total = sum(stage.seconds_per_output for stage, _ in found)
        return [self._in_processes(stage, bench, total) for stage, bench in found]

    def _in_threads(
        self, stage: StageProfile, node: Operation[Any], sample: Sample
    ) -> list[tuple[StageProfile, Bench | None]]:
        """Return the measured stage, or nothing for a source that has no work to measure."""
        if works_on_items(node):
            if not sample.items:
                return [(replace(stage, error="no item reached it"), None)]
            bench = Bench(node, sample.items, self.seconds)
        elif node._indexed and (reads := reading(node, self.seconds)):
            bench = reads
        elif copies.read_once(node) or _is_plain(node):
            return []
        else:
            with node._as_operation() as running, GilProbe() as probe:
                running.set_epoch(self.epoch)
                rate = pace(epochs(running), self.seconds, None)
            return [(replace(stage, inline=rate, gil_share=probe.share, runs_in=None), None)]
        rate, gil_share = bench.inline()
        stage = replace(stage, inline=rate, gil_share=gil_share)
        if not copies.takes_workers(bench.node):
            return [(stage, None)]
        kind = "async" if getattr(node, "_is_async", False) else "thread"
        curve = bench.curve("thread", self.max_workers, own_cpus())
        return [(replace(stage, curves={kind: curve}), bench)]

    def _in_processes(self, stage: StageProfile, bench: Bench | None, total: float) -> StageProfile:
        costly = stage.holds_gil and stage.seconds_per_output >= _WORTH_PROCESSES * total
        wanted = "thread" in stage.curves and (costly or stage.backend == "process")
        if bench is None or not wanted or not self.processes:
            return stage
        try:
            most = min(self.max_workers, max(own_cpus(), stage.workers * (not costly)))
            curve = bench.curve("process", most, own_cpus())
        except Exception as error:
            return replace(stage, error=f"in processes, {_brief(error)}")
        return replace(stage, curves={**stage.curves, "process": curve})

    def _whole(self, graph: Operation[Any], step: Step | None) -> tuple[float, Stats]:
        earlier: list[Stats] = []
        with copies.on_copies(graph) as running:
            running.set_epoch(self.epoch)
            items, seconds = epochs(running), _WHOLE * self.seconds
            rate = pace(items, seconds, step, lambda: earlier.append(running.stats()))
            stats = running.stats().since(earlier[0])
        users = tuple(stage for stage in stats if not stage.name.startswith(copies.COPYING))
        return rate, replace(stats, stages=users)


def _is_source(part: Part, parts: list[Part]) -> bool:
    streams = [each.node.input for each in parts if _opens_files(each.node)]
    lists_files = any(
        identity(part.node) == identity(n) for files in streams for n in files._walk()
    )
    return _opens_files(part.node) or not (part.inputs or lists_files)


def _opens_files(node: Operation[Any]) -> bool:
    """Whether it is a reader whose input only says which files, or parts of them, to read."""
    return node._streams_files or node._kind == "read_groups"


def _is_plain(node: Operation[Any]) -> bool:
    return isinstance(node, IndexedSource) and type(node._dataset) in (list, tuple, range)


def _host(part: Part, parts: list[Part]) -> Part | None:
    """Return the stage whose workers read the indexed source `part`."""
    if part.inputs or not part.node._indexed:
        return None
    while later := _after(part, parts):
        if copies.takes_workers(later.node):
            return later
        if later.node._transparent or not (later.node._indexed or isinstance(later.node, Batch)):
            break
        part = later
    return None


def _seen(part: Part, parts: list[Part], samples: dict[int, Sample]) -> float:
    """Return how many items the capture saw enter a stage, or leave a source."""
    later: Part | None = part
    while later is not None and identity(later.node) not in samples:
        later = _after(later, parts)
    if later is None:
        return 0
    return samples[identity(later.node)].seen * (share_of(part.node, feeder(later.node)) or 1)


def _after(part: Part, parts: list[Part]) -> Part | None:
    return next((each for each in parts if part in each.inputs), None)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]
