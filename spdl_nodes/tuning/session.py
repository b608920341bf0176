"""One run of `spdl-nodes tune`: the baseline, the agent's rounds, the search and the summary."""

import json
import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from hashlib import blake2b
from pathlib import Path
from typing import Any

from spdl_nodes.tuning import agent, commands
from spdl_nodes.tuning.judge import Judge
from spdl_nodes.tuning.log import Log
from spdl_nodes.tuning.records import (
    ADDED,
    VERSION,
    Candidate,
    Request,
    Result,
    TuningError,
    describe_settings,
    file_hash,
    is_config,
)
from spdl_nodes.tuning.scratch import Scratch
from spdl_nodes.tuning.search import Search
from spdl_nodes.tuning.trials import run_trial

#: An edit can break any item, so its output is checked for this many times as long.
_AGENT_CHECK = 10
#: A trial may take this many times as long as the baseline's, or a minute.
_PATIENCE, _LEAST_TIMEOUT = 10, 60


@dataclass(frozen=True)
class Options:
    """The command line's; docs/tuning.md describes them."""

    target: str
    folder: Path
    step: str | None = None
    seconds: float = 2.0
    trials: int = 60
    timeout: float = 600
    check: int | None = None
    compare: str = "values"
    launcher: Sequence[str] = ()
    agent: Sequence[str] = ()
    rounds: int = 3
    agent_timeout: float = 1800
    supervised: bool = False
    fresh: bool = False


class _Spent(Exception):
    """No trial is left."""


def tune(options: Options, run: Callable[..., Result] = run_trial) -> Candidate:
    """Print the progress and the result, and return what is worth keeping."""
    folder = options.folder.resolve()
    with (
        Log(folder) as log,
        Scratch(folder / "scratch") if options.agent else nullcontext() as scratch,
    ):
        return _Session(replace(options, folder=folder), log, scratch, run).run()


def _say(text: str) -> None:
    print(text.encode(errors="replace").decode(), flush=True)


class _Session:
    def __init__(
        self, options: Options, log: Log, scratch: Scratch | None, run: Callable[..., Result]
    ) -> None:
        self._options, self._log, self._scratch, self._run = options, log, scratch, run
        self._left, self._timeout = options.trials - 1, options.timeout
        self._request = Request(
            target=self._in_scratch(options.target),
            step=options.step and self._in_scratch(options.step),
            seconds=options.seconds,
            check=[] if options.check is None else [options.check],
            check_seconds=options.seconds * (_AGENT_CHECK if scratch else 1),
            compare=options.compare,
            root=str(scratch.root) if scratch else "",
            scratch=str(scratch.tree) if scratch else "",
        )

    def run(self) -> Candidate:
        self._open_log()
        baseline = Candidate()
        _say(f"Measuring {self._options.target} as it is written")
        first = self._trial(baseline, survey=True)
        self._request = replace(self._request, check=first.checked)
        judge = Judge(self._trial, baseline, first)
        judge.sample(baseline)
        if fault := judge.fault(baseline):
            raise TuningError(f"the graph ran once, but then {fault}. Pass --fresh to try again")
        survey = first.survey
        top = f"{survey['ceiling']:,.1f}/s" if survey["ceiling"] else "none, as there is no --step"
        _say(f"{survey['text']}\n\nBaseline: {judge.rate(baseline):,.1f}/s. Ceiling: {top}.")
        search = Search(judge, baseline, self._allowed, _say)
        try:
            if self._scratch is not None:
                survey = self._consult(self._scratch, search, judge, survey)
            search.climb(survey)
        except _Spent:
            _say(
                f"Stopped at --trials {self._options.trials}, with a candidate undecided. Raise it."
            )
        self._left += 1  # The last one was saved for this.
        with suppress(_Spent):
            search.confirm()
        self._conclude(search, judge, first)
        return search.best

    def _open_log(self) -> None:
        names = ("target", "step", "seconds", "check", "compare")
        options = {name: getattr(self._options, name) for name in names}
        options |= {"launcher": list(self._options.launcher), "agent": bool(self._scratch)}
        log, why = self._log, None
        sources = log.entries[0]["found"]["survey"]["sources"] if log.entries else {}
        changed = [name for name, digest in sources.items() if file_hash(Path(name)) != digest]
        if self._options.fresh:
            why = "As asked"
        elif log.options != options:
            why = "The options have changed, so"
        elif changed:
            why = f"{os.path.basename(changed[0])} has changed, so"
        if why is None and log.entries:
            _say(f"Resuming from the {len(log.entries)} entries of {log.path}")
        elif kept := log.restart(options):
            _say(f"{why} the run begins anew. The earlier log is {kept}")

    def _in_scratch(self, name: str) -> str:
        path, colon, attribute = (name, "", "") if is_config(name) else name.rpartition(":")
        if self._scratch is None or not (is_config(name) or path.endswith(".py")):
            return name
        return f"{self._scratch.place_of(path)}{colon}{attribute}"

    def _trial(self, candidate: Candidate, survey: bool = False) -> Result:
        if self._left <= 0:
            raise _Spent
        self._left -= 1
        asked = {"code": _hash(candidate.patch), "settings": candidate.settings, "survey": survey}
        found = self._log.recall(asked)
        result = self._measure(candidate, asked) if found is None else Result(**found)
        if candidate == Candidate() and not survey:
            patience = max(_PATIENCE * result.seconds, _LEAST_TIMEOUT)
            self._timeout = min(patience, self._options.timeout)
        return result

    def _measure(self, candidate: Candidate, asked: dict[str, Any]) -> Result:
        options, number, survey = self._options, len(self._log.entries) + 1, asked["survey"]
        if self._scratch is not None:
            self._scratch.hold(candidate.patch)
        request = replace(self._request, settings=candidate.settings, survey=survey, number=number)
        folder = options.folder / "trials" / str(number)
        timeout = options.timeout if survey else self._timeout
        result = self._run(request, folder, options.launcher, timeout)
        if result.error and not self._log.entries:
            output = commands.tail(folder / "output.txt")
            raise TuningError(f"the graph as it is written {result.error}\n{output}".strip())
        if (folder / "report.html").exists():
            shutil.copy(folder / "report.html", options.folder)
        self._log.add(asked, asdict(result))
        return result

    def _allowed(self, question: str) -> bool:
        if not self._options.supervised:
            return True
        try:
            return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
        except EOFError:
            _say("")
            return False

    def _consult(
        self, scratch: Scratch, search: Search, judge: Judge, survey: dict[str, Any]
    ) -> dict[str, Any]:
        """Run the agent's rounds, and return the survey of the code that they end with."""
        options, surveys, attempts = self._options, {"": survey}, list[tuple[str, str]]()
        for number in range(1, options.rounds + 1):
            before = search.best.patch
            if search.is_at(survey["ceiling"]):
                break
            asked = {"agent": list(options.agent), "round": number, "code": _hash(before)}
            if (found := self._log.recall(asked)) is None:
                _say(f"Asking the agent, round {number} of {options.rounds}")
                scratch.hold(before)
                prompt = agent.prompt_for(options.target, surveys[before]["text"], attempts)
                folder = options.folder / "agent" / str(number)
                found = agent.ask(options.agent, prompt, scratch, folder, options.agent_timeout)
                if not found["error"]:  # Else a resumed run asks again.
                    self._log.add(asked, found)
            if found["error"] or found["patch"] == before:
                _say(f"  the agent {found['error'] or 'changed nothing'}")
                break
            candidate = Candidate(patch=found["patch"])
            shown = candidate.patch.encode(errors="replace").decode()
            verdict = search.attempt(candidate, f"the agent's change {number}", shown)
            attempts.append((candidate.patch, verdict.text))
            if verdict.keep:
                judge.record(candidate, result := self._trial(candidate, survey=True))
                surveys[candidate.patch] = result.survey
        return surveys[search.best.patch]

    def _conclude(self, search: Search, judge: Judge, first: Result) -> None:
        best, folder = search.best, self._options.folder
        before, after = judge.rate(Candidate()), judge.rate(best)
        stored = {"version": VERSION, "settings": best.settings, "rate": after, "baseline": before}
        (folder / "settings.json").write_text(json.dumps(stored, indent=2) + "\n")
        (patch := folder / "changes.patch").unlink(missing_ok=True)
        if best == Candidate():
            _say(f"\nNothing was shown to be faster than the graph as it is, at {before:,.1f}/s.")
        else:
            _say(
                f"\n{before:,.1f}/s -> {after:,.1f}/s, {after / before:.2f} times as fast. Trials "
                f"vary by {judge.noise:.0%}. The output's {self._options.compare} are the same, "
                f"checked on up to {first.checked[0]:,} items."
            )
        if search.is_at(first.survey["ceiling"]):
            _say("That is the ceiling: the trainer is the limit.")
        if best.patch:
            patch.write_bytes(best.patch.encode(errors="surrogateescape"))
            command = shlex.join(["git", "apply", str(patch)])
            _say(f"Code to keep; read it, and at the top of your repository:\n  {command}")
        if best.settings:
            _say("\n  ".join(["Settings to keep:", *describe_settings(best.settings)]))
            if ADDED in best.settings:
                _say("The added .prefetch(...) goes last, but before pin_memory and to_device.")
            _say(f"Or apply them: sn.tuning.apply(node, {str(folder / 'settings.json')!r})")
        _say(f"The log and the report are in {folder}")


def _hash(patch: str) -> str:
    return patch and blake2b(patch.encode(errors="surrogateescape"), digest_size=8).hexdigest()
