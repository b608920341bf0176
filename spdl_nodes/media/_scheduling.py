"""Undoes what an encoder does to the scheduling of the thread that opens it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def scheduling_restored() -> Iterator[None]:
    """Give this thread its policy back afterwards, where the system has such a thing.

    Under root, SVT-AV1 makes it a real-time thread of the top priority, for good. Workers that it
    starts inherit that, no longer take turns on a core, and starve the rest of the machine.
    """
    with ExitStack() as afterwards:
        with suppress(AttributeError, OSError):
            afterwards.callback(_restore, *_scheduling())
        yield


def _scheduling() -> tuple[int, "os.sched_param"]:
    return os.sched_getscheduler(0), os.sched_getparam(0)


def _restore(policy: int, priority: "os.sched_param") -> None:
    if _scheduling() != (policy, priority):  # A sandbox may forbid even a change to the same.
        os.sched_setscheduler(0, policy, priority)
