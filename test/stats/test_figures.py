"""`node.stats()`: its figures, its verdict and its forms."""

import json
import os
import re
import time

import numpy as np
import plain
import pytest
from graphs import indexed, notes, pull, run_script

import spdl_nodes as sn
from spdl_nodes.engine.meter import Meter

BATCHES, SIZE = 10, 2
#: The slow part takes this long for a batch; the others take microseconds.
SLOW = 0.03


class Dataset:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return BATCHES * SIZE

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


def python_work(item):
    end = time.thread_time() + 0.003
    while time.thread_time() < end:
        pass
    return item


def graph(slow, workers, position="first"):
    node = sn.source(Dataset(SLOW / SIZE if slow == "read" else 0))
    for name in ("first", "last"):
        work = python_work if slow == "map" and name == position else abs
        node = node.map(work, name=name, workers=workers)
    seconds = SLOW * (slow == "collate")
    return node.batch(SIZE).collate(lambda _: time.sleep(seconds), name="collate", workers=workers)


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("slow", "expected"),
    [("read", "source(Dataset of 20)"), ("collate", "collate"), ("trainer", None)],
)
def test_the_slow_part_is_named(slow, expected, workers, prefetch):
    node = graph(slow, workers)
    with node.prefetch(across_epochs=False) if prefetch else node as running:
        for _ in running:
            time.sleep(SLOW * (slow == "trainer"))
    stats = running.stats()
    assert stats.bottleneck == expected, stats
    assert (expected or "trainer is the limit") in stats.advice
    assert (stats.waited > 0.5) == (expected is not None)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("position", ["first", "last"])
def test_a_map_in_python_is_named(position, workers):
    def steady(item):  # Long beside any wait for a loaded core.
        return python_work(python_work(python_work(python_work(item))))

    node = indexed(range(16))
    for name in ("first", "last"):
        node = node.map(steady if name == position else abs, name=name, workers=workers)
    list(node := node.batch(2).collate())
    assert node.stats().bottleneck == position, node.stats()
    assert node.stats()[position].cpu_seconds >= 16 * 0.012


def made_up(*stages, buffers=(), waited=10.0):
    return sn.Stats(tuple(stages), tuple(buffers), 100, 10.0, waited)


def stage(id, name, workers, seconds, cpu=0.0, **rest):
    backend = "thread" if workers else "inline"
    return sn.StageStats(name, workers, 100, 0, seconds, cpu, id, backend, **rest)


@pytest.mark.parametrize(("cpu", "expected"), [(9.5, "map"), (0.1, "read"), (25.0, "read")])
def test_a_read_that_only_waits_for_the_gil_is_not_blamed(cpu, expected):
    read = stage(0, "read", 8, 80 - max(cpu, 9.6), _host=1)
    work = stage(1, "map", 8, max(cpu, 9.6), cpu, _load=10.0, _held=9.0, _in_flight=150.0)
    stats = made_up(read, work)
    assert stats.bottleneck == expected
    assert ("backend='process'" in stats.advice) == (expected == "map")


def test_native_work_that_happens_to_use_one_core_is_not_blamed():
    download = stage(0, "download", 4, 40.0, _load=10.0, _held=9.0, _in_flight=80.0)
    decode = stage(1, "decode", 16, 9.6, 9.5, _load=0.6, _held=0.1, _in_flight=10.0)
    assert made_up(download, decode).bottleneck == "download"


@pytest.mark.parametrize(
    ("cpu", "queued", "expected"),
    [
        (9.5, 0.5, "the GIL"),
        (6.0, 20.0, "for cores"),
        (19.0, 15.0, "for cores"),
        (0.5, 1, "waits"),
        (1.5, 0, "waits"),
    ],
)
def test_a_wait_for_a_core_is_not_taken_for_the_gil_or_for_io(cpu, queued, expected):
    figures = {"_load": 10.0, "_held": 9.0, "_in_flight": 80.0, "_queued": queued}
    assert expected in made_up(stage(0, "work", 4, 40.0, cpu, **figures)).advice


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/schedstat"), reason="Linux counts it")
def test_native_threads_on_one_core_are_not_sent_to_processes():
    # In a process of its own, where no other test's threads compete for the GIL. Long items, a
    # long run and long naps keep waits for the GIL a small share, even if its holder stalls once.
    advice = run_script("""
        import hashlib, os, sys, spdl_nodes as sn
        sys.setswitchinterval(5)
        core = min(os.sched_getaffinity(0))
        def native(_):
            os.sched_setaffinity(0, {core})  # For this thread alone.
            hashlib.pbkdf2_hmac("sha256", b"key", b"", 600_000)
        with sn.source(range(32)).map(native, workers=4) as node:
            list(node)
        print(node.stats())
    """)
    assert "wait for cores" in advice, advice


def test_threads_that_share_one_core_without_a_backlog_hear_of_processes():
    work = stage(0, "work", 4, 9.8, 9.3, _load=9.0, _held=9.0, _in_flight=12.0)
    assert "in processes" in made_up(work).advice


def test_the_bottleneck_is_found_among_stages_of_one_name():
    list(node := indexed(range(6)).map(lambda x: x).map(lambda _: time.sleep(0.03)))
    stats = node.stats()
    assert stats.bottleneck == "map(<lambda>)#2" and stats[stats.bottleneck] is stats.slowest
    assert str(stats).count("map(<lambda>)#2") == 2  # Its row, and the advice.


def test_a_slow_router_is_not_told_to_take_workers():
    list(node := indexed(range(6)).route(lambda _: time.sleep(0.03), {None: lambda n: n}))
    assert "move its work to a .map" in node.stats().advice, node.stats()


def test_the_busiest_thread_counts_and_not_the_largest_stage():
    from spdl_nodes.engine.stats import BufferStats

    before = [stage(0, "a", 0, 4.5, _held=4.5), stage(1, "b", 0, 5.5, _held=5.5)]
    after = stage(3, "c", 0, 7.0, _held=7.0)
    assert made_up(*before, after, buffers=[BufferStats("prefetch", 2, 2)]).bottleneck == "b"
    ahead = BufferStats("prefetch", 100, 2, _made=200, _taken=100)
    assert made_up(*before, after, buffers=[ahead]).bottleneck == "c"


@pytest.mark.parametrize("seconds", [0.5, 9.0, 20.0])
def test_the_use_of_one_threads_stages_sums_to_all_of_it_at_most(seconds):
    # Their work can outlast the loop's 10 s: it includes the first item, and items never taken.
    stages = [stage(n, str(n), 0, seconds / (n + 1), _held=seconds / (n + 1)) for n in range(3)]
    total = sum(each.use for each in made_up(*stages))
    assert total == pytest.approx(min(sum(each.seconds for each in stages) / 10, 1))


def test_the_use_of_inline_stages_allows_for_the_first_item():
    node = sn.source(Dataset(0.002)).map(python_work).map(python_work).batch(BATCHES * SIZE - 1)
    list(node)
    assert 0 < sum(each.use for each in node.stats()) <= 1 + 1e-9


def test_stages_fused_in_a_process_each_have_their_own_time():
    options = {"workers": 1, "backend": "process"}
    node = sn.source(plain.Squares(8)).map(lambda _: time.sleep(0.03), name="slow", **options)
    with node.map(str, name="quick", **options) as running:
        list(running)
    stats = running.stats()
    assert [(each.items, each.backend) for each in stats] == [(8, "process")] * 3
    assert stats.bottleneck == "slow" and stats["slow"].p50 >= 0.029
    assert stats["quick"].seconds + stats.stages[0].seconds < stats["slow"].seconds / 2


class Napping(sn.Node):
    def next(self):
        time.sleep(0.03)
        return next(self.input)


def napping(item=0):
    for _ in range(1 if item else 6):
        time.sleep(0.03)
        yield {"x": 1}


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: sn.source(napping), "source(napping)"),
        (lambda: indexed(range(6)).map(abs).apply(Napping), "apply(Napping)"),
        (lambda: indexed([1] * 6).flat_map(napping), "flat_map(napping)"),
        (lambda: indexed([1] * 6).interleave(napping), "interleave(cycle=2)"),
        (lambda: sn.source(napping).apply(sn.source).group_by("x"), "source(napping)"),
        (
            lambda: (
                indexed([{"x": 1}] * 6)
                .batch(1)
                .fields(x=[lambda x: time.sleep(0.03) or x], workers=2)
            ),
            "fields(x)",
        ),
    ],
    ids=["stream", "user", "generator", "interleave", "group_by", "batch step"],
)
def test_work_on_the_pulling_thread_is_counted(build, expected):
    with build().map(str) as node:
        list(node)
    assert node.stats().bottleneck == expected, node.stats()


def test_percentiles_are_numpys_to_three_percent():
    times, meter = np.random.default_rng(0).lognormal(-7, 1.5, 5000), Meter("stage", 0)
    for chunk in np.array_split(times, 70):
        meter.add(len(chunk), chunk.sum(), 0.0, chunk.tolist())
    stats = meter.snapshot()
    expected = np.percentile(times, [50, 90, 99], method="inverted_cdf")
    assert [stats.p50, stats.p90, stats.p99] == pytest.approx(expected, rel=0.03)
    assert stats.mean == pytest.approx(times.mean())


def test_a_rare_slow_item_shows_in_the_tail_and_not_in_the_median():
    list(node := indexed(range(200)).map(lambda x: x % 50 == 49 and time.sleep(0.05), name="odd"))
    assert node.stats()["odd"].p99 > 0.048 > 100 * node.stats()["odd"].p50


def test_counts_intervals_and_forms():
    node = sn.source(plain.Squares(20)).map(lambda x: 1 / x, on_error="skip", workers=2)
    node = node.map(lambda x: x).batch(4).prefetch(across_epochs=False)
    assert node.stats().stages == () and node.stats().waited is None
    with node:
        list(node)
        first = node.stats()
        list(node)
    stats = node.stats()
    assert [(each.items, each.failures) for each in stats] == [(40, 0), (40, 2), (38, 0)]
    assert [(each.items, each.failures) for each in stats.since(first)] == [
        (20, 0),
        (20, 1),
        (19, 0),
    ]
    assert (stats.items, stats.since(first).items) == (10, 5)
    assert stats["map(<lambda>)#2"] is stats.stages[2]
    figures = json.loads(json.dumps(stats.to_dict(), allow_nan=False))
    assert (figures["map_lambda/failures"], figures["map_lambda_2/items"]) == (2, 38)
    assert all(re.fullmatch(r"[\w/]+", key) for key in figures)
    assert 0 <= figures["prefetch_2/occupancy"] <= 1
    lines = str(stats).splitlines()
    assert lines[2].split()[:4] == ["map(<lambda>)", "2", "40", "2"] and lines[-1] == stats.advice
    with pytest.raises(KeyError, match="Squares"):
        stats["missing"]


@pytest.mark.parametrize("collated", [False, True])
def test_a_source_that_is_read_by_the_batch_counts_samples(collated):
    node = sn.source(plain.Squares(10)).batch(4)
    list(node := node.collate() if collated else node)
    assert [each.items for each in node.stats()] == [10, 3][: 1 + collated]


def test_the_time_between_loops_is_not_the_trainers():
    node = indexed(range(4)).map(lambda _: time.sleep(0.01))
    for count in (4, 2):
        pull(node, count)
        time.sleep(0.2)
    pull(node, 2)
    assert node.stats().waited > 0.5


def here(offset=0):
    import sys

    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


@pytest.mark.parametrize("workers", [0, 1])
def test_errors_and_repr_say_which_line_added_the_stage(workers):
    base, read_at = sn.source(plain.Squares(3, bad=[2])), here()
    node = base.map(lambda x: x, workers=workers)
    node, failing_at = node.map(lambda x: 1 / x), here()
    with pytest.raises(ZeroDivisionError) as caught:
        list(node)
    assert caught.value.__notes__[1:] == [f"That stage was added at {failing_at}."]
    assert repr(node).endswith(f".map(<lambda>)  # {failing_at.rpartition('/')[2]}")
    assert node.stats().stages[-1].location == failing_at
    for reading in (base, base.map(abs, workers=workers), base.apply(Napping)):
        with pytest.raises(OSError) as caught:
            list(reading)
        assert notes(caught).count("was added") == 1 and read_at in notes(caught)
    assert node.state_dict()["fingerprint"] == base.map(abs).map(str).state_dict()["fingerprint"]


@pytest.mark.filterwarnings("error")
def test_a_function_that_gives_coroutines_fails_on_every_item():
    async def later(item):
        return item

    node = indexed(range(50)).map(lambda item: later(item), on_error="skip")
    with pytest.raises(sn.PipelineFailure, match="50 of 50"):
        next(node)
