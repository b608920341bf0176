"""What every kind of storage must do when the network misbehaves."""

import io
import os
import pickle
import random
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from downloads import DATA, LARGE, OTHER, locate, put, read_exactly
from graphs import eventually
from servers import QUICK, Fault, serve, serve_drive, serve_gcs, serve_s3, serve_tls

from spdl_nodes.storage import DownloadError, ObjectChanged

SERVERS = {"http": serve, "s3": serve_s3, "gcs": serve_gcs, "drive": serve_drive}


@pytest.fixture(scope="module", params=[*SERVERS, "https"])
def shared_server(request, tmp_path_factory):
    start = SERVERS.get(
        request.param, lambda files: serve_tls(files, tmp_path_factory.mktemp("tls"))
    )
    with start({}) as server:
        yield server


@pytest.fixture
def server(shared_server):
    put(shared_server, "a.bin", DATA)
    shared_server.requests.clear()
    shared_server.faults.clear()
    shared_server.stalled.clear()
    return shared_server


@pytest.fixture(params=["direct", "cached"])
def cache(request, tmp_path):
    return {"cache_dir": tmp_path} if request.param == "cached" else {}


def offsets(server):
    return [request.offset for request in server.gets("a.bin")]


def test_a_file_takes_one_request_and_opening_takes_none(server, cache):
    with pickle.loads(pickle.dumps(locate(server, **cache))).open() as stream:
        assert not server.requests
        assert read_exactly(stream, 10) + stream.read() == DATA
        assert (stream.size, stream.tell(), stream.read(1)) == (len(DATA), len(DATA), b"")
    assert offsets(server) == [0]


@pytest.mark.parametrize("name", ["empty", "sp ace+é%20&=.bin"])
def test_empty_files_and_odd_names(server, cache, name):
    put(server, name, data := DATA[: len(name) - 5])
    assert locate(server, "", **cache).below(name).read() == data


def test_a_broken_download_goes_on_at_its_offset(server, cache):
    put(server, "a.bin", LARGE)
    server.fail("a.bin", Fault(cut=0.4), Fault(503), Fault(cut=1000), Fault(cut=0.5, reset=True))
    assert locate(server, **cache).read() == LARGE
    first, second, third, *_ = offsets(server)
    lost = 1_400_000 - second  # aiohttp, which S3 uses, drops what it has buffered.
    assert first == 0 and second == third > 0 and (lost == 0 or server.url.startswith("s3"))


def test_a_stalled_download_times_out_and_goes_on(server):
    server.fail("a.bin", Fault(stall=True), Fault(cut=0.4, stall=True))
    assert locate(server, retries={**QUICK, "timeout": 0.15, "times": 100}).read() == DATA
    assert offsets(server)[-1] > 0


def test_a_file_that_changes_midway_fails(server, cache):
    put(server, "a.bin", LARGE)
    server.fail("a.bin", Fault(cut=0.4, then=lambda: put(server, "a.bin", OTHER)))
    received = b""
    with locate(server, **cache).open() as stream, pytest.raises(ObjectChanged, match=r"a\.bin"):
        while piece := stream.read(50_000):
            received += piece
    assert received and LARGE.startswith(received)
    assert locate(server, **cache).read() == OTHER


@pytest.mark.parametrize("offset", [1, 123_456, len(DATA)])
def test_a_stored_version_is_checked_on_resume(server, offset):
    with locate(server).open() as stream:
        version = stream.version
    with locate(server).open(offset, version) as stream:
        assert stream.read() == DATA[offset:]
    assert offsets(server)[1] == offset
    for data in (OTHER, DATA[:1]):
        put(server, "a.bin", data)
        with locate(server).open(offset, version) as stream, pytest.raises(ObjectChanged):
            stream.read()


def test_passing_errors_are_retried(server, cache):
    server.fail("a.bin", *map(Fault, (429, 500, 502, 503, 504)), Fault(reset=True))
    assert locate(server, **cache).read() == DATA
    assert len(offsets(server)) == 7


def test_retry_after_is_obeyed(server):
    server.fail("a.bin", Fault(429, {"Retry-After": "0.2"}))
    assert locate(server).read() == DATA
    first, second = server.gets("a.bin")
    assert second.time - first.time >= 0.2


def test_lasting_errors_keep_their_cause_and_do_not_pass_for_a_missing_file(server, cache):
    server.fail("a.bin", *[Fault(503)] * 9)
    with pytest.raises(DownloadError, match=r"a\.bin: HTTP 503.*attempt 3 .*retries="):
        locate(server, retries={**QUICK, "times": 2}, **cache).read()
    assert len(offsets(server)) == 3


def test_a_404_is_not_retried(server, cache):
    server.fail("a.bin", Fault(404))
    with pytest.raises(FileNotFoundError, match=r"a\.bin.*404"):
        locate(server, **cache).read()
    assert len(offsets(server)) == 1
    with pytest.raises(FileNotFoundError, match="nothing"):
        locate(server, "nothing", **cache).read()


@pytest.mark.parametrize(
    "fault",
    [Fault(stall=True), Fault(cut=0.4, stall=True), Fault(503, {"Retry-After": "200"})],
    ids=["before the headers", "in the body", "in backoff"],
)
def test_close_from_another_thread_ends_any_wait(server, cache, fault):
    server.fail("a.bin", fault)
    stream = locate(server, retries={"timeout": 100}, **cache).open()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(stream.read)
        eventually(lambda: server.stalled.is_set() if fault.stall else offsets(server))
        threading.Event().wait(0.02)
        stream.close()
        assert str(reading.exception(timeout=20)) == "the stream is closed"
    assert len(offsets(server)) == 1
    assert locate(server, **cache).read() == DATA


def test_more_streams_than_a_default_pool_holds_are_open_at_once(server):
    put(server, "large", DATA * 2)
    streams = [locate(server, "large").open() for _ in range(12)]
    assert {stream.read(1) for stream in streams} == {DATA[:1]}
    assert {stream.read() for stream in streams} == {(DATA * 2)[1:]}


def test_zipfile_can_seek_in_a_stream(server, cache):
    members = {str(n): random.Random(n).randbytes(600_000) for n in range(3)}
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    put(server, "a.zip", packed.getvalue())
    with io.BufferedReader(locate(server, "a.zip", **cache).open()) as file:
        archive = zipfile.ZipFile(file)
        assert {name: archive.read(name) for name in "201"} == members


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_its_own_client_and_spares_its_parents(server):
    retries = {"timeout": 77}  # So that the client is a new one.
    location = locate(server, retries=retries)
    put(server, "large", DATA * 30)
    begun = locate(server, "large", retries=retries).open()
    start = begun.read(10)
    assert location.read() == locate(server, retries=retries).read() == DATA
    earlier, parents = server.gets("a.bin")
    assert earlier.port == parents.port  # One client, which keeps its connection.
    if (child := os.fork()) == 0:
        try:
            threading.Timer(60, os._exit, [2]).start()
            begun.close()
            os._exit(location.read() != DATA)
        finally:
            os._exit(3)
    assert os.waitpid(child, 0)[1] == 0
    assert server.gets("a.bin")[-1].port != parents.port
    assert start + begun.read() == DATA * 30 and len(server.gets("large")) == 1
    assert location.read() == DATA
