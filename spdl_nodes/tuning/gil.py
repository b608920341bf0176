"""Measures how much of the time other threads hold the GIL."""

import random
import resource
import sys
import threading
from time import perf_counter, sleep
from typing import Self

_NAP_SECONDS = (0.0005, 0.008)
_LATE_SECONDS = 0.001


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
        return self

    def __exit__(self, *exception: object) -> None:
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
    thread = getattr(resource, "RUSAGE_THREAD", None)
    return 0 if thread is None else resource.getrusage(thread).ru_nvcsw
