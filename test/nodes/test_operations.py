"""Each operation gives what a plain list gives, and passes `check_node`."""

import asyncio
import itertools
from collections import Counter, namedtuple
from types import SimpleNamespace

import numpy as np
import plain
import pytest
import torch
from graphs import both_sources, check, indexed, pull, stream

import spdl_nodes as sn

ITEMS = list(range(11))


async def double_later(x):
    await asyncio.sleep(x % 3 / 1000)
    return 2 * x


async def copies_later(x):
    for value in plain.copies(x):
        await asyncio.sleep(0)
        yield value


def by_parity(items):
    return [[x for x in items if x % 2 == rest] for rest in (0, 1)]


CASES = {
    "map": (lambda n: n.map(plain.double), [2 * x for x in ITEMS]),
    "map table": (lambda n: n.map("abcdefghijk"), list("abcdefghijk")),
    "map async": (lambda n: n.map(double_later, workers=4), [2 * x for x in ITEMS]),
    "map None": (lambda n: n.map(lambda x: None).prefetch(), [None] * 11),
    "map batches": (lambda n: n.batch(4).map(sum), [6, 22, 27]),
    "filter": (lambda n: n.filter(plain.is_odd), [1, 3, 5, 7, 9]),
    "filter all": (lambda n: n.filter(lambda x: False), []),
    "flat_map": (lambda n: n.flat_map(plain.copies), [y for x in ITEMS for y in plain.copies(x)]),
    "flat_map async": (
        lambda n: n.flat_map(copies_later, workers=3),
        [y for x in ITEMS for y in plain.copies(x)],
    ),
    "take": (lambda n: n.take(4), ITEMS[:4]),
    "take 0": (lambda n: n.take(0), []),
    "take more": (lambda n: n.take(40), ITEMS),
    "skip": (lambda n: n.skip(4), ITEMS[4:]),
    "skip more": (lambda n: n.skip(40), []),
    "repeat": (lambda n: n.repeat(2), ITEMS * 2),
    "repeat for ever": (lambda n: n.repeat().take(25), (ITEMS * 3)[:25]),
    "repeat_each": (lambda n: n.take(3).repeat_each(3), [0, 0, 0, 1, 1, 1, 2, 2, 2]),
    "enumerate": (lambda n: n.skip(8).enumerate(), [(0, 8), (1, 9), (2, 10)]),
    "batch": (lambda n: n.batch(4), [ITEMS[:4], ITEMS[4:8], ITEMS[8:]]),
    "batch drop": (lambda n: n.batch(4, drop_last=True), [ITEMS[:4], ITEMS[4:8]]),
    "batch by": (lambda n: n.batch(4, by=plain.is_odd), [[0, 2, 4, 6], [1, 3, 5, 7], [8, 10], [9]]),
    "batch by, drop": (lambda n: n.batch(4, True, plain.is_odd), [[0, 2, 4, 6], [1, 3, 5, 7]]),
    "unbatch": (lambda n: n.batch(4).unbatch(), ITEMS),
    "group_by": (lambda n: n.group_by(plain.is_odd), by_parity(ITEMS)),
    "group_by neighbours": (
        lambda n: n.group_by(lambda x: x // 4 % 2, buffer=1),
        [ITEMS[:4], ITEMS[4:8], ITEMS[8:]],
    ),
    "aggregate": (lambda n: n.aggregate(plain.Totals(12)), [ITEMS[:6], [6, 7], [8, 9], [10]]),
    "aggregate, never empty": (
        lambda n: n.aggregate(plain.NeverOver(15)),
        [ITEMS[:6], [6, 7], [8], [9], [10]],
    ),
    "interleave": (
        lambda n: n.take(8).interleave(plain.copies, cycle=2),
        [20, 10, 21, 30, 50, 31, 60, 32, 61, 70, 71, 72],
    ),
    "shard": (lambda n: n.shard(1, 3, tail="exact"), ITEMS[1::3]),
    "shard drop": (lambda n: n.shard(1, 3, tail="drop"), [1, 4, 7]),
    "prefetch": (lambda n: n.prefetch(3), ITEMS),
    "prefetch twice": (lambda n: n.prefetch(1).take(9).prefetch(2), ITEMS[:9]),
    "cache": (lambda n: n.map(plain.double).cache(), [2 * x for x in ITEMS]),
    "to_device": (lambda n: n.to_device("cpu"), ITEMS),
}


@both_sources
@pytest.mark.parametrize("name", CASES)
def test_operation(source, name):
    build, expected = CASES[name]
    assert check(build(source(ITEMS))) == [expected, expected]


def test_transforms_pass_on_every_backend():
    node = sn.source(plain.Squares(9)).shuffle().random_map(plain.draw).map(lambda pair: pair[1])
    first, second = sn.testing.check_node(node.filter(plain.is_odd).flat_map(plain.copies))
    assert first and first != second


@both_sources
def test_epoch_length_goes_on_across_epochs(source):
    node = source(range(5)).epoch_length(3)
    assert check(node) == [[0, 1, 2], [3, 4, 0]]
    pull(node, 1)
    assert list(node) == [3, 4, 0]
    node.set_epoch(4)
    assert list(node) == [2, 3, 4]
    for _ in range(2):
        node.set_epoch(0)
        assert list(node) == [0, 1, 2]


def test_epoch_length_of_a_stream_reads_each_item_once():
    calls = []
    node = sn.source(itertools.count()).map(lambda x: calls.append(x) or x).epoch_length(10)
    assert [list(node) for _ in range(3)] == [list(range(n, n + 10)) for n in (0, 10, 20)]
    assert len(calls) == len(set(calls))


@pytest.mark.parametrize(
    "node", [indexed(range(30)).shuffle(), stream(range(30)).shuffle(buffer=8)]
)
def test_each_pass_is_shuffled_anew(node):
    for repeated in (node.repeat(2), node.epoch_length(60)):
        items = check(repeated)[0]
        assert sorted(items[:30]) == sorted(items[30:]) == list(range(30))
        assert items[:30] != items[30:]


@both_sources
def test_copies_draw_alike_before_repeat_each_and_apart_after(source):
    before = list(source([0]).random_map(plain.draw).repeat_each(5))
    after = list(source([0]).repeat_each(5).random_map(plain.draw))
    assert (len(set(before)), len(set(after))) == (1, 5)


def test_select():
    node = indexed("abcdef")
    assert check(node.select([4, 0, 0, -1]))[0] == list("eaaf")
    assert list(node.select(range(5, 0, -2))) == list("fdb")
    assert list(node.select(torch.tensor([1]))) == ["b"]
    assert list(node.select([])) == []
    with pytest.raises(IndexError, match="index 6, but there are 6"):
        node.select([6])
    with pytest.raises(TypeError, match="flatnonzero"):
        node.select([True, False])


def test_sample_follows_its_weights():
    counts = Counter(indexed("abcd").sample(20_000, weights=[1, 0, 3, 6]))
    assert [round(counts[letter] / 2000) for letter in "abcd"] == [1, 0, 3, 6]
    first, second = check(indexed(range(9)).sample(12))
    assert first != second


def test_sample_without_replacement():
    node = indexed("abcd").sample(3, weights=[1, 0, 3, 6], replacement=False)
    assert all(sorted(epoch) == list("acd") for epoch in check(node))
    firsts = Counter(list(node.repeat(2000))[::3])
    assert [round(firsts[letter] / 200) for letter in "acd"] == [1, 3, 6]
    assert sorted(indexed("abcd").sample(4, replacement=False)) == list("abcd")
    with pytest.raises(ValueError, match="cannot draw 4 items from 3"):
        indexed("abcd").sample(4, weights=[1, 0, 1, 1], replacement=False)


@pytest.mark.parametrize("source", [indexed, lambda items: indexed(items).filter(lambda _: True)])
def test_split_parts_never_share_an_item(source):
    parts = [check(part) for part in source(range(40)).split([0.7, 0.2, 0.1], seed=3)]
    assert all(first == second for first, second in parts)
    assert sorted(x for first, _ in parts for x in first) == list(range(40))
    assert source is not indexed or [len(first) for first, _ in parts] == [28, 8, 4]


@pytest.mark.parametrize("then", [lambda n: n.split([0.5, 0.5]), lambda n: n.cache()])
def test_split_and_cache_refuse_what_changes_with_the_epoch(then):
    for node in (indexed(ITEMS).shuffle().map(str), indexed(ITEMS).random_map(plain.draw)):
        with pytest.raises(ValueError, match="changes with the epoch"):
            then(node)


def test_split_refuses_what_could_leak():
    for node in (
        indexed(ITEMS).repeat(2),
        indexed(ITEMS).repeat_each(2),
        indexed(ITEMS).shard(0, 2),
    ):
        with pytest.raises(ValueError, match="can give an item twice"):
            node.split([0.5, 0.5])
    for node in (stream(ITEMS), indexed(ITEMS).interleave(range)):
        with pytest.raises(TypeError, match="hash of each item"):
            node.split([0.5, 0.5])


def test_key_changes_one_field_of_a_copy():
    Pair = namedtuple("Pair", "x y")
    samples = [{"x": 1, "y": 2}, {"x": 2, "y": 3}]
    node = sn.source(samples)
    assert list(node.map(plain.double, key="x")) == [{"x": 2, "y": 2}, {"x": 4, "y": 3}]
    assert list(node.filter(plain.is_odd, key="y")) == [{"x": 2, "y": 3}]
    assert [s["x"] for s in node.flat_map(range, key="x")] == [0, 0, 1]
    assert next(sn.source([Pair(1, 2)]).map(str, key=1)).y == "2"
    assert samples == [{"x": 1, "y": 2}, {"x": 2, "y": 3}]


def test_collate_matches_the_data_loader():
    samples = [{"x": np.full(2, i, np.float32), "y": i} for i in range(7)]
    ours = check(sn.source(samples).batch(3).collate())[0]
    torch.testing.assert_close(ours, list(torch.utils.data.DataLoader(samples, batch_size=3)))
    rows = list(sn.source(samples).batch(3).collate().unbatch())
    assert [int(row["y"]) for row in rows] == list(range(7))


def test_tensors_group_by_value():
    groups = sn.source(torch.tensor([1, 2, 1])).group_by(lambda x: x)
    assert [len(group) for group in groups] == [2, 1]


def test_flat_map_reads_an_inline_generator_as_needed():
    assert pull(indexed([3]).flat_map(itertools.count), 3) == [3, 4, 5]


def test_interleave_runs_graphs_with_their_own_draws():
    def part(start):
        return sn.source(range(start, start + 8)).shuffle().map(plain.jitter, workers=2)

    items = check(indexed([0, 100, 200]).interleave(part))[0]
    assert sorted(items) == [start + x for start in (0, 100, 200) for x in range(8)]
    assert [x for x in items if x < 100] != [x - 200 for x in items if x >= 200]


@pytest.mark.parametrize(
    "tail",
    [
        lambda n: n,
        lambda n: n.batch(3),
        lambda n: n.flat_map(lambda x: [x, -x], workers=2, ordered=False),
        lambda n: n.map(plain.jitter, workers=2, ordered=False),
        lambda n: n.shuffle(buffer=4).prefetch(),
    ],
)
@both_sources
def test_unordered_loses_and_repeats_nothing(source, tail):
    node = source(range(1, 16)).map(plain.jitter, workers=3, ordered=False)
    items = np.abs(np.hstack(check(tail(node))[0]))
    assert set(items.tolist()) == set(range(1, 16))


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: indexed(ITEMS).batch(0), ValueError, "size must be at least 1, got 0"),
        (lambda: indexed(ITEMS).take(1.5), TypeError, "whole number"),
        (lambda: indexed(ITEMS).map(3), TypeError, "map takes a function"),
        (lambda: indexed(ITEMS).map(str, worker=2), TypeError, "unknown option 'worker'"),
        (lambda: indexed(ITEMS).map(str, workers=-1), ValueError, "workers must be at least 0"),
        (lambda: indexed(ITEMS).map(str, backend="gpu"), ValueError, "'thread', 'process'"),
        (lambda: indexed(ITEMS).map(str, max_failures=0.1), TypeError, "Fraction"),
        (lambda: stream(ITEMS).shuffle(), TypeError, "pass buffer="),
        (lambda: stream(ITEMS).select([0]), TypeError, "needs an indexed input"),
        (lambda: stream(ITEMS).map(str, on_error="replace"), TypeError, "indexed input"),
        (lambda: indexed(ITEMS).shard(0, 2).shard(0, 2), ValueError, "sharded already"),
        (lambda: indexed(ITEMS).shard(2, 2), ValueError, "below world_size"),
        (lambda: indexed([]).repeat(), ValueError, "empty"),
        (lambda: list(stream([]).repeat()), ValueError, "empty"),
        (lambda: indexed(ITEMS).split([0.5, 0.4]), ValueError, "add up to 1"),
        (lambda: indexed(ITEMS).split(0.8), TypeError, "each part's share"),
        (lambda: sn.concat([indexed(ITEMS)]), TypeError, "unpack it"),
        (lambda: list(indexed(ITEMS).filter(lambda x: double_later(x))), TypeError, "async def"),
        (lambda: list(indexed(ITEMS).map(lambda x: double_later(x))), TypeError, "async def"),
        (lambda: sn.source(3), TypeError, "source takes"),
        (lambda: sn.concat([1]), TypeError, "wrap it in sn.source"),
        (lambda: len(indexed(ITEMS).filter(bool)), TypeError, "depends on the data"),
        (lambda: len(indexed(ITEMS).repeat().batch(2)), TypeError, "never ends"),
    ],
)
def test_mistakes_are_explained(build, error, text):
    with pytest.raises(error, match=text):
        build()


def test_an_aggregators_methods_may_be_attributes():
    aggregator = SimpleNamespace(accumulate=str, flush=lambda: "end")
    assert list(indexed([1]).aggregate(aggregator)) == ["1", "end"]
