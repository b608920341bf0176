"""How long a thread waits for a core. Its CPU time alone cannot tell that from the GIL."""

import ctypes
import os
import resource
import threading
from functools import cache
from operator import sub

from spdl_nodes.engine.work import Outcome

# The seconds of CPU time between looks. They double, so that a short run is covered too.
_FIRST_GAP, _LONGEST_GAP = 0.002, 0.1


class _Looks(threading.local):
    due = gap = _FIRST_GAP
    times = (0, 0, 0, 0)
    ratio = 0.0


_looks = _Looks()


def with_crowding(outcome: Outcome) -> Outcome:
    """Fill in `crowding`, on the thread that did the work."""
    looks = _looks
    looks.due -= outcome.cpu
    if looks.due <= 0:
        looks.due = looks.gap = min(2 * looks.gap, _LONGEST_GAP)
        before, looks.times = looks.times, _scheduler_times()
        ran, queued, slept, preempted = map(sub, looks.times, before)
        if ran > 0:
            # A wait for the GIL is many naps, with a spell in line after each. Those do not count.
            looks.ratio = queued / ran * preempted / max(slept + preempted, 1)
    outcome.crowding = looks.ratio
    return outcome


def _scheduler_times() -> tuple[int, int, int, int]:
    """Return this thread's nanoseconds on a core and in line for one, its naps and its preemptions.

    They are zeros outside Linux.
    """
    libc, text = linked_symbols(), ctypes.create_string_buffer(96)
    descriptor = libc.open(b"/proc/thread-self/schedstat", os.O_RDONLY | os.O_CLOEXEC)
    if descriptor >= 0:
        libc.read(descriptor, text, ctypes.c_size_t(len(text) - 1))
        libc.close(descriptor)
    words = text.value.split()
    if len(words) < 2:
        return 0, 0, 0, 0
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return int(words[0]), int(words[1]), usage.ru_nvcsw, usage.ru_nivcsw


@cache
def linked_symbols() -> ctypes.PyDLL:
    """Its calls keep the GIL. Those of `os` would each wait milliseconds to get it back."""
    return ctypes.PyDLL(None)
