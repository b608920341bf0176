"""Starts each trial's process, and gathers what its ranks found."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from time import perf_counter

from spdl_nodes.tuning import commands
from spdl_nodes.tuning.records import Request, Result

# torchrun takes a Python file and srun a program. This is both.
_SCRIPT = """#!{python}
import gc
import sys

if __name__ == "__main__":
    sys.path.append({package!r})
    gc.disable()  # Collecting while torch is imported, and again at exit, takes a second.
    from spdl_nodes.tuning.trial import main

    gc.enable()
    main(sys.argv[1])
    gc.freeze()
"""


def run_trial(request: Request, folder: Path, launcher: Sequence[str], timeout: float) -> Result:
    """Run a trial in `folder`, which afterwards holds its output."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    script, asked = folder / "spdl_nodes_trial.py", folder / "request.json"
    package = str(Path(__file__).parents[2])
    script.write_text(_SCRIPT.format(python=sys.executable, package=package), encoding="utf-8")
    script.chmod(0o755)
    asked.write_text(json.dumps(asdict(replace(request, launched=bool(launcher)))))
    environment = {**os.environ, "SPDL_NODES_DIAGNOSE": "0"}
    command, started = [*(launcher or [sys.executable]), str(script), str(asked)], perf_counter()
    failure = commands.run(command, folder / "output.txt", timeout, environment)
    return replace(_gathered(folder, failure), seconds=perf_counter() - started)


def _gathered(folder: Path, failure: str | None) -> Result:
    paths = sorted(folder.glob("result-*.json"), key=lambda path: int(path.stem[7:]))
    try:
        answers = [json.loads(path.read_text()) for path in paths]
    except ValueError:
        return Result(error=failure or "wrote a damaged result")
    expected = max((answer.pop("ranks") for answer in answers), default=1)
    results = [Result(**answer) for answer in answers]
    if len(results) < expected:
        failure = failure or f"gave {len(results)} of {expected} results"
    if error := next((result.error for result in results if result.error), failure):
        return Result(error=error)
    return replace(
        results[0],
        rate=min(result.rate for result in results),  # The ranks of a job keep in step.
        digest=" ".join(result.digest for result in results),
        checked=[count for result in results for count in result.checked],
    )
