"""`cache`, in memory and on disk."""

import sqlite3
from contextlib import closing

import numpy as np
import plain
import pytest
import torch
from graphs import both_sources, check, indexed, pull, start_script

import spdl_nodes as sn


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


@both_sources
def test_each_item_is_computed_once(source, path):
    calls = []
    node = source(range(30)).map(lambda x: calls.append(x) or [x]).cache(path)
    graph = node.shuffle(buffer=7).repeat(2)
    assert sorted(graph) == sorted(graph) == sorted([[x] for x in range(30)] * 2)
    assert sorted(calls) == list(range(30))
    assert check(node.batch(4))[1][-1] == [[28], [29]]


@both_sources
def test_an_epoch_that_was_broken_off_is_completed_later(source, path):
    node = (
        source(range(50)).filter(plain.is_odd).cache(path)
        if source is not indexed
        else source(range(1, 50, 2)).cache(path)
    )
    pull(node, 7)
    assert list(node) == list(node) == list(range(1, 50, 2))


def test_a_cached_iterator_serves_many_epochs(path):
    node = sn.source(iter("abc")).cache(path)
    assert list(node) == list(node) == list("abc")


def test_changing_an_item_does_not_change_the_cache(path):
    node = indexed(range(3)).map(lambda x: {"x": torch.tensor([x])}).cache(path)
    for _ in range(3):
        assert [int(item["x"].add_(10)) for item in node] == [10, 11, 12]


@both_sources
def test_a_full_cache_computes_the_rest(source, path):
    calls = []
    big = source(range(40)).map(lambda x: calls.append(x) or np.full(10_000, x, np.uint8))
    node = big.cache(path, max_bytes=200_000)
    for _ in range(2):
        calls.clear()
        assert [int(array[-1]) for array in node] == list(range(40))
    assert 20 <= len(calls) <= 26
    assert path is None or sum(file.stat().st_size for file in path.iterdir()) <= 200_000


@both_sources
def test_ranks_and_batch_sizes_do_not_mix(source, path):
    for rank in (0, 1, 0):
        assert check(source(range(8)).shard(rank, 2).cache(path))[1] == list(range(rank, 8, 2))
    assert [len(next(source(range(8)).batch(n).cache(path))) for n in (2, 3)] == [2, 3]


@both_sources
def test_a_state_loads_with_or_without_the_cache(source):
    plain_node = source(range(9)).map(str)
    for saved, loaded in (
        (plain_node, plain_node.cache()),
        (plain_node.cache(), plain_node.prefetch()),
    ):
        pull(saved, 4)
        loaded.load_state_dict(saved.state_dict())
        assert list(loaded) == list("45678")


def test_key_names_the_version_of_the_data(tmp_path):
    def run(function, key):
        return list(indexed([1, 2]).map(function).cache(tmp_path, key))

    assert run(str, "a") == run(float, "a") == ["1", "2"]
    assert run(float, "b") == [1.0, 2.0]


def test_every_supported_type_comes_back_from_disk(tmp_path):
    item = {
        "plain": [
            None,
            True,
            2**70,
            float("inf"),
            "é\ud800",
            b"\0",
            bytearray(b"a"),
            (1, ["list"]),
        ],
        (1, 2): sn.File("a.jpg"),
        "arrays": [
            np.arange(6, dtype=">i2").reshape(2, 3).T,
            np.float32(2),
            np.zeros(2, "i1,f4"),
            np.empty((0, 2)),
        ],
    }
    tensors = [
        torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.tensor(1.5).bfloat16(),
        torch.empty(0),
    ]
    node = indexed([(item, tensors)]).cache(tmp_path)
    list(node)
    ((got, got_tensors),) = node
    assert got is not item
    assert repr(got) == repr(item)
    torch.testing.assert_close(got_tensors, tensors, rtol=0, atol=0, check_stride=True)
    with pytest.raises(TypeError, match="cannot hold a object"):
        list(indexed([object()]).cache(tmp_path, "other"))


def test_damage_is_an_error_that_names_the_file(tmp_path):
    node = indexed([b"abc"]).cache(tmp_path)
    list(node)
    with closing(sqlite3.connect(tmp_path / "cache.sqlite")) as db, db:
        (data,) = db.execute("SELECT data FROM items").fetchone()
        db.execute("UPDATE items SET data = ?", (data[:-1] + b"x",))
    with pytest.raises(sn.FormatError, match=r"cache.sqlite is damaged.*delete it"):
        list(node)
    (tmp_path / "cache.sqlite").write_bytes(b"not a database" * 99)
    with pytest.raises(sn.FormatError, match="damaged"):
        list(node)


def test_ranks_share_a_cache_and_one_may_be_killed_while_writing(tmp_path):
    code = f"""
        import os, sys, numpy as np, spdl_nodes as sn
        node = sn.source(range(600)).map(lambda x: np.full(30_000, x)).cache({str(tmp_path)!r})
        for count, array in enumerate(node.shuffle().shard(RANK, 3)):
            if count == 100:
                print(flush=True)
    """
    writers = [start_script(code.replace("RANK", str(rank))) for rank in range(3)]
    writers[0].stdout.readline()
    writers[0].kill()
    assert [writer.communicate(timeout=90)[1] for writer in writers] == [""] * 3
    calls = []
    node = (
        sn.source(range(600)).map(lambda x: calls.append(x) or np.full(30_000, x)).cache(tmp_path)
    )
    assert all((array == x).all() for x, array in enumerate(node))
    assert len(calls) < 200


def test_a_state_with_another_batch_size_does_not_spoil_the_cache(tmp_path):
    small, large = (indexed(range(12)).batch(size).cache(tmp_path) for size in (2, 4))
    pull(small, 2)
    whole = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    for _ in range(2):
        large.load_state_dict(small.state_dict())
        assert [list(large) for _ in range(3)] == [whole[1:], whole, whole]


def test_graphs_in_one_folder_do_not_mix(tmp_path):
    parts = indexed([0, 10]).interleave(lambda x: sn.source(range(x, x + 2)).cache(tmp_path), 1)
    assert list(parts) == [0, 1, 10, 11]
    base = indexed(range(3))
    assert [len(list(base.batch(2, drop).cache(tmp_path))) for drop in (True, False)] == [1, 2]
    with pytest.raises(ValueError, match="its own key="):
        list(sn.zip(base.map(str).cache(tmp_path), base.map(float).cache(tmp_path)))


def test_a_stream_that_shuffles_itself_is_frozen_alike_cold_or_warm():
    def build():
        return indexed([0, 10]).interleave(lambda x: indexed(range(x, x + 5)).shuffle()).cache()

    first, second = check(build)
    assert first == second
