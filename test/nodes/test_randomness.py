"""Shuffles and random draws."""

import itertools
import random
from collections import Counter

import numpy as np
import plain
import pytest
import torch
from graphs import check, indexed, pull, stream

import spdl_nodes as sn


def permutations(length, count):
    return np.array(list(sn.source(range(length)).shuffle().repeat(count))).reshape(count, length)


def assert_uniform(counts):
    """Pearson's statistic lies within five standard deviations of its mean."""
    counts = np.asarray(counts, float).ravel()
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(statistic - (len(counts) - 1)) < 5 * (2 * len(counts)) ** 0.5


@pytest.mark.parametrize("length", [0, 1, 2, 255, 256, 257, 290, 4097, 10_000])
def test_a_shuffle_gives_each_item_once(length):
    assert sorted(sn.source(range(length)).shuffle()) == list(range(length))


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_all_orders_of_a_few_items_are_equally_likely(length):
    node = sn.source(range(length)).shuffle()
    counts = Counter(tuple(node) for _ in range(1500))
    assert_uniform([counts[order] for order in itertools.permutations(range(length))])


@pytest.mark.parametrize("length", [7, 257, 290, 600])
def test_places_and_neighbours_are_uniform(length):
    orders = permutations(length, 2000)
    for place in (0, length // 2, length - 1):
        assert_uniform(np.bincount(orders[:, place], minlength=length))
    for distance in (1, 17 % length):
        gaps = (orders[:, distance:] - orders[:, :-distance]) % length
        assert_uniform(np.bincount(gaps.ravel(), minlength=length)[1:])


def test_the_uniformity_test_fails_on_a_poor_shuffle():
    with pytest.raises(AssertionError):
        assert_uniform(np.bincount([x * x % 257 for x in range(2000)], minlength=257))


def test_class_sorted_data_gives_mixed_batches():
    batches = sn.source(range(100_000)).shuffle().map(lambda x: x // 1000).batch(64)
    expected = 100 * (1 - 0.99**64)
    assert np.mean([len(set(b)) for b in pull(batches, 200)]) == pytest.approx(expected, abs=1)


def test_seed_and_epoch_are_not_interchangeable():
    later = indexed(range(50)).shuffle(seed=0)
    later.set_epoch(1)
    assert list(later) != list(indexed(range(50)).shuffle(seed=1))


def test_a_stream_is_shuffled_within_blocks():
    items = check(stream(range(25)).shuffle(buffer=10))[0]
    assert items != sorted(items)
    assert [sorted(items[n : n + 10]) for n in (0, 10, 20)] == list(indexed(range(25)).batch(10))


def test_draws_differ_by_item_epoch_stage_and_seed():
    def draws(seed):
        node = indexed([0] * 20).random_map(plain.draw, seed).random_map(plain.draw, seed)
        return [d for epoch in check(node) for (_, first), second in epoch for d in (first, second)]

    assert len({*draws(0), *draws(1)}) == 160


def test_one_salt_gives_two_stages_the_same_draws():
    node = indexed([0] * 5).random_map(plain.draw, salt="a").random_map(plain.draw, salt="a")
    assert all(first == second for (_, first), second in node)


def test_an_items_draw_does_not_depend_on_filters_or_batches():
    whole = dict(indexed(range(20)).random_map(plain.draw))
    later = indexed(range(20)).filter(plain.is_odd).batch(3).unbatch().random_map(plain.draw)
    assert dict(later) == {x: whole[x] for x in range(1, 20, 2)}


def test_seeded_makes_torchs_draws_repeatable_on_every_backend():
    def noisy(x):
        dropped = torch.nn.functional.dropout(torch.ones(32))
        parts = [torch.rand(1), torch.empty(1).uniform_(), torch.randn_like(dropped), dropped]
        return torch.cat([*parts, torch.randperm(5), torch.distributions.Beta(1, 2).sample([1])])

    before = torch.get_rng_state()
    node = indexed(range(6)).random_map(sn.seeded(noisy))
    first, second = sn.testing.check_node(node, workers=(0, 2))
    assert len({float(draw) for row in first + second for draw in row[:3]}) == 36
    assert torch.equal(torch.get_rng_state(), before)


def test_global_generators_are_seeded_for_each_item_in_processes():
    def draws(workers):
        node = indexed(range(10)).map(
            lambda _: (random.random(), np.random.rand()), workers=workers, backend="process"
        )
        with node:
            return [draw for _ in range(2) for pair in node for draw in pair]

    assert draws(1) == draws(3)
    assert len(set(draws(2))) == 40
