"""Climbs from the graph as it is written to the fastest settings that it can prove."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from spdl_nodes.tuning.judge import Judge, Verdict
from spdl_nodes.tuning.moves import Moves
from spdl_nodes.tuning.records import Candidate, Settings, describe_settings

#: A move that failed is tried again once the graph is this much faster, as its limit has moved.
_RETRY = 1.25
_AT_CEILING = 0.97


class Search:
    """`allowed(description)` is asked before each candidate, and `say` hears each verdict."""

    def __init__(
        self,
        judge: Judge,
        start: Candidate,
        allowed: Callable[[str], bool],
        say: Callable[[str], None],
    ) -> None:
        self._judge, self._allowed, self._say = judge, allowed, say
        self._kept = [start]
        self._tried = [start]

    @property
    def best(self) -> Candidate:
        """The last one kept that no later trial has found a fault in."""
        sound = [each for each in self._kept if not self._judge.fault(each)]
        return (sound or self._kept[:1])[-1]

    def is_at(self, ceiling: float | None) -> bool:
        return ceiling is not None and self._judge.rate(self.best) >= _AT_CEILING * ceiling

    def attempt(self, candidate: Candidate, description: str, detail: str = "") -> Verdict:
        self._tried.append(candidate)
        if not self._allowed(f"{detail}Try {description}?"):
            return Verdict(False, "declined by the user")
        verdict = self._judge.compare(candidate, self.best)
        self._say(f"  {description} -> {verdict.text}")
        if verdict.keep:
            self._kept.append(candidate)
        return verdict

    def climb(self, survey: dict[str, Any]) -> None:
        moves = Moves(survey)
        if not self.is_at(survey["ceiling"]):
            self._try(moves.planned())
        failed_at: dict[tuple[str, str], float] = {}
        while not self.is_at(survey["ceiling"]):
            rate = self._judge.rate(self.best)
            for kind, settings in moves.around(self.best.settings):
                if rate > _RETRY * failed_at.get(kind, 0):
                    if self._try(settings):
                        break
                    failed_at[kind] = rate
            else:
                return

    def confirm(self) -> None:
        """See that the result has given the right output more than once."""
        while self._judge.count(best := self.best) < 2 and not self._judge.fault(best):
            self._judge.sample(best)
            if fault := self._judge.fault(best):
                self._say(f"  the last change is taken back: {fault}")

    def _try(self, settings: Settings) -> bool:
        candidate, before = replace(self.best, settings=settings), self.best.settings
        if candidate in self._tried:
            return False
        changed = {name: values for name, values in settings.items() if values != before.get(name)}
        lines = describe_settings(changed)
        lines += [f"{name}: as written" for name in before if name not in settings]
        return self.attempt(candidate, "; ".join(lines)).keep
