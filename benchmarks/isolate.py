"""Runs data making and measurements in fresh processes.

The harness itself must never load torch: pages shared with it would lower the loaders' PSS.
"""

import json
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.job import load_job
from benchmarks.measure import measure
from spdl_nodes.tuning import commands

TIMEOUT_SECONDS = 600


class RunFailed(Exception):
    """The process raised, crashed or hung."""


def run_isolated(task: str, **arguments: Any) -> Any:
    """Return the result of `TASKS[task](**arguments)`, called in a new process."""
    with tempfile.TemporaryDirectory() as scratch:
        result, log = Path(scratch, "result.json"), Path(scratch, "output.log")
        # It waits until all descendants are gone, which would else take CPU from the next run.
        ending = commands.run(
            [sys.executable, "-m", "benchmarks.isolate", task, json.dumps(arguments), str(result)],
            log,
            TIMEOUT_SECONDS + arguments.get("seconds", 0) * 2,
            {**os.environ, "TMPDIR": scratch},
        )
        outcome = json.loads(result.read_text()) if result.exists() else {}
        if "value" in outcome:
            return outcome["value"]
        print(commands.tail(log), file=sys.stderr)
        raise RunFailed(outcome.get("error", f"the process {ending or 'ended without a result'}"))


def fill_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """Make `folder` under another name first, so that an interrupted run leaves no half."""
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        partial.rename(folder)


def prepare_task(job: str, loader: str, cache: str) -> str:
    """Return the folder that the loader reads, having made it if need be."""
    definition, data = load_job(job), Path(cache, job, "data")
    fill_once(data, definition.make_data or (lambda folder: None))
    convert = definition.loaders[loader].convert
    if convert is None:
        return str(data)
    converted = data.with_name(convert.__name__)
    fill_once(converted, lambda folder: convert(data, folder))
    return str(converted)


def measure_task(job: str, loader: str, data: str, workers: int, seconds: float) -> dict:
    definition = load_job(job)
    return measure(definition, definition.loaders[loader], Path(data), workers, seconds)


TASKS = {"prepare": prepare_task, "measure": measure_task}


def main() -> None:
    task, arguments, result = sys.argv[1:]
    try:
        outcome = {"value": TASKS[task](**json.loads(arguments))}
    except Exception as error:
        traceback.print_exc()
        outcome = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
    Path(result).write_text(json.dumps(outcome))
    sys.stderr.flush()
    os._exit(0)  # The loader is mid-epoch, and some wait for seconds or for ever at exit.


if __name__ == "__main__":
    main()
