"""What a trainer and its workers hold, and whether that stays flat."""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from soak.report import Report

#: By how much the least reading of a run's last third may exceed that of its middle third. The
#: first third is warm-up. A leak raises the least reading, and work in flight does not.
BOUNDS = {
    "memory in MiB": 32,
    "threads": 12,
    "descriptors": 12,
    "processes": 2,
    "shared mappings": 32,
}

Reading = dict[str, int]


def _family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def _shared_mappings(process: psutil.Process) -> list[str]:
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return [line[line.index("/") :] for line in lines if " /dev/shm/" in line or " /memfd:" in line]


def measure() -> Reading:
    """Return the sums over this process and its descendants."""
    family = _family(os.getpid())
    memory = threads = descriptors = mappings = 0
    for process in family:
        with suppress(psutil.Error, OSError):  # It has just ended.
            status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            own = ("RssAnon:", "RssShmem:", "VmSwap:")
            memory += sum(int(line.split()[1]) for line in status if line.startswith(own))
            threads += process.num_threads()
            descriptors += process.num_fds()
            mappings += len(_shared_mappings(process))
    values = memory >> 10, threads, descriptors, len(family), mappings
    return dict(zip(BOUNDS, values, strict=True))


def _is_tcp(descriptor: int) -> bool:
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        return copy.family == socket.AF_INET


def holdings() -> set[str]:
    """Name this process's Python threads, children, descriptors and shared mappings.

    Connections are left out, since idle ones are kept for the next graph. `BOUNDS` covers them.
    """
    me = psutil.Process()
    held = {f"thread {thread.name}" for thread in threading.enumerate()}
    held.update(f"process {child.pid}" for child in me.children(recursive=True))
    held.update(f"mapping of {path}" for path in _shared_mappings(me))
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            target = os.readlink(link)
            if not (target.startswith("socket:") and _is_tcp(int(link.name))):
                held.add(f"descriptor {link.name} of {target}")
    return held


def judge_growth(readings: list[Reading], report: Report) -> None:
    if not (third := len(readings) // 3):
        report.fault("too short", f"growth needs 3 rounds to judge, and {len(readings)} ended")
        return
    title = f"Over {len(readings)} rounds"
    report.resources.append(f"{title:<20}   first  middle    last   bound")
    for name, bound in BOUNDS.items():
        values = [reading[name] for reading in readings]
        middle, last = min(values[-2 * third : -third]), min(values[-third:])
        report.resources.append(f"{name:<20}{values[0]:>8}{middle:>8}{last:>8}{bound:>+8}")
        if last - middle > bound:
            report.fault(f"leak of {name}", f"it grew from {middle} to {last}")


def named_shared_memory(pid: int) -> set[str]:
    """Return the files in /dev/shm that a process and its descendants use."""
    paths = set()
    with suppress(psutil.Error):
        for process in _family(pid):
            with suppress(psutil.Error, OSError):
                paths.update(_shared_mappings(process), (f.path for f in process.open_files()))
    return {path for path in paths if path.startswith("/dev/shm/")}


def judge_remains(
    living: set[int], shared_memory: set[str], seconds: float, report: Report
) -> None:
    """After a trainer's end, we must have no children but the `living`, and its memory must go."""
    deadline = time.monotonic() + seconds
    while orphans := [child for child in psutil.Process().children() if child.pid not in living]:
        for orphan in orphans:
            if not os.waitpid(orphan.pid, os.WNOHANG)[0] and time.monotonic() > deadline:
                report.fault("orphan", f"{orphan.cmdline()} outlived its trainer")
                orphan.kill()
                orphan.wait()
        time.sleep(0.01)
    for path in filter(os.path.exists, shared_memory):
        report.fault("left in /dev/shm", path)
