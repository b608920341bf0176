"""`bucket`, and `merge` by size."""

import json
import random
from bisect import bisect_left
from collections import Counter

import numpy as np
import pytest
import torch
from graphs import both_sources, check, indexed, notes, pull
from text_samples import Counting, documents

import spdl_nodes as sn
from spdl_nodes.nodes.auto_shard import has_equal_lengths, sharded


def squares(lengths):
    return sum(length**2 for length in lengths)


def members(batches):
    return [item for batch in batches for item in batch]


LIMITS = [
    {"max_tokens": 20},
    {"batch_size": 3},
    {"cost": squares, "max_cost": 120},
    {"max_tokens": 24, "batch_size": 4, "cost": sum, "max_cost": 18},
]


@pytest.mark.parametrize("boundaries", [None, [2, 6]], ids=["sorted", "boundaries"])
@pytest.mark.parametrize("seed", range(4))
def test_limits_hold_and_each_item_comes_once_at_any_resume_point(boundaries, seed):
    rng, limits = random.Random(seed), LIMITS[seed % 4]
    data = documents(rng.choices(range(11), k=24))
    buffer = rng.choice([1, 4, 9, 100])
    node = indexed(data).shuffle(seed).bucket(len, boundaries=boundaries, buffer=buffer, **limits)
    for batches in check(node):
        assert sorted(members(batches)) == sorted(data)
        for lengths in ([len(item) for item in batch] for batch in batches):
            assert len(lengths) * max(lengths) <= limits.get("max_tokens", np.inf)
            assert len(lengths) <= limits.get("batch_size", np.inf)
            assert limits.get("cost", sum)(lengths) <= limits.get("max_cost", np.inf)
            assert len({bisect_left(boundaries or [], length) for length in lengths}) == 1


def test_a_boundary_is_the_longest_length_of_its_bucket():
    node = indexed(["aa", "bbb", "c", "ddddd", "eeee", "f"])
    assert list(node.bucket(len, boundaries=[2, 4])) == [
        ["aa", "c", "f"],
        ["bbb", "eeee"],
        ["ddddd"],
    ]
    assert next(node.bucket(len, boundaries=np.array([2, 4]), batch_size=2)) == ["aa", "c"]


def test_sorting_leaves_little_padding_and_no_trend_in_length():
    lengths = np.random.default_rng(0).lognormal(5, 0.7, 3000).astype(int).tolist()
    batches = list(indexed(lengths).bucket(int, max_tokens=4096))
    assert sum(lengths) / sum(len(batch) * max(batch) for batch in batches) > 0.92
    assert sum(lengths) / (4096 * len(batches)) > 0.8
    rising = np.diff([max(batch) for batch in batches]) > 0
    assert 0.3 < rising.mean() < 0.7
    sizes = Counter(map(len, indexed(lengths).bucket(int, batch_size=64)))
    assert sizes == {64: 46, 56: 1}


@pytest.mark.parametrize("boundaries", [None, [5]], ids=["sorted", "boundaries"])
def test_a_rare_length_does_not_make_a_resume_read_far_back(boundaries):
    data = Counting([9] + [1] * 2000)
    node = sn.source(data).bucket(int, 10, boundaries, buffer=30)
    pull(node, 150)
    state, data.reads = node.state_dict(), 0
    assert len(json.dumps(state)) < 350
    node.load_state_dict(state)
    next(node)
    assert data.reads < 70


@pytest.mark.parametrize("value", [1.5, np.float32(1.5), torch.tensor(2), [0, 0], np.zeros((2, 9))])
def test_a_field_gives_the_length(value):
    assert list(map(len, indexed([{"x": value}] * 3).bucket("x", max_tokens=4))) == [2, 1]


def test_an_item_over_the_budget_is_an_error_or_alone():
    node = indexed(["a", "long", "b"])
    with pytest.raises(ValueError, match="length 4 exceeds max_tokens=3") as caught:
        list(node.bucket(len, 3))
    assert "position 1, on 'long'" in notes(caught)
    for boundaries in (None, [2]):
        assert sorted(node.bucket(len, 3, boundaries, too_long="alone")) == [["a", "b"], ["long"]]


@pytest.mark.parametrize(
    ("length", "options", "text"),
    [
        (len, {}, "needs max_tokens"),
        (len, {"max_tokens": 0}, "above 0"),
        (len, {"boundaries": [4, 2]}, "rising"),
        (len, {"boundaries": 4}, "list of numbers"),
        (len, {"cost": sum}, "go together"),
        (None, {"max_tokens": 4}, "function or the name"),
        ("x", {"max_tokens": 4}, "is text"),
        (str, {"max_tokens": 4}, "must give a number"),
        (lambda _: float("nan"), {"max_tokens": 4}, "finite"),
    ],
)
def test_mistakes_are_explained(length, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        list(indexed([{"x": "12"}]).bucket(length, **options))


@pytest.mark.parametrize("tail", ["pad", "drop"])
def test_buckets_of_metadata_are_dealt_evenly_and_each_rank_loads_only_its_own(tail):
    rng = random.Random(0)
    metadata = [{"id": number, "seconds": rng.uniform(1, 9)} for number in range(40)]
    batches = indexed(metadata).shuffle().bucket("seconds", max_tokens=20, buffer=16)
    whole, ranks, loaded = list(batches.map(lambda batch: [each["id"] for each in batch])), [], []
    assert len(whole) % 3

    def load(batch):
        loaded.append([each["id"] for each in batch])
        return loaded[-1]

    for rank in range(3):
        node = batches.shard(rank, 3, tail=tail).map(load)
        assert has_equal_lengths(node)
        ranks.append(list(node))
    assert loaded == members(ranks) and len(set(map(len, ranks))) == 1
    steps = members(zip(*ranks, strict=True))
    assert steps[: len(whole)] == whole[: len(steps)] and abs(len(steps) - len(whole)) < 3
    check(batches.shard(1, 3, tail=tail).unbatch().batch(4))


def test_a_trainer_shards_after_buckets_of_metadata_but_before_costly_work():
    def kinds(node):
        return [each._kind for each in sharded(node, rank=0, world_size=2)._walk()][1:]

    assert kinds(indexed(["a"]).bucket(len, 4).map(len)) == ["bucket", "shard", "map"]
    assert kinds(indexed(["a"]).map(str).bucket(len, 4)) == ["shard", "map", "bucket"]


@pytest.mark.parametrize("boundaries", [None, [3]], ids=["sorted", "boundaries"])
def test_another_world_size_loses_no_item(boundaries):
    def graph(rank, world_size):
        node = indexed(range(48)).shard(rank, world_size)
        return node.bucket(lambda x: x % 7, boundaries=boundaries, batch_size=2, buffer=8)

    old = [graph(rank, 2) for rank in range(2)]
    seen = members(members(pull(node, 6) for node in old))
    for rank in range(3):
        node = graph(rank, 3)
        report = node.load_state_dict([each.state_dict() for each in old], strict=False)
        seen += members(node)
    assert set(seen) == set(range(48))
    assert len(seen) - 48 == report.repeated * (1 if boundaries else 2)


def mix(weights):
    long, short = indexed(["a" * 50, "a" * 30]).repeat(), indexed(["b", "bbb"]).repeat()
    return sn.merge(long, short, weights=weights, by=len)


def test_a_mix_by_size_holds_its_proportions_from_the_start():
    given = Counter()
    for item in mix([3, 1]).take(500):
        given.update(item)
        assert abs(given["a"] - 3 * given["b"]) <= 50  # One item.
    assert given["a"] > 2000


def test_a_mix_by_size_goes_on_under_new_weights():
    old, new = mix([3, 1]), mix([1, 1])
    pull(old, 300)
    with pytest.raises(sn.StateMismatch, match="strict=False"):
        new.load_state_dict(old.state_dict())
    assert new.load_state_dict(old.state_dict(), strict=False).repeated == 0
    given = Counter("".join(pull(new, 200)))
    assert abs(given["a"] - given["b"]) <= 50


@both_sources
@pytest.mark.parametrize("stop", ["all", "first", "cycle"])
def test_a_mix_by_size_resumes_anywhere(source, stop):
    data = [{"tokens": each} for each in documents([5, 0, 9, 2, 7, 1, 1, 3, 2, 1, 4])]
    inputs = source(data[:4]).shuffle(buffer=3), source(data[4:]), source([])
    inputs = inputs[: 2 if stop == "first" else 3]
    node = sn.merge(*inputs, weights=[5, 1, 1][: len(inputs)], by="tokens", stop=stop)
    counts = Counter(str(item) for item in check(node)[0])
    assert (len(counts) == len(data)) == (stop != "first")
    assert (max(counts.values()) > 1) == (stop == "cycle")
    check(node.pack(6, eos=1).take(6))


def test_an_input_without_size_cannot_starve_a_cycling_mix():
    with pytest.raises(ValueError, match="size 0"):
        pull(sn.merge(indexed([""]), indexed(["a", "b"]), by=len, stop="cycle"), 20)
