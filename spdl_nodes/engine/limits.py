"""The CPUs, memory and descriptors that this rank really has."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_ROOT = Path("/")
_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def local_ranks() -> int:
    counts = (os.environ.get(name, "") for name in _RANK_COUNTS)
    return next((int(count) for count in counts if count.isdecimal() and int(count)), 1)


def own_cpus() -> int:
    """Return this rank's share of the CPUs that the affinity and the cgroup's quota allow."""
    machine, ranks = os.cpu_count() or 1, local_ranks()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    # torchrun's ranks share one affinity. Slurm and MPI may have given each its own part already.
    bound = "LOCAL_WORLD_SIZE" not in os.environ and allowed * ranks <= machine
    share = allowed if bound else allowed // ranks
    return max(1, math.ceil(min(share, _cpu_quota(_ROOT) / ranks)))


def own_free_memory() -> float:
    """Return this rank's share of the bytes that the machine and the cgroup have left."""
    free = _entry(_ROOT / "proc/meminfo", "MemAvailable:", math.inf) * 1024
    if free == math.inf:
        with suppress(ValueError, OSError):
            free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    for folder in _cgroups(_ROOT, "memory"):
        limit = _number(folder / "memory.max") or _number(folder / "memory.limit_in_bytes")
        if limit:
            used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes")
            stat = folder / "memory.stat"
            # The page cache counts as used, though it gives way.
            cached = sum(
                _entry(stat, f"total_{name}", 0) or _entry(stat, name, 0)
                for name in ("inactive_file", "active_file")
            )
            free = min(free, max(limit - used + cached, 0))
    return free / local_ranks()


def private_bytes(pid: int) -> float:
    """Return the memory that a process shares with no other, or 0 if that is not known."""
    return _entry(_ROOT / f"proc/{pid}/status", "RssAnon:", 0) * 1024


def descriptor_limit() -> float:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


@cache
def _cpu_quota(root: Path) -> float:
    cpus = math.inf
    for folder in _cgroups(root, "cpu"):
        pair = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(pair) == 2 and all(word.isdecimal() for word in pair):  # Not "max" or -1.
            cpus = min(cpus, int(pair[0]) / int(pair[1]))
    return cpus


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors, in versions 1 and 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _number(path: Path) -> int:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else 0


def _entry(path: Path, name: str, default: float) -> float:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else default
