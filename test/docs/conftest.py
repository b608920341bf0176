import os
import socket

import pytest
from given_names import common
from servers import serve
from snippet_runner import Session

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Work in an empty folder, which is served on loopback. No other host can be named."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host in ("127.0.0.1", "localhost"), f"a snippet asks for {host}"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.chdir(tmp_path)
    with serve(tmp_path) as running:
        yield running


@pytest.fixture
def session(server, caplog):
    running = Session(common(), server.url, caplog)
    yield running
    running.close()
