"""Errors, and the policies that tolerate them."""

import asyncio
import gc
import itertools
import os
import signal
import threading
import time
import traceback
import weakref
from fractions import Fraction

import plain
import pytest
from graphs import BACKENDS, both_sources, check, eventually, indexed, notes, pull, stream

import spdl_nodes as sn

GOOD = [x for x in range(1, 21) if x % 5]
everywhere = pytest.mark.parametrize(
    "options",
    [
        {},
        *({"workers": 2, "backend": b} for b in ("thread", "process")),
        pytest.param({"workers": 2, "backend": "interpreter"}, marks=BACKENDS[-1].marks),
    ],
    ids=["inline", "thread", "process", "interpreter"],
)


def until_error(node, kind):
    items = []
    with node, pytest.raises(kind) as caught:
        items.extend(node)
    return items, caught


@everywhere
def test_an_error_keeps_its_type_attributes_and_traceback(options):
    node = indexed(range(99)).map(plain.raise_detailed, name="parse", **options).prefetch()
    items, caught = until_error(node, plain.Detailed)
    assert items == [0, 1, 2, 3, 4]
    assert (caught.value.code, caught.value.where, str(caught.value)) == (
        42,
        "here",
        "code 42 at here",
    )
    assert isinstance(caught.value.__cause__, KeyError)
    assert "stage 'parse', at position 5, on 5" in notes(caught)
    assert "in raise_detailed" in "".join(traceback.format_exception(caught.value))


@everywhere
@pytest.mark.parametrize("operation", ["map", "filter", "flat_map"])
def test_stop_iteration_is_an_error(options, operation):
    node = getattr(indexed(range(100)), operation)(
        lambda x: [next(iter([x] * (x != 5)))], **options
    )
    items, caught = until_error(node, RuntimeError)
    assert len(items) == 5
    assert isinstance(caught.value.__cause__, StopIteration)


@pytest.mark.parametrize(
    "build",
    [
        lambda stop: sn.source(type("D", (), {"__len__": lambda _: 3, "__getitem__": stop})()),
        lambda stop: indexed([1]).group_by(stop),
        lambda stop: indexed([1]).interleave(stop),
        lambda stop: indexed([1]).route(stop, {0: lambda node: node}),
        lambda stop: indexed([{"x": 1}]).batch(1).fields(x=[stop]),
        lambda stop: indexed([1]).aggregate(type("A", (), {"accumulate": stop, "flush": stop})()),
        lambda stop: sn.merge(indexed([1]), rule=stop),
        lambda stop: sn.source(stop),
    ],
)
def test_stop_iteration_is_an_error_in_every_kind_of_user_code(build):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(build(lambda *_: next(iter(()))))


def test_a_failed_graph_does_not_pretend_to_have_ended():
    node = indexed([1, 5, 6]).map(plain.fail_on_fives)
    items = iter(node)
    assert next(items) == 1
    for _ in range(3):
        with pytest.raises(ValueError, match="bad item 5"):
            next(items)
    tolerant = indexed([1, 5, 6]).map(plain.fail_on_fives, on_error="skip")
    tolerant.load_state_dict(node.state_dict())
    assert list(tolerant) == [6]


@everywhere
def test_a_failed_read_belongs_to_the_source(options):
    node = sn.source(plain.Squares(9, bad=[3])).map(plain.double, on_error="skip", **options)
    items, caught = until_error(node, OSError)
    assert items == [0, 2, 8]
    assert "reading index 3" in notes(caught)
    assert list(sn.source(range(4)).map(plain.Squares(4, bad=[1]), on_error="skip")) == [0, 4, 9]


@everywhere
def test_skipped_items_are_listed_and_logged(options, caplog):
    with (
        indexed(range(1, 21)).map(plain.fail_on_fives, on_error="skip", **options).batch(8) as node
    ):
        assert list(node) == [GOOD[:8], GOOD[8:]]
    assert [(f.item, f.position) for f in node.failures()] == [
        (str(x), x - 1) for x in (5, 10, 15, 20)
    ]
    first, last = caplog.messages
    assert "bad item 5" in first
    assert "failed on 4 items in epoch 0" in last


@pytest.mark.parametrize("workers", [0, 2])
def test_listed_failures_keep_no_items_alive(workers):
    alive = weakref.WeakSet()

    class Item:
        def __init__(self, x):
            alive.add(self)
            try:
                plain.fail_on_fives(x)
            except ValueError as error:
                raise OSError from error

    with indexed(range(200)).map(Item, on_error="skip", workers=workers) as node:
        assert sum(1 for _ in node) == 160
    gc.collect()
    assert (len(node.failures()), len(alive)) == (40, 0)
    assert "in __init__" in "".join(traceback.format_exception(node.failures()[0].error))


def test_only_the_named_errors_of_the_named_stage_are_tolerated():
    node = indexed([1, 5])
    until_error(node.map(plain.fail_on_fives, on_error="skip", catch=OSError), ValueError)
    until_error(node.map(abs, on_error="skip").map(plain.fail_on_fives), ValueError)


@both_sources
@pytest.mark.parametrize("workers", [0, 3])
def test_a_count_allows_that_many_each_epoch(source, workers):
    def build(budget):
        options = {"on_error": "skip", "max_failures": budget, "workers": workers}
        return source(range(1, 21)).map(plain.fail_on_fives, **options)

    assert check(build(4)) == [GOOD, GOOD]
    items, caught = until_error(build(2), sn.PipelineFailure)
    assert items == GOOD[:12]
    assert [str(error) for error in caught.value.exceptions] == [
        f"bad item {x}" for x in (5, 10, 15)
    ]
    node, resumed = build(2), build(2)
    pull(node, 9)
    resumed.load_state_dict(node.state_dict())
    assert until_error(resumed, sn.PipelineFailure)[0] == GOOD[9:12]


def test_a_share_is_judged_after_100_items_and_at_the_end():
    def build(items):
        return indexed(items).map(
            plain.fail_on_fives, on_error="skip", max_failures=Fraction(1, 10)
        )

    assert len(list(build([5] * 10 + [1] * 200))) == 200
    assert len(until_error(build([5] * 11 + [1] * 200), sn.PipelineFailure)[0]) == 88
    assert until_error(build([5, 1, 1]), sn.PipelineFailure)[0] == [1, 1]


@pytest.mark.parametrize("items", [[5, 5], itertools.repeat(5)], ids=["finite", "endless"])
def test_a_stage_that_fails_on_everything_raises(items):
    with pytest.raises(sn.PipelineFailure, match="all of them"):
        list(sn.source(items).map(plain.fail_on_fives, on_error="skip"))


def test_replace_keeps_lengths_and_positions():
    node = (
        indexed(range(1, 21)).map(abs).map(plain.fail_on_fives, on_error="replace", max_failures=4)
    )
    for items in sn.testing.check_node(node, workers=(0, 2)):
        assert [x for place, x in enumerate(items, 1) if place % 5] == GOOD
        assert len(items) == 20
        assert set(items) == set(GOOD)
    with pytest.raises(sn.PipelineFailure, match="10 replacements"):
        list(indexed([5, 10]).map(plain.fail_on_fives, on_error="replace"))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_generator_that_fails_keeps_its_earlier_outputs(workers):
    def outputs(x):
        yield x
        yield plain.fail_on_fives(x)

    node = indexed([4, 5, 6])
    assert until_error(node.flat_map(outputs, workers=workers), ValueError)[0] == [4, 4, 5]
    assert check(node.flat_map(outputs, workers=workers, on_error="skip"))[0] == [4, 4, 5, 6, 6]


def test_a_budget_inside_a_route_is_saved():
    def build():
        fragile = {"on_error": "skip", "max_failures": 2}
        branches = {True: lambda node: node.map(plain.fail_on_fives, **fragile)}
        return indexed(range(1, 21)).route(bool, branches)

    node, resumed = build(), build()
    pull(node, 10)
    resumed.load_state_dict(node.state_dict())
    assert until_error(resumed, sn.PipelineFailure)[0] == GOOD[10:12]


def test_failures_in_the_next_epoch_count_only_on_delivery(caplog):
    calls = []

    def fragile(x):
        calls.append(x)
        return 1 // (len(calls) != 3)

    node = indexed(range(2)).map(fragile, on_error="skip").prefetch(4)
    assert list(node) == [1, 1]
    eventually(lambda: len(calls) == 4)
    assert (node.failures(), caplog.messages) == ([], [])
    assert list(node) == [1]
    assert [failure.epoch for failure in node.failures()] == [1]


@pytest.mark.parametrize("kind", ["inline", "thread", "process", "async", "executor"])
def test_a_timeout_frees_the_worker(kind):
    release = threading.Event()

    async def wait_async(x):
        await asyncio.sleep(600 * (x == 1))
        return x

    def wait(x):
        return x if x != 1 else release.wait(600)

    function = {"async": wait_async, "process": lambda x: time.sleep(600 * (x == 1)) or x}.get(
        kind, wait
    )
    with sn.PriorityExecutor(1) as pool:
        backend = {"process": "process", "executor": pool}.get(kind, "thread")
        options = {"workers": int(kind != "inline"), "backend": backend, "timeout": 0.5}
        with indexed(range(4)).map(function, on_error="skip", **options) as node:
            assert list(node) == [0, 2, 3]
            (failure,) = node.failures()
            assert (type(failure.error), failure.item) == (TimeoutError, "1")
            release.set()


@pytest.mark.parametrize(
    ("die", "text"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"signal 9 \(SIGKILL\)"),
        (lambda: os._exit(3), "exit code 3"),
    ],
)
def test_a_dead_worker_is_an_error_that_names_the_item(die, text):
    options = {"workers": 2, "backend": "process", "on_error": "skip", "name": "risky"}
    node = indexed(range(5000)).map(lambda x: die() if x == 3210 else x, **options)
    _, caught = until_error(node, RuntimeError)
    assert caught.match(text)
    assert "stage 'risky', at position 3210, on 3210" in notes(caught)


def test_a_dead_prefetch_process_is_an_error_and_the_graph_can_resume(tmp_path):
    def die_once(x):
        if x == 50 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(7)
        return x

    with indexed(range(99)).map(die_once).prefetch(backend="process") as node:
        items = []
        with pytest.raises(RuntimeError, match="exit code 7"):
            items.extend(node)
        node.load_state_dict(node.state_dict())
        assert items + list(node) == list(range(99))


@everywhere
def test_system_exit_in_a_worker_reaches_the_consumer(options):
    node = indexed([3]).map(lambda code: exec("raise SystemExit(code)"), on_error="skip", **options)
    assert until_error(node, SystemExit)[1].value.code == 3


def test_an_error_in_a_stream_follows_the_items_before_it():
    def broken():
        yield from range(50)
        raise OSError("disk gone")

    items, caught = until_error(sn.source(broken).map(abs, workers=2).prefetch(), OSError)
    assert items == list(range(50))
    assert "source(broken)" in notes(caught)


def test_an_error_beyond_take_is_never_seen():
    assert list(stream(range(1, 9)).map(plain.fail_on_fives, workers=3).take(4)) == GOOD[:4]


@pytest.mark.parametrize("then", [lambda n: n.take(8), lambda n: n.enumerate(), sn.concat])
def test_adding_skip_is_refused_where_it_changes_the_cursor(then):
    strict, tolerant = (then(indexed(range(9)).map(abs, on_error=on)) for on in ("raise", "skip"))
    next(strict)
    with pytest.raises(sn.StateMismatch, match="stream=True"):
        tolerant.load_state_dict(strict.state_dict())


def test_collating_single_samples_points_to_batch():
    with pytest.raises(KeyError) as caught:
        next(sn.source([{"x": 1}]).collate())
    assert any(".batch(size)" in note for note in caught.value.__notes__)
