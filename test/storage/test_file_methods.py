"""The nodes that open, read, decompress, check and save files."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from downloads import DATA, LARGE, locate
from graphs import check, notes, our_threads
from PIL import Image
from servers import QUICK, Fault, serve

import spdl_nodes as sn

FILES = {
    "a.gz": gzip.compress(DATA),
    "b/a.gz": bz2.compress(b"b"),
    "c": lzma.compress(b"c"),
    "d": b"d",
}
PLAIN = [DATA, b"b", b"c", b"d"]
SHA256 = {name: hashlib.sha256(data).hexdigest() for name, data in FILES.items()}


@pytest.fixture(scope="module")
def server():
    with serve(FILES) as server:
        yield server


@pytest.fixture(params=["paths", "urls", "files", "remote files"])
def files(request, server, tmp_path):
    paths = [tmp_path / "in" / name for name in FILES]
    for path, data in zip(paths, FILES.values(), strict=True):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    return sn.source({
        "paths": paths,
        "urls": [f"{server.url}/{name}?sig=1" for name in FILES],
        "files": list(map(sn.File, paths)),
        "remote files": [locate(server, name).file() for name in FILES],
    }[request.param])  # fmt: skip


def test_the_methods_chain_over_bytes_and_over_open_files(files):
    assert list(files.read_files(workers=2)) == list(FILES.values())
    assert list(files.read_files().decompress()) == PLAIN
    assert list(files.open_files(workers=2).check_hash(SHA256).decompress().read_files()) == PLAIN


def test_they_keep_a_graph_indexed_and_resumable_on_every_backend(server, tmp_path):
    items = [{"data": f"{server.url}/{name}", "sum": SHA256[name]} for name in list(FILES)[1:]]
    node = (
        sn.source(items)
        .read_files(key="data", workers=1, cache_dir=tmp_path / "cache")
        .check_hash(lambda item: item["sum"], key="data", workers=1)
        .decompress(key="data")
        .save_files(tmp_path, lambda item: item["sum"], key="data")
        .read_files(key="data")
    )
    assert len(node) == 3 and [item["data"] for item in node] == PLAIN[1:]
    check(node, backends=("thread", "process"))


def test_a_listed_file_keeps_its_credentials_and_takes_a_later_cache(tmp_path):
    with serve({"a": DATA}) as server:
        server.check = lambda request: None if "key" in request.headers else Fault(403)
        listed = sn.list_files(server.url, storage_options={"headers": {"Key": "1"}})
        node = listed.read_files(cache_dir=tmp_path)
        assert list(node) == list(node) == [DATA] and len(server.gets("a")) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "fault", [Fault(stall=True), Fault(cut=0.5, stall=True)], ids=["0", "half"]
)
@pytest.mark.parametrize(
    "build",
    [
        lambda files, _: files.read_files(workers=2),
        lambda files, _: files.read_files(on_error="skip"),
        lambda files, _: files.read_files().prefetch(1),
        lambda files, cache: files.read_files(workers=1, cache_dir=cache),
        lambda files, _: files.open_files(workers=1).decompress().read_files(workers=1),
        lambda files, _: files.map(lambda file: {"a": file}).batch(1).fields(a=[], workers=2),
    ],
    ids=["workers", "inline", "prefetch", "cache", "open", "fields"],
)
def test_closing_a_graph_ends_the_download_that_a_stage_waits_for(build, fault, tmp_path):
    before = set(our_threads())
    with serve({"a": LARGE}) as server:
        server.fail("a", fault)
        node = build(sn.source([locate(server, "a").file()]), tmp_path)
        with ThreadPoolExecutor(1) as consumer:
            item = consumer.submit(next, node)
            assert server.stalled.wait(20)
            node.close()
            with pytest.raises(RuntimeError, match="closed while"):
                item.result(10)  # Less than the time after which a download is tried again.
        assert set(our_threads()) <= before and len(server.gets()) == 1 and not node.failures()


def test_leaving_an_epoch_frees_the_worker_from_its_download():
    with serve({"a": b"a", "b": b"b"}) as server:
        server.fail("b", Fault(stall=True))
        urls = sn.source([f"{server.url}/a", f"{server.url}/b"])
        with urls.read_files(workers=1, retries=0) as node:
            assert next(iter(node)) == b"a" and server.stalled.wait(20)
            with ThreadPoolExecutor(1) as consumer:
                assert consumer.submit(list, node).result(10) == [b"a", b"b"]


@pytest.mark.parametrize("method", ["read_files", "open_files"])
def test_a_failed_download_can_be_skipped(server, method):
    server.fail("c", Fault(503), Fault(503))
    urls = sn.source([f"{server.url}/{name}" for name in ("c", "missing", "d")])
    node = getattr(urls, method)(on_error="skip", retries={**QUICK, "times": 1})
    assert len(list(node)) == 1
    assert [failure.stage for failure in node.failures()] == [method] * 2


def test_a_wrong_hash_names_the_file_and_both_hashes(files):
    wrong = SHA256 | {"b/a.gz": SHA256["d"].upper()}
    node = iter(files.open_files().check_hash(wrong))
    assert next(node).read() == FILES["a.gz"]
    with pytest.raises(sn.FormatError, match=f"b/a.gz has .*{SHA256['b/a.gz']}.*{SHA256['d']}"):
        next(node)
    with pytest.raises(KeyError, match="no hash is given"):
        next(files.open_files().check_hash({"gz": SHA256["a.gz"]}))


def test_inflation_is_limited_and_damage_is_reported(tmp_path):
    bomb = gzip.compress(bytes(10**6))
    for data, message in ((bomb, "max_bytes=1000"), (bomb[:-900], "cut off")):
        (tmp_path / "a").write_bytes(data)
        limit = 1000 if data is bomb else None
        with pytest.raises(sn.FormatError, match=message):
            next(sn.source([sn.File(tmp_path / "a")]).decompress(limit))
        with pytest.raises(sn.FormatError, match=message) as caught:
            next(sn.source([tmp_path / "a"]).open_files().decompress(limit).read_files())
        assert str(tmp_path / "a") in notes(caught)


def test_saving_is_repeatable_and_loses_nothing(files, tmp_path):
    out = tmp_path / "out"
    node = files.open_files().decompress().save_files(out, lambda f: f"x/{len(f.name)}{f.name[-1]}")
    assert [file.read() for file in node] == [file.read() for file in node] == PLAIN
    clashing = files.read_files()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        list(clashing.save_files(out, lambda _: "same"))
    assert (out / "same").read_bytes() == FILES["a.gz"]
    list(clashing.save_files(out, lambda _: "same", overwrite=True))
    assert (out / "same").read_bytes() == b"d"
    assert sorted(os.listdir(out)) == ["same", "x"]


def test_a_download_that_fails_saves_nothing(server, tmp_path):
    server.fail("a.gz", Fault(cut=0.5))
    node = sn.source([f"{server.url}/a.gz"]).open_files(retries=0)
    with pytest.raises(OSError, match="before the end"):
        next(node.save_files(tmp_path, lambda _: "a"))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "name", ["../x", "a/../../x", "{root}/x", "link/x", "link/new/x", "..\\x", "", ".", "a/", "a\0"]
)
def test_a_members_name_cannot_choose_a_path(tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "link").symlink_to(tmp_path)
    members = sn.source([(name.format(root=tmp_path), b"data")])
    with pytest.raises((ValueError), match="names no file inside"):
        next(members.save_files(tmp_path / "out", lambda member: member[0], overwrite=True))
    assert os.listdir(tmp_path) == ["out"] and os.listdir(tmp_path / "out") == ["link"]


def test_a_link_at_the_name_is_replaced_and_not_followed(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "precious").write_bytes(b"old")
    (tmp_path / "out" / "a").symlink_to(tmp_path / "precious")
    node = sn.source([b"new"]).save_files(tmp_path / "out", lambda _: "./a", overwrite=True)
    assert next(node).read() == b"new" and (tmp_path / "precious").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: sn.source([{"a": "x"}]).read_files(), TypeError, "key="),
        (lambda: sn.source([("a", b"")]).decompress(), TypeError, "key=1"),
        (lambda: sn.source([__file__]).decompress(), TypeError, "read_files"),
        (lambda: sn.source([b""]).check_hash("abc"), ValueError, "64 hex digits"),
        (lambda: sn.source([b""]).check_hash("abc", "crc"), ValueError, "algorithm must be"),
        (lambda: sn.source([b""]).check_hash(SHA256), TypeError, "no name"),
        (lambda: sn.source([b""]).save_files("memory://a", str), ValueError, "local folder"),
        (lambda: sn.source([""]).open_files(backend="process"), ValueError, "read_files"),
        (lambda: sn.source([""]).read_files(retry=1), TypeError, "unknown option 'retry'"),
    ],
)
def test_misuse_is_explained(build, error, message):
    with pytest.raises(error, match=message):
        next(build())


@pytest.mark.parametrize("kind", ["png", "bmp"])
def test_a_remote_image_is_downloaded_once_to_be_decoded(kind):
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    Image.fromarray(pixels).save(encoded := io.BytesIO(), kind)
    with serve({"a": encoded.getvalue(), "b": b"junk"}) as server:
        decoded = sn.io.decode_image(locate(server, "a").file())
        assert np.array_equal(decoded.permute(1, 2, 0), pixels) and len(server.requests) == 1
        with pytest.raises(sn.FormatError, match=f"'{server.url}/b'"):
            sn.io.decode_image(locate(server, "b?sig=1").file())
