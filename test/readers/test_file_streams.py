"""Streams of files: their order, their ranks, their resumes and their life cycle."""

import gc
import json
import pickle
import random
import threading
import time
from collections import Counter

import numpy as np
import pytest
from graphs import check, eventually, our_threads, pull
from servers import QUICK, Fault, serve
from shard_files import ids, sample, write_shards

import spdl_nodes as sn
from spdl_nodes.sources import file_feed, webdataset_format


def remote(server, pattern, **options):
    return sn.read_webdataset(
        f"{server.url}/{pattern.rpartition('/')[2]}", retries=QUICK, **options
    )


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_an_unshuffled_stream_keeps_the_order_and_resumes_anywhere(tmp_path, mode):
    node = sn.read_webdataset(write_shards(tmp_path, [2, 0, 3, 1], mode), indexed=False)
    assert check(node) == [[sample(number) for number in range(6)]] * 2
    with pytest.raises(TypeError, match="no len"):
        len(node)


def test_files_take_turns_and_the_next_takes_the_place_of_one_that_ends(tmp_path):
    pattern = write_shards(tmp_path, [5, 1, 0, 2, 1], "w:gz")
    assert ids(check(sn.read_webdataset(pattern, interleave=2))[0]) == [0, 5, 1, 6, 2, 7, 3, 8, 4]


def test_a_shuffled_and_sharded_stream_keeps_the_promises(tmp_path):
    node = sn.read_webdataset(write_shards(tmp_path, [3, 1, 0, 4, 2, 1, 2], "w:gz"), interleave=2)
    node = node.shuffle(buffer=3).shard(0, 2).map(dict)
    first, second = sn.testing.check_node(node.prefetch(2), workers=[2], backends=["thread"])
    assert first != second
    with pickle.loads(pickle.dumps(node)).prefetch(2, backend="process") as elsewhere:
        assert list(elsewhere) == first


def test_a_small_read_ahead_changes_nothing(tmp_path, monkeypatch):
    node = sn.read_webdataset(write_shards(tmp_path, [150] * 4), indexed=False, interleave=2)
    wanted = ids(node)
    monkeypatch.setattr(file_feed, "_SHARED_BYTES", 2000)
    monkeypatch.setattr(file_feed, "_FIRST_BYTES", 2)
    assert ids(node) == wanted


def test_a_stream_reads_only_so_far_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(file_feed, "_SHARED_BYTES", 100_000)
    read, records = [], webdataset_format.WebDatasetFormat.records
    monkeypatch.setattr(
        "spdl_nodes.sources.webdataset_format.WebDatasetFormat.records",
        lambda *arguments: (read.append(each) or each for each in records(*arguments)),
    )
    with sn.read_webdataset(write_shards(tmp_path, [100], padding=10_000), indexed=False) as node:
        next(node)
        eventually(lambda: len(read) >= 10)
        time.sleep(0.1)
        assert len(read) < 20


def test_ranks_download_only_their_own_files_and_nothing_before_the_first_item(tmp_path):
    pattern = write_shards(tmp_path, [2, 3, 1, 2, 2])
    with serve(tmp_path) as server:
        ranks = [remote(server, pattern).map(dict).shuffle().shard(rank, 2) for rank in range(2)]
        for node in ranks:
            repr(node), iter(node), node.state_dict()
        assert server.requests == []
        assert sorted(ids(ranks[0]) + ids(ranks[1])) == list(range(10))
        assert sorted(request.name for request in server.requests) == server.names()


def test_fewer_files_than_ranks_is_an_error_on_every_rank(tmp_path):
    pattern = write_shards(tmp_path, [4])
    for rank in range(2):
        with pytest.raises(ValueError, match="fewer files than ranks"):
            next(sn.read_webdataset(pattern, indexed=False).shard(rank, 2))
    three = sn.read_webdataset(write_shards(tmp_path, [3, 3, 3]))
    assert [len(ids(three.shard(rank, 2))) for rank in range(2)] == [5, 5]


def test_class_sorted_shards_are_mixed(tmp_path):
    pattern = write_shards(tmp_path, [64] * 16)

    def classes_in_a_batch(node):
        return np.mean([len({n // 64 for n in ids(batch)}) for batch in node.batch(32)])

    # A true shuffle gives 16 * (1 - (15 / 16) ** 32), which is 14.0.
    assert classes_in_a_batch(sn.read_webdataset(pattern).shuffle()) > 13.5
    streamed = sn.read_webdataset(pattern, indexed=False)
    assert classes_in_a_batch(streamed.shuffle(buffer=64)) > 7.5  # From the eight open files.
    assert classes_in_a_batch(streamed.shuffle(buffer=1024)) > 13.5
    assert ids(streamed.shuffle()) != ids(streamed.shuffle(seed=1))


def test_a_resume_asks_for_the_rest_of_the_open_file_only(tmp_path):
    pattern = write_shards(tmp_path, [10, 10], padding=600)
    with serve(tmp_path) as server, remote(server, f"{pattern}?token=secret") as node:
        pull(node, 17)
        state = json.dumps(node.state_dict())
        assert len(state) < 700
        assert "secret" not in state + repr(node)
    with serve(tmp_path) as server, remote(server, f"{pattern}?token=new") as node:
        node.load_state_dict(json.loads(state))
        assert ids(node) == [17, 18, 19]
        assert [(get.name, get.offset) for get in server.gets()] == [("0001.tar", 7 * 2560)]


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1:1/dl?id={0}&token={1}",
        "http://127.0.0.1:1/dl?token={1}{0}&id={0}&t={1}{0}",
        "http://127.0.0.1:1/dl?X-Amz-Signature={1}{0}&X-Amz-Date={1}{0}&key={0}",
        "http://127.0.0.1:1/dl?{0}",
        "http://127.0.0.1:{0}/a.tar?token={1}{0}",
        "https://drive.google.com/uc?id={0}&confirm={1}",
    ],
)
def test_files_with_one_path_are_told_apart_but_not_by_their_tokens(url):
    def reader(numbers, token):  # A state makes no request, and any would stay on loopback.
        options = {"endpoint_url": "http://127.0.0.1:1"}
        urls = [url.format(number, token) for number in numbers]
        return sn.read_webdataset(urls, storage_options=options)

    state = reader("123", "old").state_dict()
    reader("123", "new").load_state_dict(state)
    for numbers in ("321", "124"):
        with pytest.raises(sn.StateMismatch):
            reader(numbers, "old").load_state_dict(state)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_state_is_refused_if_its_open_file_has_changed(tmp_path, on_error):
    pattern = write_shards(tmp_path, [5])
    with serve({"0000.tar": (tmp_path / "0000.tar").read_bytes()}) as server:
        with remote(server, pattern, on_error=on_error) as node:
            pull(node, 2)
        write_shards(tmp_path, [5], first=5)
        server.files["0000.tar"] = (tmp_path / "0000.tar").read_bytes()
        resumed = remote(server, pattern, on_error=on_error)
        resumed.load_state_dict(node.state_dict())
        with pytest.raises(sn.StateMismatch, match=r"in the middle of .*0000\.tar"):
            next(resumed)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_broken_downloads_go_on_and_lost_shards_are_skipped_if_asked(tmp_path, mode):
    pattern = write_shards(tmp_path, [4, 2, 3], mode, padding=600)
    (tmp_path / "0001.tar").unlink()
    with serve(tmp_path) as server:
        server.fail("0000.tar", Fault(503), Fault(cut=0.4))
        with remote(server, pattern, on_error="skip") as node:
            assert list(node) == [sample(number, 600) for number in (0, 1, 2, 3, 6, 7, 8)]
            (failure,) = node.failures()
        assert (failure.item, type(failure.error)) == (f"{server.url}/0001.tar", FileNotFoundError)
        items = []
        with remote(server, pattern) as node, pytest.raises(FileNotFoundError, match="0001"):
            items.extend(node)
        assert ids(items) == [0, 1, 2, 3]


def test_closing_or_dropping_a_graph_ends_stalled_downloads(tmp_path):
    pattern, before = write_shards(tmp_path, [2, 2]), set(our_threads())
    for drop in (False, True):
        with serve(tmp_path) as server:
            server.fail("0001.tar", Fault(stall=True))
            node = remote(server, pattern)
            assert ids([next(node)]) == [0]
            server.stalled.wait()
            if drop:
                del node
                gc.collect()
            else:
                node.close()
            assert set(our_threads()) <= before


def test_closing_wakes_a_consumer_that_waits_for_a_download(tmp_path):
    pattern = write_shards(tmp_path, [2])
    with serve(tmp_path) as server:
        server.fail("0000.tar", Fault(stall=True))
        node = remote(server, pattern)
        closer = threading.Thread(target=lambda: server.stalled.wait() and node.close())
        closer.start()
        with pytest.raises(RuntimeError, match="closed while"):
            next(node)
        closer.join()


def test_prefetch_runs_on_into_the_next_epoch(tmp_path):
    pattern = write_shards(tmp_path, [2])
    with serve(tmp_path) as server, remote(server, pattern).prefetch(4) as node:
        assert ids(node) == [0, 1]
        # The second epoch fits the buffer, and at its end the third one's file is opened.
        eventually(lambda: len(server.gets()) == 3)
        assert ids(node) == [0, 1]


def test_files_opened_early_for_the_next_epoch_are_used_or_thrown_away(tmp_path):
    pattern = write_shards(tmp_path, [2, 1, 3, 2])
    with serve(tmp_path) as server:
        plain = remote(server, pattern, interleave=2).shuffle(buffer=9)
        with plain, plain.batch(1).unbatch().prefetch(1) as node:
            next(node)  # The first block is the whole epoch, and the buffer is full.
            eventually(lambda: len(server.gets()) == 4 + 4)
            for epoch in (1, 2, 7):
                node.set_epoch(epoch), plain.set_epoch(epoch)
                assert ids(node) == ids(plain)


def test_a_samples_draws_do_not_depend_on_the_rank_that_reads_it(tmp_path):
    node = sn.read_webdataset(write_shards(tmp_path, [3] * 4), indexed=False)
    node = node.random_map(lambda each, rng: (each["__key__"], rng.random()))
    whole = dict(iter(node))
    assert dict([*node.shard(0, 2), *node.shard(1, 2)]) == whole
    assert len(set(whole.values())) == 12


@pytest.mark.parametrize("buffer", [1, 4])
@pytest.mark.parametrize("seed", range(8))
def test_other_world_sizes_keep_each_files_progress(tmp_path, seed, buffer):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 2, 7]) for _ in range(14)]
    shuffled = sn.read_webdataset(write_shards(tmp_path, sizes), indexed=False, interleave=2)
    shuffled = shuffled.shuffle(seed, buffer)
    seen, states, announced = Counter(), None, 0
    for stage, world_size in enumerate(rng.sample([1, 2, 3, 4], 3)):
        ranks = [shuffled.shard(rank, world_size) for rank in range(world_size)]
        if states is not None:
            reports = [node.load_state_dict(states, strict=False) for node in ranks]
            assert not reports[0].uncounted
            announced += reports[0].repeated
        for node in ranks:
            node.set_epoch(0)
            steps = rng.randrange(7) if stage < 2 else 99
            seen.update(ids(each for _, each in zip(range(steps), node, strict=False)))
            node.close()
        states = json.loads(json.dumps([node.state_dict() for node in ranks]))
    assert set(seen) == set(range(sum(sizes)))
    assert seen.total() - len(seen) == announced
    assert buffer > 1 or not announced
