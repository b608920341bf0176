"""Habits from other libraries either work, or are told of."""

from collections import Counter, namedtuple

import numpy as np
import pytest
import torch
from graphs import check, indexed, pull
from torch.utils import data

import spdl_nodes as sn
from spdl_nodes import vision as V

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Pair = namedtuple("Pair", "x name")


@pytest.mark.parametrize(
    "reorder",
    [
        lambda node: node.shuffle().map(str),
        lambda node: node.sample(4),
        lambda node: sn.merge(node.take(2), node.skip(2), weights=[1, 1]),
    ],
)
def test_positions_mean_nothing_after_a_reordering(reorder):
    node = reorder(indexed("abcd"))
    with pytest.warns(UserWarning, match="weights fall on other items"):
        node.sample(6, [1, 0, 0, 0])
    for choose in (lambda: node.skip(1), lambda: node.select([0])):
        with pytest.warns(UserWarning, match=r"other items in each epoch.*split") as caught:
            choose()
        assert caught[0].filename == __file__


def test_a_random_map_moves_no_item():
    node = indexed("abcd").random_map(lambda item, rng: item)
    assert set(node.sample(6, [1, 0, 0, 0])) == {"a"} and list(node.skip(3)) == ["d"]


def test_a_dict_is_said_to_give_its_keys():
    with pytest.warns(UserWarning, match="only its keys"):
        assert list(sn.source({"x": [1], "y": [2]})) == ["x", "y"]


def test_a_polars_frame_gives_its_rows():
    import polars as pl

    frame = pl.DataFrame({"a": [1, None], "b": [[1.5], []]})
    assert list(sn.source(frame)) == frame.to_dicts()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda sampler: data.BatchSampler(sampler, 4, False),
        lambda sampler: data.DataLoader(range(8), 4, sampler=sampler),
        lambda sampler: data.DataLoader(
            range(8), batch_sampler=data.BatchSampler(sampler, 4, False)
        ),
    ],
)
def test_a_sampler_within_a_stream_hears_the_epoch(wrap):
    node = sn.source(wrap(data.DistributedSampler(range(8), 1, 0))).unbatch().map(int)
    reference = data.DistributedSampler(range(8), 1, 0)
    for epoch, given in enumerate(check(node)):
        reference.set_epoch(epoch)
        assert given == list(reference)


@pytest.mark.parametrize(
    "stream",
    [
        data.RandomSampler(range(8)),
        data.WeightedRandomSampler([1] * 8, 8),
        data.DataLoader(range(8), 2, shuffle=True),
    ],
)
def test_a_resume_over_a_random_sampler_is_said_to_be_inexact(stream):
    pull(node := sn.source(stream), 2)
    (again := sn.source(stream)).load_state_dict(node.state_dict())
    with pytest.warns(UserWarning, match="loses and repeats items"):
        list(again)


@pytest.mark.parametrize("chain", [sn.Node.prefetch, sn.Node.shuffle, lambda n: sn.zip(n, n)])
def test_chaining_says_that_it_leaves_the_place_behind(chain):
    pull(node := indexed(range(8)), 2)
    chain(node)
    for send in (lambda n: n.load_state_dict(node.state_dict()), lambda n: n.set_epoch(1)):
        send(base := indexed(range(8)))
        with pytest.warns(UserWarning, match="new graph, which starts at the beginning"):
            chained = chain(base)
        chained.batch(2)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (n, n + 10),
        lambda n: Pair(n, f"s{n}"),
        lambda n: {"xy": (n, -n), "name": f"s{n}"},
        lambda n: f"s{n}",
    ],
)
def test_unbatch_undoes_collate(make):
    samples = list(map(make, range(5)))
    collated = sn.source(samples).batch(2).collate()
    for node in (collated, collated.prefetch(), sn.source(data.DataLoader(samples, 2))):
        found = list(node.unbatch())
        assert found == samples and type(found[0]) is type(samples[0])
    check(collated.unbatch())


def test_folds_of_one_size_do_not_share_a_cache(tmp_path):
    whole = data.TensorDataset(torch.arange(4))
    folds = [*data.random_split(whole, [2, 2]), *map(data.TensorDataset, torch.rand(2, 2))]
    for fold in folds:
        assert list(sn.source(fold).cache(tmp_path)) == [fold[0], fold[1]]


def test_a_counter_keeps_its_counts_on_the_way_to_a_device():
    assert list(sn.source([Counter(a=2)]).to_device("cpu")) == [Counter(a=2)]


def test_boxes_in_shares_of_the_size_are_warned_of():
    def flipped(boxes):
        node = sn.source([{"image": np.zeros((8, 8, 3), "u1"), "boxes": boxes}]).batch(1)
        return next(node.fields(image=[V.RandomHorizontalFlip(1)], boxes=[V.Boxes()]))["boxes"][0]

    assert flipped([[0, 0, 1, 1]]).tolist() == [[7, 0, 8, 1]] and not len(flipped([]))
    with pytest.warns(UserWarning, match="takes pixels"):
        flipped([[0.3, 0.3, 0.5, 0.5]])
