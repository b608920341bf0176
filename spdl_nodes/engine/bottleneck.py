"""Which stage limits a graph, and what to do about it.

Each `prefetch` has a thread that pulls the stages before it, and the consumer pulls the rest. The
limit is the busiest of those threads, or the trainer; on that thread, the stage that keeps it
longest; and among stages that share their tasks, the one that takes most of each task.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from spdl_nodes.engine.stats import BufferStats, StageStats, Stats

#: A consumer that waits less than this is fed well enough.
_NEGLIGIBLE = 0.05


class Verdict(NamedTuple):
    stage: StageStats | None
    trainer_limits: bool = False
    #: The time that the busiest pulling thread needed for what the consumer took.
    seconds: float = 0.0


def cost(stage: StageStats) -> float:
    """Return how long the stage's tasks would have taken if nothing else had held them up."""
    if stage._host is not None:
        return 0.0
    return max(stage._held, stage._load or stage.seconds / max(stage.workers, 1))


def longest_work(stats: Stats) -> float:
    """Return the time that the costliest stage, or those of one pulling thread together, took."""
    held = [sum(stage._held for stage in lane) for lane in _lanes(stats).values()]
    return max([0.0, *held, *map(cost, stats.stages)])


def _lanes(stats: Stats) -> dict[int | None, list[StageStats]]:
    """Return the stages that have worked, by the buffer whose thread pulls them."""
    lanes: dict[int | None, list[StageStats]] = {}
    for stage in stats.stages:
        if stage.items or stage.seconds:
            buffers = _buffers_after(stats, stage)
            lanes.setdefault(buffers[0].id if buffers else None, []).append(stage)
    return lanes


def judge(stats: Stats) -> Verdict:
    lanes = _lanes(stats)
    if not lanes:
        return Verdict(None)
    lane = max(lanes.values(), key=lambda stages: _lane_seconds(stats, stages))
    host = max(lane, key=cost)
    sharing = [host, *(stage for stage in lane if stage._host == host.id)]
    slowest = max(sharing, key=lambda stage: stage.seconds)
    # While one stage keeps the GIL, any other that lets go of it seems slow.
    hogs = [stage for stage in stats.stages if _keeps_a_core(stats, stage)]
    hog = max(hogs, key=lambda stage: stage.cpu_seconds, default=slowest)
    if hog.cpu_seconds > 2 * slowest.cpu_seconds:
        slowest = hog
    seconds, waited = _lane_seconds(stats, lane), stats.waited
    trainer = stats.seconds - stats.wait_seconds
    limits = waited is not None and (waited < _NEGLIGIBLE or (waited < 0.5 and trainer > seconds))
    return Verdict(slowest, limits, seconds)


def _buffers_after(stats: Stats, stage: StageStats) -> list[BufferStats]:
    return [buffer for buffer in stats.buffers if buffer._first_id <= stage.id < buffer.id]


def _lane_seconds(stats: Stats, stages: list[StageStats]) -> float:
    seconds = max(sum(stage._held for stage in stages), *map(cost, stages))
    for buffer in _buffers_after(stats, stages[0]):
        if buffer._made > buffer._taken:  # What is still in the buffer has held up nobody.
            seconds *= buffer._taken / buffer._made
    return seconds


def _keeps_a_core(stats: Stats, stage: StageStats) -> bool:
    """Whether it computes nearly all the time, on one core at most, with work piled up for it."""
    span = stage._span
    if not span or stage.backend not in ("inline", "thread"):
        return False
    host = next((each for each in stats.stages if each.id == stage._host), stage)
    piled_up = host._in_flight >= 0.6 * host.workers * span
    # The low bounds are for a machine so loaded that a thread gets only part of a core.
    cores, wanted = stage.cpu_seconds / span, (stage.cpu_seconds + stage._queued) / span
    return piled_up and stage.seconds > 0.8 * span and 0.1 < cores < 1.15 and wanted > 0.3


def _lacks_cores(stage: StageStats) -> bool:
    """Whether its workers are so often put off their cores that processes would be too."""
    off_core = stage.seconds - stage.cpu_seconds
    return stage.workers > 1 and stage._queued > 0.25 * max(off_core, stage.cpu_seconds)


def advise(stats: Stats) -> str:
    stage, trainer_limits, seconds = judge(stats)
    waited = stats.waited
    if stage is None:
        return "No stage has done any work yet."
    if trainer_limits and waited is not None:
        verdict = f"The trainer is the limit: it waits for data {waited:.0%} of the time."
        if _keeps_a_core(stats, stage) and not _lacks_cores(stage):
            return (
                f"{verdict} But {stage.name!r} keeps a core busy; if it holds the GIL, that slows "
                "the trainer too, so try backend='process'."
            )
        if waited < _NEGLIGIBLE:
            return verdict
        prefetched = _buffers_after(stats, stage)
        return f"{verdict} {'A deeper' if prefetched else 'A final'} .prefetch() would hide that."
    if stats.wait_seconds > 1 and seconds < stats.wait_seconds / 3:
        return (
            f"{stage.name!r} is the slowest stage, but most of the wait is spent handing items on: "
            "batch them earlier, or send less between processes."
        )
    return f"{stage.name!r} is the bottleneck: {_remedy(stats, stage)}."


def _remedy(stats: Stats, stage: StageStats) -> str:
    ready = stage.cpu_seconds + stage._queued
    computes = ready > 0.5 * stage.seconds or _keeps_a_core(stats, stage)
    if stage._is_fixed and stage._is_source:
        return "it is a stream; read several parts at once, or move its work to a .map(workers=...)"
    if stage._is_fixed:
        return (
            "it runs on one thread; move its work to a .map(workers=...), or .prefetch() its input"
        )
    if stage.workers and stage._unshared > 0.5 * cost(stage):
        return "its steps on whole batches run on one thread; move them to a .map(workers=...)"
    if stage.backend == "inline" and not stage.workers:
        if stage._is_source:
            return "it is read on one thread; read in a stage that has workers='auto'"
        if computes:
            return "give it workers='auto', and backend='process' if it is Python code"
        return "it mostly waits, on one thread; give it workers='auto'"
    if _lacks_cores(stage):
        return "its workers wait for cores, so more will not help; free some, or make items cheaper"
    if stage.workers > 1 and _keeps_a_core(stats, stage):
        return "its threads get one core between them, as under the GIL; try backend='process'"
    host = next((each for each in stats.stages if each.id == stage._host), stage)
    if host._load and host._load < 0.5 * host._held and stage.backend not in ("thread", "async"):
        return "sending its items takes longer than its work; use threads, or send less"
    if host._load and host._load < 0.5 * stage._span and not _buffers_after(stats, stage):
        return "its workers idle between your calls of next(); add .prefetch() after it"
    if host._adapts:
        return f"workers='auto' has chosen {host.workers}; make each item cheaper, or .cache() it"
    whom = "it" if host is stage else f"{host.name!r}, which runs it,"
    if computes and stage.backend == "thread" and stage.cpu_seconds < 1.15 * stage._span:
        return f"it computes on one core; give {whom} more workers, in processes if it is Python"
    if computes:
        return f"it computes; give {whom} more workers if cores are free, or make each item cheaper"
    return f"it mostly waits; give {whom} more workers, or workers='auto'"
