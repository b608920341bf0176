"""Runs the workloads, in the process that has the sanitizer loaded."""

import gc
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from soak.tsan.build import WORK
from soak.tsan.meeting import Meeting


def run_workloads(meeting: Meeting, names: list[str]) -> list[str]:
    """Return the faults."""
    from soak.observe import checksum
    from soak.tsan.workloads import WORKLOADS, prepare

    if unknown := set(names) - WORKLOADS.keys():
        sys.exit(f"no workload is named {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        for name in names or WORKLOADS:
            print(f"Running {name}", flush=True)
            work = WORKLOADS[name](Path(folder))
            # The threads go first, so that they also race to fill whatever is made on first use.
            if set(map(checksum, meeting.run(work))) != {checksum(work())}:
                faults.append(f"{name} gives other results on several threads")
    return faults


def main(names: list[str]) -> int:
    gc.disable()  # Under the sanitizer, it would take longer than the work.
    meeting = Meeting()
    for path in sorted(WORK.glob("spdl_nodes/io/_native_*.so")):
        module = import_module(f"spdl_nodes.io.{path.stem}")
        if not path.samefile(module.__file__):
            sys.exit(f"{module.__file__} is not the sanitized copy; run python -m soak.tsan")
        meeting.watch(module)
    faults = run_workloads(meeting, names)
    print(f"\n{'Function':<34}{'Calls':>8}{'Without the GIL':>18}{'With company':>15}")
    for name, calls in meeting.calls.items():
        releases, met = meeting.releases[name], meeting.meetings[name]
        if calls:
            print(f"{name:<34}{calls:>8}{releases:>18}{met:>15}")
        elif not names:
            faults.append(f"{name} was never called; add it to soak/tsan/workloads.py")
        if releases and not met:
            faults.append(f"no two threads met in {name}")
    print(*faults, sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
