"""`shuffle(window=)`."""

import json
import lzma
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from beton_samples import PAGE, Parsed, write

import spdl_nodes as sn
from spdl_nodes.nodes.quasi_random import Pages
from spdl_nodes.nodes.source import IndexedSource

FROZEN = Path(__file__).parents[1] / "frozen"
SIZES = np.random.default_rng(0).integers(1, 40, 60)


class Paged(IndexedSource):
    """Numbers, stored in pages of these sizes."""

    _open_pages = None

    def __init__(self, sizes):
        self.starts = np.cumsum([0, *sizes])
        super().__init__(range(self.starts[-1]))

    def _pages(self):
        return Pages(self.starts)


def page_of(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


def misses(pages, room):
    """Count the loads of an ideal cache that holds `room` pages."""
    pages, held, loads = list(pages), set(), 0
    for place, page in enumerate(pages):
        if page not in held:
            loads += 1
            if len(held) == room:
                later = [*pages[place:], *held]
                held.remove(max(held, key=later.index))
            held.add(page)
    return loads


def assert_local(pages, window):
    """Each page is loaded once, or twice if two lanes share it."""
    assert misses(pages, window) < len(set(pages)) + window


@pytest.mark.parametrize("window", [1, 2, 7, 60, 10**6])
@pytest.mark.parametrize("sizes", [SIZES, [1], [0, 5, 0, 0, 300, 0]], ids=len)
def test_each_pass_is_another_permutation(sizes, window):
    node = Paged(sizes).shuffle(window=window)
    orders = [list(node), list(node)]
    orders += np.reshape(list(Paged(sizes).shuffle(5, window=window).repeat(2)), (2, -1)).tolist()
    assert all(sorted(order) == list(range(sum(sizes))) for order in orders)
    assert len(set(map(tuple, orders))) == (4 if sum(sizes) > 1 else 1)


def test_reads_stay_within_the_window_and_a_full_shuffle_does_not():
    assert_local(page_of(SIZES)[list(Paged(SIZES).shuffle(window=8))], 8)
    assert misses(page_of(SIZES)[list(Paged(SIZES).shuffle())], 8) > 500


@pytest.mark.parametrize("world_size", [2, 3, 4, 5])
def test_ranks_share_the_items_and_each_stays_local(world_size):
    node = Paged(SIZES).shuffle(window=12)
    parts = [list(node.shard(rank, world_size, tail="exact")) for rank in range(world_size)]
    assert sorted(np.concatenate(parts)) == list(range(SIZES.sum()))
    pages = [page_of(SIZES)[part] for part in parts]
    if 12 % world_size:
        assert all(misses(each, 12) < 60 + 12 for each in pages)
    else:  # All ranks together load hardly more than the file.
        assert sum(misses(each, 12 // world_size) for each in pages) < 60 + 12


def test_it_resumes_on_another_world_size():
    whole = list(Paged(SIZES).shuffle(window=12))
    before = Paged(SIZES).shuffle(window=12).shard(0, 4)
    assert [next(before) for _ in range(25)] == whole[:100:4]
    for rank in range(3):
        after = Paged(SIZES).shuffle(window=12).shard(rank, 3, tail="exact")
        after.load_state_dict(before.state_dict())
        assert list(after) == whole[100 + rank :: 3]
    with pytest.raises(sn.StateMismatch, match="window=12"):
        Paged(SIZES).shuffle(window=6).shard(0, 4).load_state_dict(before.state_dict())


def test_it_keeps_the_promises_of_a_node():
    node = Paged([3, 1, 4, 2]).map(abs).shuffle(window=2).shard(1, 2).map(abs)
    sn.testing.check_node(node, workers=[2], backends=["thread"])


def test_nothing_is_stored_for_each_item():
    node = Paged([10**9] * 1000).shuffle(window=16).skip(10**12 - 64)
    assert len({number // 10**9 for number in node}) == 16


@pytest.mark.parametrize("size", [3, 5, 17])
def test_within_a_page_every_item_is_as_likely_at_every_place(size):
    orders = np.reshape(list(Paged([size] * 3000).shuffle(window=1)), (3000, size)) % size
    counts = np.array([np.bincount(column) for column in orders.T])
    chi_squared = ((counts - 3000 / size) ** 2 / (3000 / size)).sum() * (size - 1) / size
    assert scipy.stats.chi2.sf(chi_squared, (size - 1) ** 2) > 0.001


def test_class_sorted_data_is_mixed_as_far_as_the_window_allows():
    labels = page_of([200] * 100)
    for window, least in ((8, 7.5), (32, 26), (1000, 26)):
        order = list(Paged([50] * 400).shuffle(window=window))
        assert np.mean([len(set(row)) for row in labels[order].reshape(-1, 32)]) > least


@pytest.mark.parametrize(
    "change",
    [
        lambda node: node.select(np.random.default_rng(1).permutation(len(node))[:700]),
        lambda node: node.split([0.8, 0.2])[0].enumerate().map(lambda pair: pair[1]),
        lambda node: sn.concat(node.skip(600), node.take(500)),
        lambda node: node.shard(1, 2),
    ],
    ids=["select", "split", "concat", "shard"],
)
def test_it_finds_the_pages_through_other_operations(change):
    order = list(change(Paged(SIZES)).shuffle(window=6))
    assert sorted(order) == sorted(change(Paged(SIZES)))
    assert_local(page_of(SIZES)[order], 6)


def test_the_pages_of_a_beton_are_kept_together_and_read_ahead(tmp_path, monkeypatch):
    samples = [{"n": n, "data": bytes(500_000)} for n in range(24)]
    path = write(tmp_path / "a.beton", samples, page_size=PAGE)
    pages, advised = Parsed(path).pages, []
    monkeypatch.setattr(os, "posix_fadvise", lambda *a: advised.append(a[1:3]), raising=False)
    order = [each["n"] for each in sn.read_beton(path).shuffle(window=2)]
    assert sorted(order) == list(range(24)) and len(set.union(*pages)) == 6
    assert misses([min(pages[n]) for n in order], 2) == 6
    assert sum(size for _, size in advised) == 6 * PAGE and min(advised)[0] == PAGE


def test_pages_need_not_follow_the_order_of_samples(tmp_path):
    (path := tmp_path / "a").write_bytes(
        lzma.decompress((FROZEN / "ffcv_v2.beton.xz").read_bytes())
    )
    assert Parsed(path).pages == [{1}, {2}] * 3
    parities = [each["label"] % 2 for each in sn.read_beton(path).shuffle(window=1)]
    assert parities in ([0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0])


def test_each_rank_has_shards_of_its_own(tmp_path):
    sn.write_webdataset(tmp_path, [{"cls": n} for n in range(80)], max_samples=10, progress=False)
    node = sn.read_webdataset(tmp_path / "*.tar").shuffle(window=4)
    shards = [[int(each["cls"]) // 10 for each in node.shard(rank, 2)] for rank in range(2)]
    assert [misses(each, 2) for each in shards] == [4, 4] and not set(shards[0]) & set(shards[1])
    with pytest.raises(TypeError, match="interleave="):
        sn.read_webdataset(tmp_path / "*.tar", indexed=False).shuffle(window=4)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: sn.source(range(9)).shuffle(window=2), "does not say"),
        (lambda: Paged([9]).sample(4).shuffle(window=2), "put the shuffle before it"),
        (lambda: Paged([9]).repeat().shuffle(window=2), "endless"),
        (lambda: Paged([9]).shuffle(window=0), "window"),
        (lambda: Paged([9]).shuffle(buffer=2, window=2), "not both"),
    ],
)
def test_mistakes_are_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def frozen_graph():
    return Paged([3, 7, 1, 300, 12, 5]).shuffle(seed=7, window=4).take(40)


def test_the_order_for_a_seed_stands_and_a_frozen_state_resumes():
    saved = json.loads((FROZEN / "quasi_random_v1.json").read_text())
    node = frozen_graph()
    assert [list(node), list(node)] == saved["epochs"]
    node = frozen_graph()
    node.load_state_dict(saved["state after 5 of epoch 1"])
    assert list(node) == saved["epochs"][1][5:]
