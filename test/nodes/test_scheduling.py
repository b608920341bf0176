"""What runs at once, and how far ahead. Events and barriers prove it; nothing is timed."""

import asyncio
import itertools
import queue
import threading
import time

import plain
import pytest
import torch
from graphs import eventually, indexed, pull, stream

import spdl_nodes as sn


def test_all_workers_run_at_once_and_no_more():
    barrier, threads = threading.Barrier(16, timeout=30), set()

    def meet(x):
        threads.add(threading.get_ident())
        barrier.wait()
        time.sleep(0.005)
        return x

    with indexed(range(64)).map(meet, workers=16) as node:
        assert list(node) == list(node) == list(range(64))
    assert len(threads) == 16


def test_async_calls_share_one_loop_and_keep_to_workers():
    loops, flying = set(), [0]

    async def count(x):
        loops.add(asyncio.get_running_loop())
        flying.append(flying[-1] + 1)
        await asyncio.sleep(0.01)
        flying.append(flying[-1] - 1)
        return x

    async def numbers():
        for x in range(100):
            loops.add(asyncio.get_running_loop())
            yield x

    with sn.source(numbers).map(count, workers=5) as node:
        assert list(node) == list(range(100))
    assert (len(loops), max(flying)) == (1, 5)


def test_the_window_grows_behind_a_slow_head_and_is_bounded():
    seen = []

    def work(x):
        seen.append(x)
        if x == 0:
            eventually(lambda: len(seen) >= 32)
            time.sleep(0.2)
            return len(seen)
        time.sleep(0.003)

    assert next(indexed(range(1000)).map(work, workers=2)) == 32


@pytest.mark.parametrize("ordered", [True, False])
def test_many_workers_results_are_joined_without_loss(ordered):
    def work(x):
        time.sleep(0.03 if x % 100 == 1 else 0.004)  # Results pile up behind the slow ones.
        return 1 / (x % 7)

    def build(**options):
        return sn.source(plain.Squares(300)).map(work, on_error="skip", name="w", **options)

    expected = [1 / (x * x % 7) for x in range(300) if x % 7]
    with build(workers=64, ordered=ordered) as node, build(workers=64, ordered=ordered) as resumed:
        first = pull(node, 100)
        resumed.load_state_dict(node.state_dict())
        for got in (first + list(resumed), list(node)):
            assert got == expected if ordered else sorted(got) == sorted(expected)
        read, stage = resumed.stats()
        assert read.items == stage.items == stage._times.total() == read._times.total()
        assert stage.p50 * 1.03 >= 0.004 and read.seconds < stage.seconds


def test_unordered_items_pass_a_slow_one():
    release = threading.Event()
    node = indexed(range(200)).map(lambda x: x or release.wait(30) * 0, workers=2, ordered=False)
    items = iter(node)
    assert sorted(itertools.islice(items, 199)) == list(range(1, 200))
    release.set()
    assert list(items) == [0]


def test_a_finished_item_does_not_wait_for_the_next_slow_pull():
    requests = queue.Queue()

    def answers():
        while True:
            request = requests.get(timeout=10)
            time.sleep(0.2)
            yield request

    items = iter(sn.source(answers).map(plain.double, workers=4))
    for request in range(4):
        requests.put(request)
        assert next(items) == 2 * request


def test_items_that_turn_slow_are_spread_over_the_workers():
    def work(x):
        time.sleep(0.12 * (20_000 <= x < 20_017))
        return threading.get_ident()

    threads = list(sn.source(range(20_017)).map(work, workers=4))
    assert len(set(threads[20_000:])) > 1


@pytest.mark.parametrize("depth", [1, 3, 8])
def test_prefetch_runs_depth_ahead(depth):
    made = []
    with (
        indexed(range(99))
        .map(lambda x: time.sleep(0.003) or made.append(x))
        .prefetch(depth) as node
    ):
        node.start()
        eventually(lambda: len(made) == depth)
        pull(node, 10)
        time.sleep(0.2)
        assert 10 + 0.75 * depth < len(made) <= 10 + depth


@pytest.mark.parametrize("exhaust", [True, False])
def test_prefetch_runs_into_the_next_epoch_and_does_no_work_twice(exhaust):
    dataset = plain.Squares(3)
    plain_order = sn.source(range(3)).shuffle()
    with sn.source(dataset).shuffle().prefetch(3) as node:
        for epoch in range(5):
            got = list(node) if exhaust else pull(node, 3)
            assert got == [x * x for x in plain_order]
            eventually(lambda epoch=epoch: len(dataset.reads) == 3 * (epoch + 2))
            assert node.state_dict()["epoch"] == epoch
        node.set_epoch(9), plain_order.set_epoch(9)
        assert list(node) == [x * x for x in plain_order]


def test_what_may_not_run_ahead_does_not():
    for build in (
        lambda f: indexed(range(3)).map(f).prefetch(9, across_epochs=False),
        lambda f: stream(range(3)).map(f).prefetch(9),
    ):
        calls = []
        with build(calls.append) as node:
            list(node)
            time.sleep(0.1)
            assert calls == [0, 1, 2]


@pytest.mark.parametrize(
    ("thread_safe", "reader"), [(True, "spdl_nodes use"), (False, "MainThread")]
)
def test_where_the_dataset_is_read(thread_safe, reader):
    class Where(plain.Squares):
        def __getitem__(self, index):
            return threading.current_thread().name

    node = sn.source(Where(20), thread_safe).shuffle().batch(4).map(set, workers=2, name="use")
    assert set().union(*node) == {reader}


def test_workers_use_one_torch_thread_and_leave_the_trainers_alone(set_torch_threads):
    set_torch_threads(3)
    later = []
    assert set(indexed(range(9)).map(lambda _: torch.get_num_threads(), workers=2)) == {1}
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start(), thread.join()
    assert [torch.get_num_threads(), *later] == [3, 3]


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_stats_name_the_slowest_stage(backend):
    node = indexed(range(20)).map(abs, name="quick").map(lambda _: time.sleep(0.02), name="slow")
    with node.map(str, workers=2).prefetch(backend=backend, across_epochs=False) as graph:
        assert graph.stats().bottleneck is None
        list(graph)
    assert graph.stats().bottleneck == "slow"
    assert [stage.items for stage in graph.stats()] == [20, 20, 20]


def test_a_dataset_that_is_not_thread_safe_is_read_by_one_thread_at_a_time():
    class Exclusive(plain.Squares):
        def __getitem__(self, index):
            assert lock.acquire(blocking=False)
            time.sleep(0.002)
            lock.release()
            return index

    lock = threading.Lock()
    parts = sn.source(Exclusive(40), thread_safe=False).split([0.5, 0.5])
    assert sorted(sn.merge(*(part.prefetch(8) for part in parts))) == list(range(40))
