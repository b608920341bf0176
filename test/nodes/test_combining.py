"""Operations with several inputs or branches."""

import itertools
import threading
from collections import Counter

import numpy as np
import plain
import pytest
from graphs import both_sources, check, eventually, indexed, notes, pull, stream

import spdl_nodes as sn


@both_sources
@pytest.mark.parametrize(
    ("first", "second", "stop", "expected"),
    [
        ("ab", "wxyz", "all", "awbxyz"),
        ("ab", "wxyz", "first", "awbx"),
        ("abcd", "wx", "first", "awbxc"),
        ("ab", "wxyz", "cycle", "awbxaybza"),
        ("abcd", "wx", "cycle", "awbxcwdx"),
        ("", "wx", "all", "wx"),
        ("", "wx", "first", ""),
        ("", "wx", "cycle", "wx"),
    ],
)
def test_merge_takes_turns(source, first, second, stop, expected):
    assert "".join(check(sn.merge(source(first), source(second), stop=stop))[0]) == expected


@pytest.mark.parametrize("seed", range(12))
def test_weighted_merge_by_arithmetic_equals_the_merge_of_streams(seed):
    rng = np.random.default_rng(seed)
    parts = [range(1000 * n, 1000 * n + rng.integers(400)) for n in range(rng.integers(1, 12))]
    weights, stop = rng.random(len(parts)) ** 3 + 0.01, ["all", "first", "cycle"][seed % 3]

    def merged(make):
        return list(sn.merge(*map(make, parts), weights=weights, seed=seed, stop=stop))

    items = merged(indexed)
    assert items == merged(lambda part: indexed(part).batch(1).map(lambda batch: batch[0]))
    if stop == "all":
        assert items == merged(stream)
        assert [[x for x in items if x in part] for part in parts] == [list(p) for p in parts]


@both_sources
@pytest.mark.parametrize("stop", ["all", "first", "cycle"])
def test_weighted_merge_resumes(source, stop):
    first, second = check(sn.merge(source(range(9)), source("abcd"), weights=[3, 2], stop=stop))
    assert first != second


def test_weighted_merge_of_huge_inputs_seeks():
    parts = [sn.source(range(start, start + 10**9)).shuffle().repeat() for start in (0, 10**9)]
    items = pull(sn.merge(*parts, weights=[3, 1]).skip(10**11).shard(5, 7), 4000)
    assert len(set(items)) == 4000
    assert sum(x < 10**9 for x in items) == pytest.approx(3000, abs=100)


def test_a_weight_of_zero_leaves_a_node_out():
    assert list(sn.merge(indexed("ab"), indexed("xy"), weights=[0, 2])) == ["x", "y"]


def test_merge_by_a_rule():
    def least(heads, counts):
        return min(heads, key=heads.get)

    node = sn.merge(indexed([1, 4, 5]), stream([0, 2, 9]), sn.source(plain.Squares(3)), rule=least)
    assert check(node)[0] == [0, 0, 1, 1, 2, 4, 4, 5, 9]
    with pytest.raises(ValueError, match="chose 7"):
        list(sn.merge(indexed([1]), rule=lambda heads, counts: 7))


def test_a_merge_that_ends_early_ends_its_inputs():
    closed = threading.Event()

    def endless():
        try:
            yield from itertools.count()
        finally:
            closed.set()

    other = sn.source(endless).map(str, workers=2).prefetch()
    node = sn.merge(indexed("abc"), other, stop="first")
    assert list(node) == ["a", "0", "b", "1", "c", "2"]
    eventually(closed.is_set)


@both_sources
def test_concat_and_zip(source):
    assert check(sn.concat(source("ab"), source(""), indexed("cd")))[0] == list("abcd")
    assert check(sn.zip(source("abc"), indexed(range(9))))[0] == [("a", 0), ("b", 1), ("c", 2)]
    with pytest.raises(ValueError, match="one length"):
        list(sn.zip(source("abc"), indexed("ab"), strict=True))


def test_a_shuffle_after_concat_reads_each_item_once_in_the_workers():
    class Where(plain.Squares):
        def __getitem__(self, index):
            return super().__getitem__(index), threading.current_thread().name

    first, second = Where(9000), Where(5)
    node = sn.concat(sn.source(first), sn.source(second)).shuffle()
    threads = {thread for _, thread in node.map(lambda x: x, workers=2, name="use")}
    assert threads == {"spdl_nodes use"}
    assert (sorted(first.reads), sorted(second.reads)) == (list(range(9000)), list(range(5)))
    assert first.reads != sorted(first.reads)


def test_a_shuffle_after_zip_keeps_the_pairs():
    node = sn.zip(sn.source(plain.Squares(9)), indexed(range(12))).shuffle().repeat(2)
    assert Counter(check(node)[0]) == {(x * x, x): 2 for x in range(9)}


@both_sources
def test_join(source):
    left = [{"id": n} for n in range(10)]
    right = [(n, str(n)) for n in (2, 0, 77, 1, 5, 4, 3, 9, 8, 7, 6)]
    node = sn.join(source(left), source(right), key="id", right_key=0)
    assert check(node)[0] == [({"id": n}, (n, str(n))) for n in range(10)]


@pytest.mark.parametrize(
    ("right", "error", "text"),
    [
        ([1, 2], KeyError, "no item with key 0"),
        ([1, 2, 3, 4, 0], BufferError, "raise buffer="),
        ([1, 1, 0], ValueError, "key 1 twice"),
    ],
)
def test_join_never_guesses(right, error, text):
    with pytest.raises(error, match=text):
        list(sn.join(indexed([0]), indexed(right), key=abs, buffer=3))


@both_sources
def test_route_rejoins_in_input_order(source):
    branches = {
        0: lambda node: node.map(plain.jitter, workers=2, ordered=False),
        1: lambda node: node.flat_map(plain.copies, workers=1).filter(plain.is_odd),
        2: lambda node: node.route(plain.is_odd, {0: lambda n: n, 1: lambda n: n.flat_map(str)}),
    }

    def model(x):
        if x % 3 == 1:
            return [y for y in plain.copies(x) if y % 2]
        return list(str(x)) if x % 6 == 5 else [x]

    node = source(range(24)).route(lambda x: x % 3, branches)
    assert check(node)[0] == [y for x in range(24) for y in model(x)]


def test_route_serves_hits_from_a_cache_and_fetches_misses():
    store, fetched = {2: "two", 4: "four"}, []

    def fetch(x):
        fetched.append(x)
        return f"fetched {x}"

    by_size = {True: lambda n: n.map(fetch, workers=2), False: lambda n: n.map(fetch, workers=1)}
    branches = {
        True: lambda hit: hit.map(store),
        False: lambda miss: miss.route(lambda x: x > 2, by_size),
    }
    items = list(indexed(range(1, 5)).route(lambda x: x in store, branches))
    assert items == ["fetched 1", "two", "fetched 3", "four"]
    assert sorted(fetched) == [1, 3]


def test_a_rare_branch_does_not_read_far_ahead():
    counter = itertools.count()
    branches = {True: lambda n: n.map(str, workers=2), False: lambda n: n}
    assert pull(sn.source(counter).route(lambda x: x == 1, branches), 3) == [0, "1", 2]
    assert next(counter) < 200_000


def test_random_draws_differ_before_inside_and_after_a_route():
    def add(draws, rng):
        return (*draws, rng.random())

    inner = {0: lambda n: n.random_map(add).route(len, {2: lambda n: n.random_map(add)})}
    node = indexed([()] * 3).random_map(add).route(lambda _: 0, inner).random_map(add)
    assert len({draw for draws in check(node)[0] for draw in draws}) == 12


def test_route_mistakes():
    with pytest.raises(TypeError, match=r"holds batch\(2\)"):
        indexed([1]).route(bool, {True: lambda node: node.batch(2)})
    with pytest.raises(KeyError, match=r"the branches are \[1\]") as caught:
        list(indexed([1, 2]).route(abs, {1: lambda node: node}))
    assert "route(abs)" in notes(caught)


@both_sources
def test_forks_share_one_run_also_after_a_resume(source):
    calls = []

    def build():
        first, second = source(range(12)).map(lambda x: calls.append(x) or x).fork(2)
        return sn.zip(first.skip(3).prefetch(), second.map(str, workers=2))

    assert check(build())[0] == [(x + 3, str(x)) for x in range(9)]
    with build() as node:
        pull(node, 4)
    calls.clear()
    resumed = build()
    resumed.load_state_dict(node.state_dict())
    assert len(list(resumed)) == 5
    assert calls == list(range(4, 12))


def test_a_fork_that_falls_behind_raises():
    first, second = indexed(range(100)).fork(2, buffer=10)
    with pytest.raises(BufferError, match="buffer=10"):
        list(sn.concat(first, second))
    assert list(first) == list(second) == list(range(100))
    assert len(list(sn.merge(first.take(0), second))) == 100
