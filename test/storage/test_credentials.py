"""Credentials are renewed when they expire, and shown nowhere."""

import json
import logging
import os

import pytest
from downloads import DATA, LARGE, all_text, locate
from servers import QUICK, Fault, serve, serve_gcs, serve_s3

import spdl_nodes as sn
from spdl_nodes.storage import Location, Storage, expand, redact

SECRET = "hush0hush1hush2"
EXPIRED = Fault(400, body=b"<Error><Code>ExpiredToken</Code><Message>Expired</Message></Error>")
TOKEN_OPTIONS = {
    serve: lambda token: {"headers": {"Authorization": f"Bearer {token}"}},
    serve_s3: lambda token: {"token": token},
    serve_gcs: lambda token: {"token": token},
}


def accept_only(server, token):
    refusal = EXPIRED if server.url.startswith("s3") else Fault(401)
    server.check = lambda request: None if token in repr(request.headers) else refusal


@pytest.mark.parametrize("start", TOKEN_OPTIONS)
def test_a_function_renews_a_token_that_expires_in_mid_file(start):
    tokens = iter(["first-token", "second-token", "third-token"])
    with start({"a.bin": LARGE}) as server:
        accept_only(server, "first-token")
        server.fail("a.bin", None, Fault(cut=0.5, then=lambda: accept_only(server, "second-token")))
        location = locate(
            server, storage_options=lambda: server.options | TOKEN_OPTIONS[start](next(tokens))
        )
        assert location.read() == location.read() == location.read() == LARGE
        assert [request.offset > 0 for request in server.gets()] == [0, 0, 1, 1, 0]
        accept_only(server, "no-token")
        with pytest.raises(PermissionError, match=r"a\.bin"):
            location.read()
        assert len(server.gets()) == 7


def test_s3_reads_a_rewritten_credentials_file(tmp_path, monkeypatch):
    def issue(token):
        keys = "aws_access_key_id=dummy\naws_secret_access_key=dummy"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}\naws_session_token={token}\n")
        accept_only(server, token)

    for name in [name for name in os.environ if name.startswith("AWS_") and "EC2" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    with serve_s3({"a.bin": DATA}) as server:
        location = locate(server, storage_options={"endpoint_url": server.address})
        for token in ("first-token", "second-token"):
            issue(token)
            assert location.read() == DATA


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host:8/a.tar?sig=x#f", "https://host:8/a.tar"),
        ("https://token@host/a@b.tar", "https://host/a@b.tar"),
        ("https://host:8/a@b.tar?mail=c@d", "https://host:8/a@b.tar"),
        ("https://me:p/w@x@host/a", "https://host/a"),
        ("http://[::1]:8/a@b", "http://[::1]:8/a@b"),
        ("https://host/a?opaque", "https://host/a"),
        ("s3://key:se/cret@bucket/a-?.tar", "s3://bucket/a-?.tar"),
        ("az://box/a?sv=1&sig=x", "az://box/a"),
        ("zip://a::ftp://me:pw@host/b.zip", "zip://a::ftp://host/b.zip"),
        ("zip://a::https://host/b.zip?sig=x", "zip://a::https://host/b.zip"),
        ("/data/a?b=c@d", "/data/a?b=c@d"),
    ],
)
def test_redact(url, shown):
    assert redact(url) == shown


FAULTS = {
    "404": [Fault(404)],
    "echo": [Fault(403, body=f"<Error>Bad signature {SECRET}</Error>".encode())],
    "503": [Fault(503)] * 3,
    "reset": [Fault(reset=True)] * 9,
    "cut": [Fault(cut=0)] * 3,
    "bad redirect": [Fault(302, {"Location": f"http://127.0.0.1:port/b?signature={SECRET}"})],
}


def signed(server):
    return server.url.replace("//", f"//me:{SECRET}@") + f"/a.bin?X-Amz-Signature={SECRET}"


@pytest.mark.parametrize("fault", FAULTS)
def test_errors_logs_and_the_cache_hold_no_secret(fault, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    with serve({"a.bin": DATA}) as server:
        options = {"headers": {"X-Key": SECRET}}
        storage = Storage(
            storage_options=options, retries={**QUICK, "times": 2}, cache_dir=tmp_path
        )
        location = Location(signed(server), storage)
        server.fail("a.bin", *FAULTS[fault])
        with pytest.raises(OSError, match=r"127\.0\.0\.1:\d+/a\.bin") as caught:
            location.read()
        server.faults.clear()
        with location.open() as stream:
            shown = [stream, stream.name, stream.version, location, location.file(), storage]
    kept = [(path, path.read_bytes()) for path in tmp_path.glob("*/*")]
    assert len(kept) == 2 and SECRET not in all_text(caught.value) + caplog.text + repr(
        [shown, kept]
    )


def test_a_librarys_message_is_scrubbed():
    with serve_s3({}) as server:
        for address, options in (
            (f"{server.url}/a", server.options | {"token": f"{SECRET}\n{SECRET}"}),
            (f"{server.url}/a", {**server.options, "endpoint_url": f"127.0.0.1/?token={SECRET}"}),
            (f"s3://key:{SECRET}@bucket/a", server.options),
        ):
            with pytest.raises((OSError, ValueError), match="s3://bucket") as caught:
                Location(address, Storage(storage_options=options, retries=0)).read()
            assert SECRET not in all_text(caught.value)


def test_expanding_shows_no_secret():
    with serve({"a.bin": DATA}) as server:
        for name in ("*.tar", "no/*.tar", "{0..9999999}"):
            with pytest.raises((OSError, ValueError)) as caught:
                expand(signed(server).replace("a.bin", name), Storage())
            assert SECRET not in all_text(caught.value)


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_a_graph_shows_no_secret_of_its_items(backend, caplog):
    with serve({"a.bin": DATA}) as server:
        urls = [signed(server), signed(server).replace("a.bin", "b.bin")]
        options = {"workers": 1, "backend": backend, "storage_options": {"auth": ("me", SECRET)}}
        with sn.source(urls).read_files(on_error="skip", max_failures=0, **options) as node:
            assert next(node) == DATA
            state = json.dumps(node.state_dict())
            with pytest.raises(sn.PipelineFailure) as caught:
                next(node)
            text = all_text(caught.value.exceptions[0]) + repr(node.failures())
            assert "b.bin" in text
            assert SECRET not in text + caplog.text + state + repr(node) + repr(node.stats())
