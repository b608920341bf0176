"""Nothing outlives its owner, and nothing hangs."""

import asyncio
import gc
import itertools
import os
import signal
import threading
import weakref

import plain
import psutil
import pytest
from graphs import (
    BACKENDS,
    eventually,
    indexed,
    needs_interpreters,
    our_threads,
    pull,
    run_script,
    running,
    start_script,
)

import spdl_nodes as sn


@pytest.fixture(autouse=True)
def nothing_left():
    gc.collect()
    threads, children = set(our_threads()), set(psutil.Process().children())
    yield
    eventually(
        lambda: set(our_threads()) <= threads and set(psutil.Process().children()) <= children
    )


def busy(backend="thread"):
    return sn.source(range(10**9)).map(plain.double, workers=2, backend=backend).batch(4).prefetch()


@pytest.mark.parametrize("backend", BACKENDS)
def test_close_ends_everything_and_keeps_the_place(backend):
    before = set(our_threads())
    node = busy(backend)
    items = iter(node)
    next(items)
    node.close()
    node.close()
    assert set(our_threads()) <= before
    with pytest.raises(RuntimeError, match="closed"):
        next(items)
    with node:
        assert next(node) == [8, 10, 12, 14]


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropping_a_graph_ends_its_workers_without_the_collector(backend):
    gc.disable()
    try:
        before = set(our_threads())
        assert next(iter(busy(backend))) == [0, 2, 4, 6]
        eventually(lambda: set(our_threads()) <= before)
    finally:
        gc.enable()


def test_workers_do_not_keep_the_graphs_owner_alive():
    class Owner:
        def __init__(self):
            self.node = sn.source(range(10**9)).map(self.work, workers=2).prefetch()

        def work(self, x):
            return x

    before = set(our_threads())
    assert next(Owner().node) == 0
    eventually(lambda: gc.collect() >= 0 and set(our_threads()) <= before)


def test_a_thousand_abandoned_iterators_leave_nothing_without_the_collector():
    class Item:
        def __init__(self, _):
            alive.add(self)

    alive, before = weakref.WeakSet(), len(our_threads())
    gc.disable()
    try:
        with sn.source(range(50)).shuffle().map(Item, workers=2).prefetch().prefetch() as node:
            for _ in range(1000):
                next(iter(node))
            assert len(our_threads()) <= before + 5  # With the stall watchdog.
            eventually(lambda: len(alive) <= 100)
        assert not alive
    finally:
        gc.enable()


@pytest.mark.parametrize("inline", [False, True])
def test_close_abandons_a_stuck_thread_with_a_warning(inline):
    entered, release = threading.Event(), threading.Event()
    node = indexed(range(9)).map(
        lambda _: entered.set() or release.wait(), workers=int(not inline), name="stuck"
    )
    node = node.prefetch().start()
    assert entered.wait(20)
    with pytest.warns(RuntimeWarning, match="stuck"):
        node.close(timeout=0.1)
    release.set()


@pytest.mark.parametrize("kind", ["filter", "async", "async source", "process"])
def test_close_from_another_thread_wakes_the_consumer(kind):
    async def never(_):
        await asyncio.Event().wait()

    async def silent():
        yield await never(0)

    node = {
        "filter": sn.source(itertools.count()).filter(lambda _: False).prefetch().prefetch(),
        "async": indexed([1]).map(never),
        "async source": sn.source(silent),
        "process": indexed([1]).map(lambda _: signal.pause(), workers=1, backend="process"),
    }[kind]
    timer = threading.Timer(0.5, node.close)
    timer.start()
    with pytest.raises(RuntimeError, match="closed while"):
        next(node)
    timer.join()


STUCK = """
    import os, signal, sys, time, spdl_nodes as sn
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    def work(x):
        if x:
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(600) if os.getpid() == trainer else sum(range(10**15))
    trainer = os.getpid()
    node = sn.source(range(2)).{}
    node.start()
    {}
"""
STAGES = [
    "map(work, workers=2).prefetch()",
    "map(work, workers=2, backend='process').prefetch()",
    "map(work).prefetch(backend='process')",
    pytest.param(
        "map(work, workers=2, backend='interpreter').prefetch()", marks=needs_interpreters
    ),
    "map(work, workers=1, backend='process').prefetch(backend='process')",
]


@pytest.mark.parametrize("stages", STAGES)
@pytest.mark.parametrize("end", ["exit", "SIGINT", "SIGKILL"])
def test_a_stuck_worker_never_outlives_or_blocks_the_trainer(stages, end):
    code = STUCK.format(stages, "sys.stdin.read()" if end == "exit" else "list(node)")
    with start_script(code) as trainer:
        try:
            worker = int(trainer.stdout.readline())
            family = [child.pid for child in psutil.Process(trainer.pid).children(recursive=True)]
            trainer.stdin.close() if end == "exit" else trainer.send_signal(getattr(signal, end))
            assert trainer.wait(20) == {"exit": 0, "SIGINT": -2, "SIGKILL": -9}[end]
            eventually(lambda: not any(map(running, [worker, *family])))
        finally:
            trainer.kill()
        assert trainer.stderr.read().count("Traceback") == (end == "SIGINT")


def test_exit_in_the_middle_of_torch_work_is_clean():
    output = run_script("""
        import torch, spdl_nodes as sn
        ones = torch.ones(300, 300)
        node = sn.source(range(10**6)).map(lambda _: ones @ ones, workers=4).prefetch(64)
        print(int(next(node)[0, 0]))
    """)
    assert output == "300\n"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_its_own_workers_and_leaves_the_parents():
    with busy("process") as node:
        next(node)
        child = os.fork()
        if not child:
            signal.alarm(60)
            try:
                right = next(node) == [8, 10, 12, 14]
                node.close()
                os._exit(not right)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert [next(node)[0] for _ in range(5000)] == list(range(8, 40_008, 8))


@pytest.mark.parametrize("backend", BACKENDS)
def test_abandoned_iterators_reuse_the_workers_of_any_backend(backend):
    with busy(backend) as node:
        pull(node, 500)
        threads, children = set(our_threads()), set(psutil.Process().children())
        for _ in range(200):
            assert next(iter(node)) == [0, 2, 4, 6]
        assert (set(our_threads()), set(psutil.Process().children())) == (threads, children)


def test_workers_memory_does_not_climb_as_they_read_a_large_dataset():
    class Names:
        def __init__(self):
            self.names = [f"{number:0600}" for number in range(60_000)]

        def __len__(self):
            return len(self.names)

        def __getitem__(self, index):
            return self.names[index]

    def private_bytes():
        return sum(child.memory_full_info().uss for child in psutil.Process().children())

    with sn.source(Names()).shuffle().map(len, workers=2, backend="process") as node:
        items = iter(node)
        assert sum(itertools.islice(items, 6000)) == 6000 * 600
        before = private_bytes()
        assert sum(items) == 54_000 * 600
        assert private_bytes() < before + (8 << 20)


def test_a_loop_that_is_open_at_exit_prints_nothing():
    script = start_script("""
        import spdl_nodes as sn
        items = iter(sn.source(range(400)).filter(bool).batch(2).prefetch().map(len))
        next(items)
    """)
    assert (script.communicate(timeout=90), script.returncode) == (("", ""), 0)
