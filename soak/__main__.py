"""Run mixed graphs with bad files, a flaky server and kills, and check every sample. Linux only."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from soak import sabotage
from soak.jobs import JOBS
from soak.supervisor import Options, Supervisor


def parse(arguments: list[str] | None) -> Options:
    usual = Options()
    parser = argparse.ArgumentParser(prog="python -m soak", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=usual.minutes, help="it runs three rounds at least")
    add("--seed", type=int, default=usual.seed, help="for the settings, the kills and the faults")
    add("--jobs", nargs="+", default=usual.jobs, choices=JOBS, help="only these graphs")
    add("--hang-seconds", type=float, default=usual.hang_seconds, help="the longest silence")
    add("--grace-seconds", type=float, default=usual.grace_seconds, help="for workers to end")
    add("--torch-workers", type=float, default=usual.torch_workers, help="a share of new graphs")
    add("--sabotage", nargs="+", default=[], choices=sabotage.KINDS, help="to see a check fail")
    return Options(**vars(parser.parse_args(arguments)))


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    os.environ["no_proxy"] = "127.0.0.1"
    folder, start = Path(tempfile.mkdtemp(prefix="spdl-nodes-soak-")), time.monotonic()
    print(f"Soaking {len(options.jobs)} graphs with seed {options.seed} in {folder}", flush=True)
    try:
        report = Supervisor(options, folder).run()
    finally:
        sabotage.shared_memory_path(folder).unlink(missing_ok=True)
    print(f"\n{(time.monotonic() - start) / 60:>12.1f} minutes\n{report}")
    if report.faults:
        print(f"The data and the trainers' logs are kept in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
