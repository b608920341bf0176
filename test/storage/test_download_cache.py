"""`cache_dir=`: shared, bounded, atomic and never stale."""

import errno
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import fsspec
import pytest
from downloads import DATA, LARGE, OTHER, locate, put, read_exactly, storage_for
from graphs import eventually, our_threads, start_script
from servers import QUICK, Fault, Handler, Server, running, serve, serve_drive, serve_gcs, serve_s3

from spdl_nodes.storage import Location, Storage, cache_store

FROZEN = Path(__file__).parents[1] / "frozen"


@pytest.fixture
def server():
    with serve({"a.bin": LARGE}) as server:
        yield server


def kept(folder):
    return sorted(path for path in folder.glob("downloads-v1/*") if path.name != "usage")


def used(folder):
    return sum(path.stat().st_size for path in kept(folder))


def reader_script(server, folder, name="a.bin", **options):
    return start_script(
        f"""
        import zlib
        from spdl_nodes.storage import Location, Storage
        storage = Storage(cache_dir={str(folder)!r}, **{options})
        print(zlib.crc32(Location("{server.url}/{name}", storage).read()))
    """,
        fresh=True,
    )


@pytest.mark.parametrize("start", [serve, serve_s3, serve_gcs, serve_drive])
def test_a_reader_downloads_once_and_the_next_one_only_checks(start, tmp_path):
    with start({"a.bin": DATA}) as server:
        location = locate(server, cache_dir=tmp_path)
        assert location.read() == DATA
        server.requests.clear()
        assert location.read() == DATA and not server.requests
        (path,) = kept(tmp_path)
        with path.open("rb") as original:
            assert locate(server, cache_dir=tmp_path).read() == DATA
            assert server.requests
            assert os.fstat(original.fileno()).st_nlink == 1  # It was not replaced.
        put(server, "a.bin", OTHER)
        assert locate(server, cache_dir=tmp_path).read() == OTHER
        assert used(tmp_path) == len(OTHER) + cache_store.HEADER_BYTES


def test_a_new_signature_finds_the_same_copy_and_another_query_does_not(server, tmp_path):
    server.check = lambda request: Fault(403) if request.method == "HEAD" else None
    for query in ("part=1&X-Amz-Signature=1&X-Amz-Date=1", "part=1&X-Amz-Signature=2"):
        assert locate(server, f"a.bin?{query}", cache_dir=tmp_path).read() == LARGE
    assert len(kept(tmp_path)) == 1
    for query in ("part=2&X-Amz-Signature=1", "st=1", "st=2"):
        locate(server, f"a.bin?{query}", cache_dir=tmp_path).read()
    for user in ("one:pw", "one:new", "two:pw"):
        url = server.url.replace("//", f"//{user}@") + "/a.bin"
        Location(url, Storage(cache_dir=tmp_path)).read()
    assert len(kept(tmp_path)) == 6


@pytest.mark.parametrize("start", [serve, serve_s3, serve_gcs, serve_drive])
def test_a_copy_serves_unchecked_when_its_server_cannot_be_reached(start, tmp_path, caplog):
    with start({"a.bin": DATA}) as server:
        locate(server, cache_dir=tmp_path).read()
    assert locate(server, cache_dir=tmp_path).read() == DATA
    assert "without checking" in caplog.text


def test_a_server_that_is_down_excuses_no_other_server_and_no_other_credentials(server, tmp_path):
    with serve({"a.bin": DATA}) as gone:
        for each in (gone, server):
            locate(each, cache_dir=tmp_path).read()
    server.files["a.bin"] = OTHER
    storage = storage_for(server, cache_dir=tmp_path)
    assert [Location(f"{each.url}/a.bin", storage).read() for each in (gone, server)] == [
        DATA,
        OTHER,
    ]
    with pytest.raises(OSError, match="could not read"):
        locate(gone, cache_dir=tmp_path, storage_options={"auth": ("other", "pw")}).read()


@pytest.mark.parametrize("status", [400, 403, 404, 429, 451, 503])
def test_a_server_that_answers_with_an_error_gets_no_copy_served(server, tmp_path, status):
    locate(server, cache_dir=tmp_path).read()
    server.check = lambda request: Fault(status)
    with pytest.raises(OSError, match=f"HTTP {status}"):
        locate(server, cache_dir=tmp_path).read()


@pytest.mark.parametrize("trouble", ["brief", "HEAD"])
def test_a_servers_trouble_leaves_no_file_stale(tmp_path, trouble):
    with serve({"a": b"old", "b": b"old"}) as server:
        for name in "ab":
            locate(server, name, cache_dir=tmp_path).read()
        server.files.update(a=b"new", b=b"new")
        server.requests.clear()
        server.check = {
            "brief": lambda request: Fault(429) if len(server.requests) <= 8 else None,
            "HEAD": lambda request: Fault(500) if request.method == "HEAD" else None,
        }[trouble]
        storage = storage_for(server, cache_dir=tmp_path)
        assert [Location(f"{server.url}/{name}", storage).read() for name in "ab"] == [b"new"] * 2


class ByHeader(Handler):
    def name_of(self, path, query):
        return self.headers.get("Authorization") or self.headers["X-Tenant"]


@pytest.mark.parametrize("header", ["Authorization", "X-Tenant"])
def test_readers_that_the_server_tells_apart_share_no_copy(tmp_path, header):
    with running(Server({"a": LARGE, "b": OTHER}, ByHeader)) as server:
        a, b = (
            locate(server, cache_dir=tmp_path, storage_options={"headers": {header: name}})
            for name in "ab"
        )
        server.fail("a", Fault(cut=0.5, stall=True))
        with a.open() as unfinished:
            unfinished.read(1)
            assert b.read() == OTHER
        assert [each.read() for each in (a, b, a)] == [LARGE, OTHER, LARGE]


def test_a_new_token_asks_once_and_keeps_the_copy(server, tmp_path):
    for token in ("one", "two"):
        options = {"headers": {"Authorization": token}}
        location = locate(server, cache_dir=tmp_path, storage_options=options)
        assert location.read() == location.read() == LARGE
    assert [request.method for request in server.requests] == ["GET", "HEAD"]


def test_a_file_without_a_tag_is_fetched_again_by_each_reader(server, tmp_path):
    server.tags = False
    locate(server, cache_dir=tmp_path).read()
    server.files["a.bin"] = LARGE[::-1]
    assert locate(server, cache_dir=tmp_path).read() == LARGE[::-1]


def test_processes_share_one_download(server, tmp_path):
    server.delay = 0.3
    scripts = [reader_script(server, tmp_path) for _ in range(3)]
    outputs = {script.communicate(timeout=90) for script in scripts}
    assert outputs == {(f"{server.find('a.bin')[2]}\n", "")} and len(server.gets()) == 1


def test_nobody_waits_for_a_reader_that_has_paused(server, tmp_path):
    location = locate(server, cache_dir=tmp_path, retries={"timeout": 1000})
    with location.open() as paused:
        assert read_exactly(paused, 10) == LARGE[:10]
        assert location.read() == LARGE and len(server.requests) == 1
        assert paused.read() == LARGE[10:]


def test_a_reader_that_stops_just_short_of_the_end_leaves_a_copy(server, tmp_path):
    server.files["a.bin"] = LARGE[: (2 << 20) + 100]
    with locate(server, cache_dir=tmp_path).open() as stream:
        read_exactly(stream, (2 << 20) - 10_140)  # A tar's reader has no need of its padding.
    assert [path.suffix for path in kept(tmp_path)] == [""]


def test_a_killed_download_is_never_taken_for_the_file(server, tmp_path):
    server.fail("a.bin", Fault(cut=0.5, stall=True))
    with reader_script(server, tmp_path) as script:
        try:
            eventually(lambda: server.stalled.is_set() and used(tmp_path) > 1 << 20, 60)
            follower = locate(server, cache_dir=tmp_path).open()
            start = read_exactly(follower, 1000)
        finally:
            script.kill()
    assert start + follower.read() == LARGE
    assert [request.offset for request in server.gets()] == [0, 1 << 20]
    assert [path.suffix for path in kept(tmp_path)] == [".part"]
    assert locate(server, cache_dir=tmp_path).read() == LARGE
    assert [path.suffix for path in kept(tmp_path)] == [""]


def test_a_dropped_stream_leaves_no_thread_and_no_part(server, tmp_path):
    server.fail("a.bin", Fault(cut=0.5, stall=True))
    stream = locate(server, cache_dir=tmp_path, retries={"timeout": 100}).open()
    stream.read(10)
    assert [thread for thread in our_threads() if "download" in thread.name]
    del stream
    gc.collect()
    eventually(lambda: not [thread for thread in our_threads() if "download" in thread.name])
    assert not kept(tmp_path)


@pytest.mark.parametrize("chunked", [False, True])
def test_the_bound_holds_and_a_set_that_overflows_it_still_hits(tmp_path, chunked, caplog):
    files = {f"{kind}{n}": DATA[n:] for kind in "ab" for n in range(10)} | {"large": LARGE}
    foreign = tmp_path / "downloads-v1" / "notes.txt"
    with serve(files, chunked=chunked) as server, ThreadPoolExecutor(4) as pool:
        server.check = lambda request: sizes.append(used_now())
        sizes = []

        def used_now():
            entry = cache_store.Entry(str(tmp_path), 1, 0, "", "x")
            with entry._usage():  # So that no file is renamed while they are counted.
                return used(tmp_path)

        def epoch(storage, kind):
            server.requests.clear()
            names = [name for name in files if name[0] == kind]
            locations = [Location(f"{server.url}/{name}", storage) for name in names]
            assert list(pool.map(Location.read, locations)) == [files[name] for name in names]
            return len(server.gets())

        for kind in "ab":  # The second set pushes out the first.
            storage = storage_for(server, cache_dir=tmp_path, cache_bytes=1_300_000)
            assert epoch(storage, kind) == 10
            foreign.touch()
            assert [epoch(storage, kind), epoch(storage, kind)] == [6, 6]
        epoch(storage, "l")
    assert max(sizes) <= 1_300_000 and used(tmp_path) <= 1_300_000 and foreign.exists()
    assert caplog.text.count("not kept") == 1


@pytest.mark.parametrize("damage", ["cut", "header", "usage", "removed"])
def test_a_damaged_cache_is_filled_again(server, tmp_path, damage):
    location = locate(server, cache_dir=tmp_path)
    location.read()
    (path,) = kept(tmp_path)
    if damage == "removed":
        shutil.rmtree(tmp_path)
    else:
        path.write_bytes(
            b"x" + path.read_bytes()[1:] if damage == "header" else path.read_bytes()[:-1]
        )
    if damage == "usage":
        (path.parent / "usage").write_text("nonsense")
    assert location.read() == location.read() == LARGE and len(server.gets()) == 2


def test_a_disk_that_fills_or_cannot_be_written_only_warns(server, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    assert locate(server, cache_dir=tmp_path / "file" / "below").read() == LARGE
    assert "Not a directory" in caplog.text

    def append(entry, part, data, coming=0):
        if part.tell() > 1 << 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(entry, part, data, coming)

    real = cache_store.Entry.append
    monkeypatch.setattr(cache_store.Entry, "append", append)
    assert locate(server, cache_dir=tmp_path).read() == LARGE
    assert len(server.gets()) == 2 and "No space" in caplog.text and not kept(tmp_path)


def test_a_resume_uses_a_copy_but_does_not_make_one(server, tmp_path):
    location = locate(server, cache_dir=tmp_path)
    with location.open(3_000_000) as stream:
        assert stream.read() == LARGE[3_000_000:]
        version = stream.version
    location.read()
    with location.open(3_000_000, version) as stream:
        assert stream.read() == LARGE[3_000_000:]
    assert [request.offset for request in server.requests] == [3_000_000, 0]


def test_a_version_1_cache_and_a_stored_version_are_read(tmp_path):

    shutil.copytree(FROZEN / "downloads_v1", tmp_path, dirs_exist_ok=True)
    memory, url = fsspec.filesystem("memory"), "memory://frozen/a.txt"
    memory.pipe(url, b"ORIGIN")  # The same size and tag, so only the copy can give b"frozen".
    memory.store["/frozen/a.txt"].created = datetime(2000, 1, 1, tzinfo=UTC)
    location = Location(url, Storage(cache_dir=tmp_path, retries=QUICK))
    with location.open(1, "6 bytes, 2000-01-01 00:00:00+00:00") as stream:
        assert stream.read() == b"rozen"
    memory.rm(url)
