import gc
import os

import pytest


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    # Many tests wait, on purpose, for a process or a timer. One more worker fills those gaps.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores + 1


@pytest.fixture(autouse=True)
def unchanged_scheduling():
    """Threads and processes inherit it, so a change would fail other tests, and only sometimes."""

    def scheduling():
        if not hasattr(os, "sched_getscheduler"):
            return None
        return os.sched_getscheduler(0), os.getpriority(os.PRIO_PROCESS, 0), os.sched_getaffinity(0)

    before = scheduling()
    yield
    assert scheduling() == before, "the test changed its thread's policy, priority or cores"


@pytest.fixture
def set_torch_threads():
    """For one test. It also sets new threads' count, which torchdata's workers leave at 1."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def pytest_collection_finish():
    # The test modules import millions of objects, which each collection would walk again.
    gc.freeze()


def pytest_collection_modifyitems(items):
    # Files whose tests may take minutes go first, so that all of pytest's workers end together.
    limits = ((item.path, item.get_closest_marker("timeout")) for item in items)
    slow = {path for path, limit in limits if limit and limit.args[0] > 120}
    items.sort(key=lambda item: item.path not in slow)
