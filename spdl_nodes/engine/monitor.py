"""`ProcessMonitor`: what the process group uses, from Linux's /proc."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from spdl_nodes.engine.background import RunningGraph, Steps, check_callback
from spdl_nodes.engine.errors import check_seconds

_log = logging.getLogger("spdl_nodes")
_PROC = Path("/proc")


@dataclass(frozen=True)
class Usage:
    """One interval's use by this process's group, and by all that its members have started."""

    seconds: float
    processes: int
    #: The CPUs that were kept busy, on average.
    cores: float
    #: At the interval's end. Memory that processes share counts once.
    memory_bytes: int
    #: Linux counts traffic by network namespace, so these are the container's or the machine's.
    received_bytes: int
    sent_bytes: int
    #: Traffic within the machine, which the two above leave out.
    loopback_bytes: int

    def __str__(self) -> str:
        received, sent = (n / 1e6 / self.seconds for n in (self.received_bytes, self.sent_bytes))
        return (
            f"{self.processes} processes used {self.cores:.2f} cores and "
            f"{self.memory_bytes / 1e6:,.0f} MB; the network brought "
            f"{received:,.1f} MB/s and took {sent:,.1f} MB/s"
        )


@dataclass(frozen=True)
class ProcessMonitor:
    """A background task that reports the process group's CPU, memory and network `Usage`.

    It goes to `callback` each interval, on the task's own thread, or else to the "spdl_nodes"
    logger at level INFO.
    """

    every: float = 60
    callback: Callable[[Usage], object] | None = None

    def __post_init__(self) -> None:
        check_seconds("every", self.every)
        check_callback(self.callback)
        if not (_PROC / "self/stat").exists():
            raise NotImplementedError("ProcessMonitor needs Linux's /proc")

    def __call__(self, graph: RunningGraph) -> Steps:
        then, ticks, traffic = monotonic(), _group_ticks(), _traffic()
        while True:
            yield self.every
            now, new_ticks, new_traffic = monotonic(), _group_ticks(), _traffic()
            used = sum(max(count - ticks.get(pid, 0), 0) for pid, count in new_ticks.items())
            usage = Usage(
                now - then,
                len(new_ticks),
                used / os.sysconf("SC_CLK_TCK") / (now - then),
                sum(map(_memory, new_ticks)),
                *(max(new - old, 0) for new, old in zip(new_traffic, traffic, strict=True)),
            )
            then, ticks, traffic = now, new_ticks, new_traffic
            if self.callback is None:
                _log.info("%s", usage)
            else:
                self.callback(usage)


class _Process(NamedTuple):
    parent: int
    group: int
    ticks: int


def _group_ticks() -> dict[int, int]:
    """Return each member's CPU time. Our workers have sessions of their own, hence descendants."""
    found = {}
    for pid in filter(str.isdecimal, os.listdir(_PROC)):
        with suppress(OSError, IndexError):  # It has ended meanwhile.
            words = (_PROC / pid / "stat").read_bytes().rpartition(b")")[2].split()
            found[int(pid)] = _Process(int(words[1]), int(words[2]), sum(map(int, words[11:13])))
    members = {pid for pid, process in found.items() if process.group == os.getpgrp()}
    while added := {pid for pid, process in found.items() if process.parent in members} - members:
        members |= added
    return {pid: found[pid].ticks for pid in members}


def _memory(pid: int) -> int:
    for file, name in (("smaps_rollup", b"Pss:"), ("status", b"VmRSS:")):
        with suppress(OSError, ValueError):
            words = (_PROC / str(pid) / file).read_bytes().split()
            return int(words[words.index(name) + 1]) * 1024
    return 0


def _traffic() -> tuple[int, int, int]:
    received = sent = loopback = 0
    with suppress(OSError):
        for line in (_PROC / "self/net/dev").read_text().splitlines()[2:]:
            name, _, counts = line.rpartition(":")
            numbers = list(map(int, counts.split()))
            if name.strip() == "lo":
                loopback += numbers[0]
            else:
                received, sent = received + numbers[0], sent + numbers[8]
    return received, sent, loopback
