"""The cached index: when it is built, where it goes, and files that change under it."""

import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from graphs import pull, run_script
from shard_files import both_ways, ids, sample, write_shards

import spdl_nodes as sn
from spdl_nodes.sources.webdataset_format import WebDatasetFormat


@pytest.fixture
def scans(monkeypatch):
    """The base names of the files that have been scanned."""
    names, scan = [], WebDatasetFormat.scan

    def watched(self, file):
        names.append(os.path.basename(file.name))
        return scan(self, file)

    monkeypatch.setattr(WebDatasetFormat, "scan", watched)
    return names


def indexes(folder):
    return sorted(path for path in folder.rglob("*") if ".index" in path.name)


def test_nothing_is_scanned_before_it_is_needed_and_then_only_once(tmp_path, scans):
    pattern = write_shards(tmp_path, [2, 3])
    node = sn.read_webdataset(pattern).shuffle().shard().repeat(2).batch(2).fields().prefetch()
    repr(node), iter(node), pickle.dumps(sn.read_webdataset(pattern))
    assert scans == indexes(tmp_path) == []
    assert len(node) == 5
    assert ids(sn.read_webdataset(f"{tmp_path}/**")) == list(range(5))
    assert (scans, len(indexes(tmp_path))) == (["0000.tar", "0001.tar"], 2)


def test_a_file_rewritten_with_the_same_size_and_time_is_indexed_again(tmp_path, scans):
    pattern, path = write_shards(tmp_path, [2, 3]), tmp_path / "0000.tar"
    assert len(sn.read_webdataset(pattern)) == 5
    before = path.stat()
    write_shards(tmp_path, [1], first=7, padding=600)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert list(sn.read_webdataset(pattern))[:2] == [sample(7, 600), sample(2)]
    assert (scans, len(indexes(tmp_path))) == (["0000.tar", "0001.tar", "0000.tar"], 2)


def test_a_damaged_index_is_never_believed(tmp_path):
    pattern = write_shards(tmp_path, [3], padding=5)
    wanted = list(sn.read_webdataset(pattern))
    (path,) = indexes(tmp_path)
    good = path.read_bytes()
    for place in range(0, len(good), 7):
        for bad in (good[:place], good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :]):
            path.write_bytes(bad)
            assert list(sn.read_webdataset(pattern)) == wanted
            assert path.read_bytes() == good


def test_a_read_only_folder_is_left_alone(tmp_path, user_cache, scans):
    pattern = write_shards(tmp_path / "data", [2])
    (tmp_path / "data").chmod(0o555)
    assert ids(sn.read_webdataset(pattern)) == ids(sn.read_webdataset(pattern)) == [0, 1]
    assert (os.listdir(tmp_path / "data"), len(indexes(user_cache))) == (["0000.tar"], 1)
    assert len(scans) == 1


def test_cache_dir_takes_the_indexes_and_without_any_place_they_stay_in_memory(
    tmp_path, monkeypatch, scans
):
    pattern = write_shards(tmp_path / "data", [2])
    assert ids(sn.read_webdataset(pattern, cache_dir=tmp_path / "cache")) == [0, 1]
    assert len(indexes(tmp_path)) == len(indexes(tmp_path / "cache")) == 1
    (tmp_path / "data/.spdl_nodes").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "data/.spdl_nodes"))
    node = sn.read_webdataset(pattern)
    assert (ids(node), ids(node), len(scans)) == ([0, 1], [0, 1], 2)


def test_ranks_that_start_together_scan_each_file_once(tmp_path, scans):
    pattern, start = write_shards(tmp_path, [3] * 40), threading.Barrier(4)

    def rank(number):  # File locks hold between threads as they do between processes.
        node = sn.read_webdataset(pattern).shard(number, 4)
        start.wait()
        return ids(node)

    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(rank, range(4))) == [list(range(r, 120, 4)) for r in range(4)]
    assert len(scans) == len(indexes(tmp_path)) == 40


def rewrite(path):
    write_shards(path.parent, [20], padding=9000, first=100)


def replace_keeping_times(path):
    before = path.stat()
    rewrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change", [rewrite, replace_keeping_times, lambda path: os.truncate(path, 0), os.remove]
)
def test_a_file_that_changes_in_an_epoch_is_an_error_and_kept_samples_stay(tmp_path, change):
    items = iter(sn.read_webdataset(write_shards(tmp_path, [20], padding=9000)))
    kept = [next(items)]
    change(tmp_path / "0000.tar")
    with pytest.raises(OSError, match=r"0000\.tar has changed|No such file.*0000\.tar"):
        kept.extend(items)
    assert kept == [sample(0, 9000)]


def test_new_permissions_or_links_do_not_stop_an_epoch(tmp_path, scans):
    items = iter(sn.read_webdataset(write_shards(tmp_path, [20])))
    first = next(items)
    (tmp_path / "0000.tar").chmod(0o444)
    os.link(tmp_path / "0000.tar", tmp_path / "backup")
    assert (ids([first, *items]), len(scans)) == (list(range(20)), 2)


@both_ways
def test_a_state_fits_a_copy_of_the_files_but_no_others(tmp_path, indexed):
    node = sn.read_webdataset(write_shards(tmp_path / "a", [3, 3]), indexed=indexed)
    pull(node, 2)
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    moved = sn.read_webdataset(tmp_path / "copy/*", indexed=indexed)
    moved.load_state_dict(node.state_dict())
    assert ids(moved) == [2, 3, 4, 5]
    swapped = [tmp_path / "a/0001.tar", tmp_path / "a/0000.tar"]
    for other in (write_shards(tmp_path / "b", [3, 3], first=6), swapped):
        with pytest.raises(sn.StateMismatch, match="files="):
            sn.read_webdataset(other, indexed=indexed).load_state_dict(node.state_dict())


@both_ways
def test_a_broken_shard_is_an_error_or_loses_only_its_rest(tmp_path, indexed):
    pattern = write_shards(tmp_path, [2, 4, 2, 1], padding=600)
    os.truncate(tmp_path / "0001.tar", 2 * 2560 + 2000)  # In the third sample's second member.
    (tmp_path / "0003.tar").write_text("<html>Not found</html>")
    for _ in range(2):  # The second time, the damage is known from the cache.
        with pytest.raises(sn.FormatError, match=r"0001\.tar: .*offset"):
            list(sn.read_webdataset(pattern, indexed=indexed))
    node = sn.read_webdataset(pattern, indexed=indexed, on_error="skip").prefetch(2)
    for epoch in range(2):
        assert list(node) == [sample(number, 600) for number in (0, 1, 2, 3, 6, 7)]
        failures = [(each.epoch, os.path.basename(each.item)) for each in node.failures()]
        assert failures == [(epoch, "0001.tar"), (epoch, "0003.tar")]
    sn.testing.check_node(node)
    with pytest.raises(sn.PipelineFailure, match="found no record"):
        list(sn.read_webdataset(tmp_path / "0003.tar", indexed=indexed, on_error="skip"))


def test_thousands_of_shards_and_kept_samples_need_few_descriptors(tmp_path):
    write_shards(tmp_path, [1])
    for shard in range(1, 2000):
        os.link(tmp_path / "0000.tar", tmp_path / f"{shard:04}.tar")
    output = run_script(f"""
        import resource
        import spdl_nodes as sn
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for indexed in (True, False):
            print(len(list(sn.read_webdataset("{tmp_path}/*", indexed=indexed).shuffle())))
    """)
    assert output.split() == ["2000", "2000"]
