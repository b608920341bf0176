"""Measure spdl_nodes beside other loaders. Tables go to stdout and progress to stderr."""

import argparse
import json
import os
import pkgutil
import platform
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks import jobs, report
from benchmarks.isolate import RunFailed, run_isolated
from benchmarks.job import load_job


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def default_workers(cores: int) -> list[int]:
    return [2**power for power in range((cores - 1).bit_length())] + [cores]


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "spdl_nodes", "benchmarks")


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run_job(name: str, options: argparse.Namespace) -> dict[str, Any]:
    job = load_job(name)
    data, skipped, failed = {}, {}, {}
    progress(f"{name}: preparing the data in {cache_folder() / name}")
    for loader in job.loaders.values():
        if options.loaders and loader.name not in options.loaders:
            continue
        if missing := loader.missing_packages():
            skipped[loader.name] = f"{', '.join(missing)} not installed"
            continue
        try:
            data[loader.name] = run_isolated(
                "prepare", job=name, loader=loader.name, cache=str(cache_folder())
            )
        except RunFailed as error:
            failed[loader.name] = f"preparing its data: {error}"

    runs = defaultdict(list)
    counts = options.workers or job.workers or default_workers(core_count())
    # Each round runs everything once, so that a slow spell of the machine is shared out.
    for round_number in range(1, options.rounds + 1):
        for workers in counts:
            left_behind = report.slower_peers(runs, workers, options.finalists)
            for loader, folder in data.items():
                if loader in failed or loader in left_behind:
                    continue
                task = {"job": name, "loader": loader, "data": folder, "workers": workers}
                try:
                    run = run_isolated("measure", seconds=options.seconds, **task)
                except RunFailed as error:
                    failed[loader] = f"with workers={workers}: {error}"
                    continue
                runs[loader, workers].append(run)
                speed = report.number(run["items_per_s"])
                progress(f"round {round_number}, workers={workers}, {loader}: {speed} items/s")

    rows = report.summarize({key: value for key, value in runs.items() if key[0] not in failed})
    return {
        "title": job.title,
        "rows": rows,
        "ratios": report.compare(rows),
        "skipped": skipped,
        "failed": failed,
    }


def parse_arguments() -> argparse.Namespace:
    known = [module.name for module in pkgutil.iter_modules(jobs.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", default=known, metavar="JOB", help=f"default: {', '.join(known)}")
    add("--loaders", nargs="+", metavar="NAME", help="default: all that are installed")
    add("--workers", nargs="+", type=int, metavar="N", help="default: 1, 2, 4, ... core count")
    add("--rounds", type=int, default=3, help="runs of each loader (default: 3)")
    add("--finalists", type=int, metavar="N", help="later rounds run only the N fastest peers")
    add("--seconds", type=float, default=2, help="least timed length of a run (default: 2)")
    add("--json", type=Path, metavar="FILE", help="also write every run's figures here")
    options = parser.parse_args()

    for name in options.jobs:
        if name not in known and "." not in name:
            parser.error(f"no job is named {name!r}; choose from {', '.join(known)}")
    loaders = {loader: None for name in options.jobs for loader in load_job(name).loaders}
    for name in options.loaders or ():
        if name not in loaders:
            parser.error(f"no loader is named {name!r}; choose from {', '.join(loaders)}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    if options.finalists is not None and options.finalists < 1:
        parser.error(f"--finalists must be at least 1, not {options.finalists}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: the folder {options.json.parent} does not exist")
    return options


def main() -> int:
    options = parse_arguments()
    machine = f"{core_count()} cores, {platform.platform()}, Python {platform.python_version()}"
    print(machine)
    results = {}
    for name in options.jobs:
        results[name] = run_job(name, options)
        print(f"\n{report.markdown(name, results[name])}", flush=True)
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "jobs": results}, indent=1))
    return 1 if any(result["failed"] for result in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
