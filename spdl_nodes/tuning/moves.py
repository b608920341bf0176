"""Which settings to try: first those that the profile points to, then their neighbours."""

import math
from collections.abc import Iterator
from typing import Any

from spdl_nodes.tuning.findings import ENOUGH
from spdl_nodes.tuning.records import ADDED, Settings

#: A stage with less than this share of the work cannot gain from more workers.
_MINOR = 0.05
#: A stage should be this many times as fast as the graph: more if it runs on the pulling thread.
_SPARE, _SPARE_INLINE = 2, 20
_SOME_GIL = 0.25
_MOST_THREADS, _MOST_DEPTH = 512, 32


class Moves:
    """`survey` is a trial's. Settings hold only what differs from the graph as it is written."""

    def __init__(self, survey: dict[str, Any]) -> None:
        self._knobs: Settings = survey["knobs"]
        self._cpus: int = survey["cpus"]
        self._ceiling: float = survey["ceiling"] or math.inf
        #: What each stage's workers do: its own work, and the reading of its source.
        self._work = {
            name: [s for s in survey["stages"] if name in (s["name"], s["runs_in"]) and s["inline"]]
            for name, knob in self._knobs.items()
            if "workers" in knob
        }

    def planned(self) -> Settings:
        """Give each stage the fewest workers with which, alone, it would not be the limit."""
        options = {name: self._options(name) for name in self._work}
        tops = {name: max(rates.values()) for name, rates in options.items() if rates}
        limit = min([*tops.values(), self._ceiling])
        settings: Settings = {}
        for name, top in tops.items():
            for (workers, backend), rate in options[name].items():
                needed = min(ENOUGH * top, _SPARE * limit) if workers else _SPARE_INLINE * limit
                if rate >= needed:
                    settings = self._with(settings, name, workers=workers, backend=backend)
                    break
        return settings

    def around(self, settings: Settings) -> Iterator[tuple[tuple[str, str], Settings]]:
        """Yield each kind of move and where it leads, the most promising first."""
        buffers = [name for name, knob in self._knobs.items() if "depth" in knob]
        if ADDED in buffers and ADDED not in settings:
            yield (ADDED, "add"), self._with(settings, ADDED, depth=2)
        for name in sorted(self._work, key=self._cost, reverse=True):
            for kind, values in self._of_stage(name, self._now(settings, name)):
                yield (name, kind), self._with(settings, name, **values)
        for name in reversed(buffers):
            now = self._now(settings, name)
            if now["can_leave"]:
                backend = "thread" if now["backend"] == "process" else "process"
                moved = self._with(settings, name, depth=now["depth"] or 2, backend=backend)
                yield (name, "backend"), moved
            if 0 < now["depth"] < _MOST_DEPTH:
                deeper = min(4 * now["depth"], _MOST_DEPTH)
                yield (name, "deeper"), self._with(settings, name, depth=deeper)

    def _of_stage(self, name: str, now: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        count = now["workers"] if isinstance(now["workers"], int) else now["count"]
        backend, work = now["backend"], self._work[name]
        if work and self._cost(name) < _MINOR * sum(map(self._cost, self._work)):
            if count and backend in ("thread", "process"):
                yield "inline", {"workers": 0, "backend": "thread"}
            return
        gil = sum(s["gil_share"] * _cost(s) for s in work) / self._cost(name) if work else 1
        if backend == "process":
            yield "backend", {"workers": max(count, 1), "backend": "thread"}
        elif backend == "thread" and gil >= _SOME_GIL:
            yield "backend", {"workers": self._cpus, "backend": "process"}
        more = max(2 * count, min(2, self._cpus), 1)
        if more <= (4 * self._cpus if backend == "process" else _MOST_THREADS):
            yield "more", {"workers": more}
        if count > 1:
            yield "fewer", {"workers": count // 2}

    def _cost(self, name: str) -> float:
        return sum(map(_cost, self._work[name]))

    def _options(self, name: str) -> dict[tuple[int, str], float]:
        """Return the graph's items a second that a stage could serve, the cheapest way first."""
        work = self._work[name]
        if not work or self._knobs[name]["backend"] not in ("thread", "process", "async"):
            return {}
        is_async = self._knobs[name]["backend"] == "async"
        options = {} if is_async else {(0, "thread"): 1 / self._cost(name)}
        for backend in ("async",) if is_async else ("thread", "process"):
            counts = {int(count) for stage in work for count in stage["curves"].get(backend, ())}
            for count in sorted(counts):
                seconds = sum(s["items_per_output"] / _rate(s, backend, count) for s in work)
                options[count, backend] = 1 / seconds
        return options

    def _now(self, settings: Settings, name: str) -> dict[str, Any]:
        return {**self._knobs[name], **settings.get(name, {})}

    def _with(self, settings: Settings, name: str, **values: Any) -> Settings:
        written, wanted = self._knobs[name], {**settings.get(name, {}), **values}
        changed = {key: value for key, value in wanted.items() if value != written[key]}
        if "backend" in changed and "workers" in written:  # Its default depends on the backend.
            changed = {"workers": wanted.get("workers", written["workers"]), **changed}
        merged = {**settings, name: changed}
        return {each: merged[each] for each in self._knobs if merged.get(each)}


def _cost(stage: dict[str, Any]) -> float:
    return float(stage["items_per_output"] / stage["inline"])


def _rate(stage: dict[str, Any], backend: str, workers: int) -> float:
    curve = stage["curves"].get(backend) or stage["curves"].get("thread", {})
    rates = [rate for count, rate in curve.items() if int(count) <= workers]
    return float(rates[-1] if rates else stage["inline"])
