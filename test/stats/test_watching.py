"""Hooks, background tasks, stall warnings and traces."""

import asyncio
import gc
import json
import logging
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import plain
import psutil
import pytest
import torch
from graphs import eventually, indexed, our_threads, run_script

import spdl_nodes as sn
from spdl_nodes.engine import probe


class Recorder(sn.Hook):
    def __init__(self):
        self.passes, self.calls, self.errors = [], [], []

    @contextmanager
    def stage(self, info):
        self.passes.append(("begin", info.name))
        try:
            yield
        finally:
            self.passes.append(("end", info.name))

    @contextmanager
    def task(self, info, item):
        self.calls.append((info, item))
        try:
            yield
        except Exception as error:  # It tries to swallow it.
            self.errors.append(error)


async def later(item):
    return item


@pytest.mark.parametrize("workers", [0, 2])
def test_hooks_see_each_stage_and_item_and_change_nothing(workers):
    base = sn.source(plain.Squares(4)).map(later, name="a", workers=workers)
    base = base.map(lambda x: {"x": x}, name="b", workers=workers).batch(2)
    base, hook = base.fields(x=[], name="c", workers=workers), Recorder()
    with base, base.watch(hook).watch(hook) as node:
        assert str(list(node)) == str(list(base)) and node.state_dict() == base.state_dict()
    for name in "abc":
        items = [item for info, item in hook.calls if info.name == name]
        assert sorted(each["x"] if name == "c" else each for each in items) == [0, 1, 4, 9]
        assert [event for event, each in hook.passes if each == name] == ["begin", "end"]
    infos = {info for info, _ in hook.calls}
    rows = {(each.id, each.name, each.workers, each.location) for each in node.stats().stages[1:]}
    assert {(info.id, info.name, info.workers, info.location) for info in infos} == rows
    assert len({info.graph for info in infos}) == 1


@pytest.mark.parametrize("kind", ["map", "async", "fields"])
def test_a_hook_sees_an_error_and_cannot_swallow_it(kind):
    async def invert(x):
        return 1 / x

    def build(**options):
        if kind == "fields":
            samples = indexed([{"x": 1}, {"y": 0}, {"x": 2}]).batch(3)
            return samples.fields(x=[], **options).unbatch()
        return indexed([1, 0, 2]).map(invert if kind == "async" else lambda x: 1 / x, **options)

    hook = Recorder()
    with build(on_error="skip").watch(hook) as node:
        assert len(list(node)) == 2 and hook.errors == [node.failures()[0].error]
    with build().watch(hook) as node, pytest.raises((ZeroDivisionError, KeyError)):
        list(node)
    events = [event for event, _ in hook.passes]
    assert events.count("begin") == events.count("end")


def test_a_loop_that_is_left_ends_its_stage_hooks():
    hook = Recorder()
    with indexed(range(10**4)).map(abs, workers=1).watch(hook) as node:
        next(node)
        assert hook.passes == [("begin", "map(abs)")]
    assert hook.passes[1:] == [("end", "map(abs)")]


def test_background_tasks_start_and_stop_with_the_graph():
    events, before = [], set(our_threads())

    def task(graph):
        events.append("start")
        try:
            while True:
                yield 1000
        finally:
            events.append(graph.stats().items)

    node = indexed(range(3)).map(abs).watch(task)
    len(node), iter(node), node.state_dict()
    assert set(our_threads()) <= before
    for _ in range(2):
        list(node), list(node), node.close()
    assert events == ["start", 6, "start", 6] and set(our_threads()) <= before
    list(node)
    del node
    eventually(lambda: events[4:] == ["start", 3] and set(our_threads()) <= before)


def test_watchers_do_not_keep_the_graphs_owner_alive():
    class Owner(sn.Hook):
        def __init__(self):
            self.node = indexed(range(9)).map(abs).watch(self, self.beside)

        def beside(self, graph):
            started.set()
            try:
                yield 1000
            finally:
                stopped.set()

    before, started, stopped = set(our_threads()), threading.Event(), threading.Event()
    next(Owner().node)
    assert started.wait(20)
    eventually(lambda: gc.collect() >= 0 and stopped.is_set())
    eventually(lambda: set(our_threads()) <= before)


def test_a_failing_task_is_logged_and_the_graph_goes_on(caplog):
    def broken(graph):
        yield "soon"

    with indexed(range(3)).watch(broken) as node:
        assert list(node) == [0, 1, 2]
    assert "'broken' failed" in caplog.text and "seconds to sleep, got 'soon'" in caplog.text


def test_reports_add_up_and_go_to_a_callback_or_the_log(caplog):
    caplog.set_level(logging.INFO, "spdl_nodes")
    reports = []
    node = indexed(range(6)).map(lambda _: time.sleep(0.002), name="nap")
    with node.watch(sn.StatsReporter(0.01, reports.append), sn.StatsReporter()) as running:
        next(running)
        eventually(lambda: reports)
        list(running)
    assert len(reports) > 1 and sum(each["nap"].items for each in reports) == 7
    assert caplog.text.count("items/s") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_monitor_counts_workers_memory_and_traffic():
    def work(_):
        time.ballast, end = bytearray(b"1") * 50_000_000, time.process_time() + 0.2
        while time.process_time() < end:
            pass
        return os.getpid()

    usages = []
    node = indexed([0]).map(work, workers=1, backend="process")
    with node.watch(sn.ProcessMonitor(0.3, usages.append)) as running:
        worker = psutil.Process(next(running))
        eventually(lambda: usages)
        assert isinstance(usages[0], sn.Usage)
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = server.getsockname()
            with (
                socket.create_connection(address) as client,
                server.accept()[0] as end,
            ):
                for _ in range(100):
                    client.sendall(bytes(10_000)), end.recv(10_000, socket.MSG_WAITALL)
        count = len(usages) + 2
        eventually(lambda: len(usages) >= count)
        known = [process.memory_full_info().pss for process in (psutil.Process(), worker)]
    assert usages[-1].processes >= 2 and usages[-1].memory_bytes > sum(known) - 25e6
    assert sum(each.cores * each.seconds for each in usages) >= 0.15
    assert sum(each.loopback_bytes for each in usages) >= 1e6


def test_the_build_callback_sees_each_start():
    seen, node = [], indexed(range(3)).map(abs)
    stop = sn.on_build(lambda graph: seen.append(repr(graph)))
    try:
        node.state_dict()
        assert not seen
        list(node), list(node), node.close(), list(node)
    finally:
        stop()
    node.close(), list(node)
    assert seen == [repr(node)] * 2


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: indexed([1]).watch(print), TypeError),
        (lambda: indexed([1]).watch(Recorder), TypeError),
        (lambda: indexed([1]).watch(sn.StatsReporter), TypeError),
        (lambda: sn.StatsReporter(0), ValueError),
        (lambda: sn.StatsReporter(print), TypeError),
        (lambda: sn.StatsReporter(1, "log"), TypeError),
        (lambda: sn.StallWarning(float("nan")), ValueError),
        (lambda: sn.on_build(None), TypeError),
    ],
)
def test_bad_arguments_are_refused_at_once(call, error):
    with pytest.raises(error):
        call()


@contextmanager
def stall_warnings(release):
    """Collect the warnings, and call `release` at each."""

    class Handler(logging.Handler):
        def emit(self, record):
            found.append(record.getMessage())
            release()

    found, handler, logger = [], Handler(), logging.getLogger("spdl_nodes")
    logger.addHandler(handler)
    try:
        yield found
    finally:
        logger.removeHandler(handler)


@pytest.mark.parametrize(
    "kind", ["inline", "thread", "prefetch", "executor", "async", "read", "stream", "fields"]
)
def test_a_stall_names_the_stage_the_item_and_the_stack(kind):
    released = threading.Event()

    def stuck(item):
        if item == "c":
            released.wait(20)
        return {"x": 1}

    async def stuck_later(item):
        while item == "c" and not released.is_set():
            await asyncio.sleep(0.05)

    class Data(list):
        def __getitem__(self, index):
            return stuck("abcd"[index])

    letters, executor = indexed("abcd"), ThreadPoolExecutor(2)
    node, stage, item = {
        "inline": (letters.map(stuck).map(str, workers=1), "map(stuck)", "on 'c'"),
        "thread": (letters.map(stuck, workers=2).map(str), "map(stuck)", "on 'c'"),
        "prefetch": (letters.map(stuck).prefetch().map(str).prefetch(), "map(stuck)", "on 'c'"),
        "executor": (letters.map(stuck, backend=executor), "map(stuck)", "on 'c'"),
        "async": (letters.map(stuck_later), "map(stuck_later)", "on 'c'"),
        "read": (sn.source(Data("abcd")).batch(4), "source(Data of 4)", "index 2"),
        "stream": (sn.source(lambda: map(stuck, "abcd")), "source(<lambda>)", ""),
        "fields": (
            sn.source(Data("abcd")).batch(4).fields(x=[], workers=1),
            "fields(x)",
            "index 2",
        ),
    }[kind]
    with executor, stall_warnings(released.set) as found, node.watch(sn.StallWarning(0.25)) as node:
        list(node)
    assert f"stage {stage!r} ({__file__}:" in found[0] and item in found[0]
    assert ", in stuck" in found[0]


@pytest.mark.parametrize("collects", [True, False])
@pytest.mark.parametrize("stuck", ["waits", "awaits"])
def test_a_garbage_collection_while_a_stall_is_explained_does_not_deadlock(stuck, collects):
    output = run_script(f"""
        import asyncio, faulthandler, gc, logging, threading, spdl_nodes as sn
        faulthandler.dump_traceback_later(30, exit=True)
        warned, handler = threading.Event(), logging.Handler()
        handler.emit = lambda _: warned.set()
        logging.getLogger("spdl_nodes").addHandler(handler)
        def waits(_):
            return warned.wait()
        async def awaits(_):
            while not warned.is_set():
                await asyncio.sleep(0.01)
            return True
        def leave_garbage(phase, _):  # Freeing a local takes the lock that guards all threads.
            cycle = [threading.local()]
            cycle.append(cycle)
        node = sn.source([0]).map({stuck}, workers=1).prefetch().watch(sn.StallWarning(0.2))
        gc.callbacks.append(leave_garbage)
        gc.set_threshold(1)
        {collects} or gc.disable()
        with node:
            print(list(node), gc.isenabled())
        gc.callbacks.clear()
    """)
    assert output.strip() == f"[True] {collects}"


def test_one_wait_gives_one_warning_and_a_slow_trainer_none():
    node = indexed([0, 0.5]).map(time.sleep).watch(sn.StallWarning(0.1))
    with stall_warnings(bool) as found, node:
        next(node), time.sleep(0.25)
        assert not found
        next(node)
    assert len(found) == 1


@pytest.mark.parametrize("holds_gil", [False, True])
def test_a_stalled_process_gives_its_stack(holds_gil, monkeypatch, tmp_path):
    def stuck(item):
        if item == "c":
            (tmp_path / "entered").touch()
            import ctypes

            while True:  # A call through PyDLL keeps the GIL; a signal does not end this one.
                ctypes.PyDLL(None).system(b"sleep 60") if holds_gil else time.sleep(60)

    if holds_gil:
        monkeypatch.setattr(probe, "_ANSWER_SECONDS", 0.5)
    node = indexed("abcd").map(stuck, workers=1, backend="process").prefetch(4)
    node = node.watch(sn.StallWarning(0.2)).start()
    eventually((tmp_path / "entered").exists)
    with stall_warnings(node.close) as found, pytest.raises(RuntimeError, match="closed"):
        list(node)
    assert "stage 'map(stuck)'" in found[0] and "on 'c'" in found[0] and " in stuck" in found[0]


def test_a_stall_out_of_order_names_the_oldest_item():
    released, entered = threading.Event(), threading.Event()

    def stuck(item):
        if item:
            entered.set()
            released.wait(20)

    node = indexed(range(40)).map(stuck, workers=16, ordered=False).watch(sn.StallWarning(0.2))
    with node:
        next(items := iter(node))
        entered.wait(20)
        with stall_warnings(released.set) as found:
            list(items)
    assert "on 1." in found[0] and " in stuck" in found[0]


def spans(path, name):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["name"] == name]


def test_everything_reaches_a_subprocess(tmp_path):
    class Noting(sn.Hook):
        @contextmanager
        def task(self, info, item):
            with (tmp_path / "calls").open("a") as file:
                print(info.graph, info.id, info.name, os.getpid(), file=file)
            yield

    def stuck(item):
        while item == 3 and not (tmp_path / "released").exists():
            time.sleep(0.01)
        time.sleep(0.05)

    def unpicklable(graph, lock=threading.Lock()):  # noqa: B008
        ids.append(graph.id)
        yield 1000

    ids = []
    node = indexed(range(5))
    node = node.map(stuck, workers=1).map(str).watch(Noting(), unpicklable, sn.StallWarning(0.3))
    node = node.prefetch(backend="process", across_epochs=False).map(len)
    with sn.trace(tmp_path / "trace.json"), node:
        items = iter(node)
        next(items)
        with stall_warnings((tmp_path / "released").touch) as found, suppress(StopIteration):
            while True:
                next(items)
    assert "stage 'map(stuck)'" in found[0] and "on 3" in found[0] and " in stuck" in found[0]
    stats = node.stats()
    assert stats.bottleneck == "map(stuck)" and stats["map(stuck)"].p50 >= 0.048
    calls = {tuple(line.split()) for line in (tmp_path / "calls").read_text().splitlines()}
    assert {call[:3] for call in calls} == {(str(ids[0]), str(s.id), s.name) for s in stats}
    (worker,) = {int(call[3]) for call in calls} - {os.getpid()}
    work = spans(tmp_path / "trace.json", "map(stuck)")
    assert [(span["pid"], span["args"]["items"]) for span in work] == [(worker, 1)] * 5


def test_a_trace_lines_up_with_torchs_profiler(tmp_path):
    def work(_):
        time.sleep(0.02)
        with torch.profiler.record_function("inner"):
            pass
        time.sleep(0.02)

    path = tmp_path / "trace.json"
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with sn.trace(path, profiler), indexed(range(3)).map(work).map(later, workers=2) as node:
        list(node)
    ours, theirs = spans(path, "map(work)"), spans(path, "inner")
    assert len(ours) == 3
    for outer, inner in zip(ours, sorted(theirs, key=lambda span: span["ts"]), strict=True):
        assert (outer["pid"], outer["tid"]) == (inner["pid"], inner["tid"])
        assert outer["ts"] + 15_000 < inner["ts"] < outer["ts"] + outer["dur"] - 15_000
    assert [span["ph"] for span in spans(path, "map(later)")] == ["b", "e"] * 3


def test_a_trace_leaves_out_the_time_that_the_profiler_takes_to_start_and_stop(tmp_path):
    class Slow(nullcontext):
        profiler = export_chrome_trace = None

        def __enter__(self):
            list(indexed([1]).map(abs))

        def __exit__(self, *_):
            list(indexed([1]).map(abs))

    with sn.trace(tmp_path / "trace.json", Slow()):
        list(indexed([1]).map(abs))
    assert len(spans(tmp_path / "trace.json", "map(abs)")) == 1


def test_a_trace_is_written_after_an_error_and_cannot_nest(tmp_path):
    with pytest.raises(RuntimeError, match="already"), sn.trace(tmp_path / "outer.json"):
        list(indexed([1]).map(abs))
        with sn.trace(tmp_path / "inner.json"):
            pass
    assert len(spans(tmp_path / "outer.json", "map(abs)")) == 1
