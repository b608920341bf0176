"""Measures how much of the time other threads hold the GIL."""

import random
import resource
import sys
import threading
from time import perf_counter, sleep, thread_time
from typing import Self

from spdl_nodes.engine import cpu_clock

_NAP_SECONDS = (0.0005, 0.008)
_LATE_SECONDS = 0.001
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", None)


class GilProbe:
    """A thread that wakes at random moments, and counts how often it finds the GIL taken.

    A nap gives up the CPU once, and waiting for the GIL does so again. Unlike a speed-up on more
    threads, that count shows on one core and on a busy machine.
    """

    def __init__(self) -> None:
        self.samples = self._taken = 0
        self._done = False
        self._thread = threading.Thread(target=self._sample, name="gil probe", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        cpu_clock.now = _cpu_at_last_tick
        return self

    def __exit__(self, *exception: object) -> None:
        cpu_clock.now = thread_time
        self._done = True
        self._thread.join()

    @property
    def share(self) -> float:
        has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        return self._taken / self.samples if has_gil and self.samples else 0.0

    def _sample(self) -> None:
        naps = random.Random(0)
        while not self._done:
            nap, switches, started = naps.uniform(*_NAP_SECONDS), _switches(), perf_counter()
            sleep(nap)
            waits = _switches() - switches
            if self._done:
                return
            # Some systems do not count switches. There, waking late has to do.
            self._taken += waits > 1 if waits else perf_counter() - started > nap + _LATE_SECONDS
            self.samples += 1


def _switches() -> int:
    return 0 if _THIS_THREAD is None else resource.getrusage(_THIS_THREAD).ru_nvcsw


def _cpu_at_last_tick() -> float:
    """Return what `thread_time` would have, up to a few milliseconds ago.

    Asked for the exact time, Linux also checks whether the thread's turn is up. On a busy core, a
    stage would then mostly be preempted in our own metering, where it holds the GIL.
    """
    if _THIS_THREAD is None:
        return thread_time()
    usage = resource.getrusage(_THIS_THREAD)
    return usage.ru_utime + usage.ru_stime
