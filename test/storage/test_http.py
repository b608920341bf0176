"""HTTP servers as they come, the retry policy, and Google Drive's pages."""

import base64
import random
import socket
import time
from email.utils import formatdate
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest
from downloads import DATA, LARGE, OTHER, locate, read_exactly, storage_for
from servers import (
    QUICK,
    Fault,
    Server,
    drive_id,
    drive_link,
    running,
    serve,
    serve_drive,
    serve_tls,
)

from spdl_nodes.storage import DownloadError, Location, ObjectChanged, Storage, expand
from spdl_nodes.storage.cancel import Cancel


@pytest.fixture
def server():
    with serve({"a.bin": DATA}) as server:
        yield server


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(Cancel, "sleep", lambda self, seconds: slept.append(seconds))
    slept = []
    return slept


@pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "no ranges"])
@pytest.mark.parametrize("tags", [True, False], ids=["etag", "no etag"])
@pytest.mark.parametrize("chunked", [True, False], ids=["chunked", "length"])
@pytest.mark.parametrize("cached", [True, False], ids=["cached", "direct"])
def test_any_server_continues_an_unchanged_file_and_no_other(
    ranges, tags, chunked, cached, tmp_path
):
    cache = {"cache_dir": tmp_path} if cached else {}
    files = {"a.bin": LARGE, "b.bin": DATA}
    with serve(files, ranges=ranges, tags=tags, chunked=chunked) as server:
        server.fail("a.bin", Fault(cut=0.4), Fault(cut=0.1), Fault(cut=0.9))
        assert locate(server, **cache).read() == LARGE
        with locate(server, **cache).open() as stream:
            version = stream.version
        for offset in (2_000_000, len(LARGE)):
            with locate(server, **cache).open(offset, version) as stream:
                assert stream.read() == LARGE[offset:]
        server.fail("b.bin", Fault(cut=0.4, then=lambda: files.update({"b.bin": OTHER})))
        with pytest.raises(ObjectChanged):
            locate(server, "b.bin", **cache).read()


def test_pythons_own_server_is_listed_and_read(tmp_path):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    (tmp_path / "sub é").mkdir()
    for name in ("a #1?.bin", "sub é/b%20.bin", "c.txt"):
        (tmp_path / name).write_bytes(name.encode())
    with running(Server(tmp_path, partial(Quiet, directory=tmp_path))) as server:
        found = expand(f"{server.url}/**/*.bin", Storage())
        assert [each.read().decode() for each in found] == ["a #1?.bin", "sub é/b%20.bin"]
        with found[0].open(2) as stream:
            assert stream.read() == b"#1?.bin"


def test_progress_renews_the_retries(server):
    server.fail("a.bin", *[Fault(cut=1000)] * 20)
    assert locate(server, retries={**QUICK, "times": 1}).read() == DATA
    assert [request.offset for request in server.gets()] == list(range(0, 21_000, 1000))


@pytest.mark.parametrize("retries", [0, False])
def test_without_retries_a_cut_gives_what_came_and_then_an_error(server, retries):
    server.fail("a.bin", Fault(cut=1000))
    with locate(server, retries=retries).open() as stream:
        assert read_exactly(stream, 1000) == DATA[:1000]
        with pytest.raises(DownloadError, match="299000 bytes before the end"):
            stream.read()


def test_backoff_doubles_up_to_a_cap_with_jitter_of_its_own(server, waits):
    random.seed(0)
    before = random.getstate()
    server.check = lambda request: Fault(503)
    for _ in range(2):
        with pytest.raises(DownloadError, match="attempt 9"):
            locate(server, retries=None).read()
    for wait, longest in zip(waits, [0.25, 0.5, 1, 2, 4, 8, 10, 10] * 2, strict=True):
        assert longest / 2 <= wait <= longest
    assert len(set(waits)) == 16 and random.getstate() == before


def test_retry_after_may_be_a_date_or_nonsense(server, waits):
    values = formatdate(time.time() + 100, usegmt=True), "soon", "-5", "nan", formatdate(0)
    server.fail("a.bin", *(Fault(503, {"Retry-After": value}) for value in values))
    assert locate(server).read() == DATA
    assert 50 < waits[0] < 102 and all(0 < wait < 1 for wait in waits[1:])


def test_the_deadline_ends_retries_and_refuses_a_longer_retry_after(server):
    server.fail("a.bin", Fault(429, {"Retry-After": "3600"}))
    with pytest.raises(DownloadError, match=r"429 Too Many Requests.*deadline of 300"):
        locate(server).read()
    assert len(server.requests) == 1
    server.check = lambda request: Fault(502)
    with pytest.raises(DownloadError, match=r"502 Bad Gateway.*deadline of 0\.1"):
        locate(server, retries={**QUICK, "times": 10**6, "deadline": 0.1}).read()


@pytest.mark.parametrize(
    ("status", "error"),
    [(400, DownloadError), (401, PermissionError), (403, PermissionError), (204, DownloadError)],
)
def test_lasting_statuses_are_not_retried(server, status, error):
    server.fail("a.bin", Fault(status))
    with pytest.raises(error, match=f"HTTP {status}"):
        locate(server).read()
    assert len(server.requests) == 1


def test_a_refused_connection_is_named():
    with socket.socket() as unheard:  # Bound, so that the port is ours, but not listening.
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/a.bin"
        with pytest.raises(DownloadError, match=r"ConnectionRefusedError.*attempt 9"):
            Location(url, Storage(retries=QUICK)).read()


def test_a_dropped_idle_connection_costs_no_retry(server):
    assert locate(server, retries=0).read() == DATA
    server.drop_connections()
    assert locate(server, retries=0).read() == DATA


def test_redirects_keep_the_range_and_leave_credentials_behind(server):
    with serve({}) as front:
        front.check = lambda request: Fault(
            302, {"Location": "/moved" if request.name == "a.bin" else f"{server.url}/a.bin?sig=1"}
        )
        options = {"client_kwargs": {"headers": {"X-Api-Key": "k"}}, "auth": ("me", "pw")}
        with locate(front, storage_options=options).open(5) as stream:
            assert stream.read() == DATA[5:]
        for request in front.requests:
            assert (request.headers["x-api-key"], request.headers["authorization"]) == (
                "k",
                "Basic bWU6cHc=",
            )
        (arrived,) = server.requests
        assert arrived.offset == 5 and not {"x-api-key", "authorization"} & arrived.headers.keys()
        for target, message in (("/a.bin", "more than 10 times"), ("file:///a.bin", "HTTP URL")):
            front.check = lambda request, target=target: Fault(307, {"Location": target})
            with pytest.raises(DownloadError, match=message):
                locate(front).read()


@pytest.mark.parametrize(("written", "meant"), [("p%40ss", "p@ss"), ("p/s#?@s", "p/s#?@s")])
def test_a_password_in_the_url_is_sent(server, written, meant):
    (location,) = expand(server.url.replace("//", f"//me:{written}@") + "/a.bin", Storage())
    assert location.read() == DATA and location.name == f"{server.url}/a.bin"
    sent = server.requests[0].headers["authorization"].split()[1]
    assert base64.b64decode(sent).decode() == f"me:{meant}"


def test_a_line_break_stays_text_in_a_url_and_is_refused_in_a_header(server):
    with pytest.raises(FileNotFoundError):
        locate(server, "a\r\nX-Extra: 1").read()
    with pytest.raises(DownloadError, match="Invalid header value"):
        locate(server, storage_options={"headers": {"A": "1\r\nX-Extra: 1"}}).read()
    assert ["x-extra" in request.headers for request in server.requests] == [False]


def test_an_unknown_certificate_is_refused(tmp_path):
    with serve_tls({"a.bin": DATA}, tmp_path) as server:
        with pytest.raises(DownloadError, match=r"CERTIFICATE_VERIFY_FAILED.*'verify'"):
            locate(server, storage_options={}).read()
        assert locate(server, storage_options={"verify": False}).read() == DATA


def test_http_proxy_is_used(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url.replace("//", "//me:pw@"))
    with socket.socket() as unheard:  # On loopback too, but not at an address that is exempt.
        unheard.bind(("127.0.0.2", 0))
        host = "{}:{}".format(*unheard.getsockname())
        assert Location(f"http://{host}/a.bin", Storage(retries=0)).read() == DATA
    headers = server.requests[0].headers
    assert (headers["host"], headers["proxy-authorization"]) == (host, "Basic bWU6cHc=")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"retries": -1}, ValueError, "retries must be at least 0"),
        ({"retries": {"tries": 1}}, TypeError, "no setting 'tries'"),
        ({"retries": {"timeout": 0}}, ValueError, "above 0 seconds"),
        ({"storage_options": "token"}, TypeError, "must be a dict"),
        ({"storage_options": {"header": {}}}, TypeError, "has no 'header'"),
        ({"cache_bytes": 5}, ValueError, "cache_dir"),
        ({"cache_dir": __file__}, NotADirectoryError, "is a file"),
        ({"cachedir": "x"}, TypeError, "unknown option 'cachedir'"),
    ],
)
def test_bad_options_are_named(server, options, error, message):
    with pytest.raises(error, match=message):
        locate(server, **options).read()


@pytest.mark.parametrize("confirmation", ["form", "cookie", None])
def test_every_form_of_drive_link_passes_the_confirmation(confirmation):
    with serve_drive({"a.html": DATA}, confirmation) as server:
        file_id = drive_id("a.html")
        for link in (
            drive_link("a.html"),
            f"https://drive.google.com/file/u/1/d/{file_id}/edit",
            f"https://drive.google.com/open?id={file_id}",
            f"https://docs.google.com/uc?export=download&id={file_id}",
            f"https://drive.usercontent.google.com/download?id={file_id}&resourcekey=0-abcdefgh",
        ):
            server.fail("a.html", Fault(cut=0.5))
            (location,) = expand(link, storage_for(server))
            assert location.read() == DATA
            assert file_id in location.name and "abcdefgh" not in location.name
        assert "0-abcdefgh" in [request.query.get("resourcekey") for request in server.gets("/uc")]


@pytest.mark.parametrize(
    ("page", "error", "message"),
    [
        ("<title>Google Drive - Quota exceeded</title>", DownloadError, "quota"),
        ('<form action="/signin"><input name="user"></form>', PermissionError, "anyone who has"),
        ('<a href="/uc?confirm=t">Download</a>', DownloadError, "keeps asking"),
    ],
)
def test_drives_pages_never_pass_for_the_file(page, error, message):
    with serve_drive({"a.bin": DATA}) as server:
        server.check = lambda request: Fault(200, {"Content-Type": "text/html"}, page.encode())
        with pytest.raises(error, match=message):
            Location(drive_link("a.bin"), storage_for(server)).read()
        with pytest.raises(DownloadError, match="it is a folder"):
            Location(drive_link(""), storage_for(server)).read()
