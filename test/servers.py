"""Servers on loopback: HTTP(S) with faults, and stand-ins for S3, GCS and Google Drive.

    with serve(folder, delay=0.03) as server:       # or a dict of names to bytes
        server.fail("a.tar", Fault(503), Fault(cut=0.4))    # its next two GETs
        read(f"{server.url}/a.tar")
        server.gets("a.tar")                                # what arrived

`serve_s3`, `serve_gcs` and `serve_drive` take the same and can fail in the same ways. Their `.url`
is the folder to read, and `.options` the `storage_options` that keep the client on loopback.
"""

import html
import json
import os
import re
import socket
import ssl
import struct
import subprocess
import threading
import time
import zlib
from collections import defaultdict, deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

# Left alone, the SDKs ask a metadata service, and gcsfs asks Google when a bare token expires.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
os.environ.update(GCSFS_NO_TELEMETRY="true", FETCH_RAW_TOKEN_EXPIRY="false")
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)

#: For `retries=`, so that a test does not sit through real waits.
QUICK = {"backoff": 0.001}


@dataclass
class Fault:
    """What happens to one GET."""

    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    #: Stop after this share of the response's body, or this many bytes if it is an int.
    cut: float | int | None = None
    #: Go silent instead of closing: at `cut`, or else before the headers.
    stall: bool = False
    #: Close with a reset.
    reset: bool = False
    #: Called once the response has been chosen; say, to change the file.
    then: object = None


@dataclass
class Request:
    method: str
    name: str
    query: dict
    headers: dict
    port: int
    time: float

    @property
    def offset(self):
        return int(re.match(r"bytes=(\d+)", self.headers.get("range", "bytes=0"))[1])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        self.server.sockets.add(self.connection)
        with suppress(OSError):
            super().handle()
        self.server.sockets.discard(self.connection)

    def name_of(self, path, query):
        return path[1:]

    def do_GET(self):
        server, parts = self.server, urlsplit(self.path)
        self.route, query = unquote(parts.path), dict(parse_qsl(parts.query))
        headers = {name.lower(): value for name, value in self.headers.items()}
        name = self.name_of(self.route, query)
        request = Request(self.command, name, query, headers, self.client_address[1], time.time())
        server.requests.append(request)
        server.ending.wait(server.delay)
        faults = server.faults[name] if self.command == "GET" else ()
        self.fault = fault = (faults.popleft() if faults else None) or server.check(request)
        self.fault = fault = fault or Fault()
        if fault.status:
            self.reply(fault.status, fault.body, fault.headers)
        elif fault.cut is None and (fault.stall or fault.reset):
            self.break_off()
        else:
            self.answer(request)

    do_HEAD = do_GET

    def answer(self, request):
        if request.name == "" or request.name.endswith("/"):
            children = self.server.children(request.name)
            links = ["?C=N;O=D", "../", "/", *map(quote, children)]
            page = "".join(f'<a href="{link}">link</a>' for link in links)
            self.reply(200 if children else 404, page.encode(), {"Content-Type": "text/html"})
        else:
            self.send_file(request)

    def send_file(self, request, headers=(), tag_header="ETag"):
        server = self.server
        if (found := server.find(request.name)) is None:
            return self.reply(404)
        content, size, tag = found
        headers = dict(headers) | ({tag_header: tag} if server.tags else {})
        if "range" not in request.headers or not server.ranges:
            return self.reply(200, content, headers, 0, size)
        if (start := request.offset) >= size:
            return self.reply(416, b"", {"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        self.reply(206, content, headers, start, size - start)

    def reply(self, status, content=b"", headers=(), start=0, length=None):
        fault, chunked = self.fault, self.server.chunked
        length = len(content) if length is None else length
        self.send_response(status)
        framing = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": length}
        for name, value in (dict(headers) | framing).items():
            self.send_header(name, value)
        if fault.then:
            fault.then()
        self.end_headers()
        if self.command == "HEAD":
            return
        count = int(length * fault.cut) if isinstance(fault.cut, float) else fault.cut
        count = length if count is None else min(count, length)
        if count:
            self.wfile.write(b"%x\r\n" % count if chunked else b"")
            if isinstance(content, Path) and not isinstance(self.connection, ssl.SSLSocket):
                with content.open("rb") as file:
                    self.connection.sendfile(file, start, count)
            else:
                content = content.read_bytes() if isinstance(content, Path) else content
                self.wfile.write(memoryview(content)[start : start + count])
            self.wfile.write(b"\r\n" if chunked else b"")
        if count < length:
            self.break_off()
        elif chunked:
            self.wfile.write(b"0\r\n\r\n")

    def break_off(self):
        self.close_connection = True
        if self.fault.stall:
            self.server.stalled.set()
            self.server.ending.wait(100)
        elif self.fault.reset:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, files, handler, delay=0.0, ranges=True, tags=True, chunked=False):
        super().__init__(("127.0.0.1", 0), handler)
        #: A folder, or a dict of names to bytes. Either may change while it is served.
        self.files = files
        self.delay, self.ranges, self.tags, self.chunked = delay, ranges, tags, chunked
        self.address = self.url = f"http://127.0.0.1:{self.server_port}"
        self.options = {}
        #: Given each request that has no fault waiting. It may return one.
        self.check = lambda request: None
        self.requests, self.faults, self.sockets = [], defaultdict(deque), set()
        self.stalled, self.ending = threading.Event(), threading.Event()

    def server_bind(self):  # Without the look-up of the host's name.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def fail(self, name, *faults):
        """Spoil the next GETs of `name`, one for each fault. None lets one pass."""
        self.faults[name].extend(faults)

    def gets(self, name=None):
        return [r for r in self.requests if r.method == "GET" and name in (None, r.name)]

    def drop_connections(self):
        for each in list(self.sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def names(self):
        if isinstance(self.files, dict):
            return sorted(self.files)
        paths = (path for path in Path(self.files).rglob("*") if path.is_file())
        return sorted(str(path.relative_to(self.files)) for path in paths)

    def children(self, folder):
        below = (name.removeprefix(folder) for name in self.names() if name.startswith(folder))
        return sorted({"".join(name.partition("/")[:2]) for name in below})

    def find(self, name):
        """Return the content or its path, its size and its tag."""
        if isinstance(self.files, dict):
            data = self.files.get(name)
            return None if data is None else (data, len(data), str(zlib.crc32(data)))
        path = Path(self.files, name)
        return (path, path.stat().st_size, str(path.stat().st_mtime_ns)) if path.is_file() else None


@contextmanager
def running(server):
    thread = threading.Thread(target=partial(server.serve_forever, 0.005), daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.ending.set()
        server.shutdown()
        server.drop_connections()
        server.server_close()
        thread.join()


def serve(files, **behaviour):
    """`delay` is for each request; `ranges`, `tags` (ETags) and `chunked` are switches."""
    return running(Server(files, Handler, **behaviour))


def serve_tls(files, scratch):
    """Its certificate is made in the folder `scratch`, and `.options` trusts it."""
    key, certificate = str(scratch / "key.pem"), str(scratch / "certificate.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    names = "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    arguments = [*command.split(), *names.split(), "-keyout", key, "-out", certificate]
    subprocess.run(arguments, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = Server(files, Handler)
    server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
    server.url, server.options = server.url.replace("http", "https"), {"verify": certificate}
    return running(server)


class S3Handler(Handler):
    """Stands before moto, to add faults."""

    def name_of(self, path, query):
        return path[1:].partition("/")[2]

    def answer(self, request):
        moto = HTTPConnection("127.0.0.1", self.server.moto_port)
        moto.request(self.command, self.path, None, dict(self.headers))
        response = moto.getresponse()
        own = ("content-length", "connection", "date", "server")
        headers = {name: value for name, value in response.getheaders() if name.lower() not in own}
        length = int(response.getheader("content-length"))
        self.reply(response.status, response.read(), headers, 0, length)
        moto.close()


@contextmanager
def serve_s3(files, **behaviour):
    """moto, with a copy of `files` in a bucket. `.put(name, data)` changes that."""
    import logging

    from moto.s3.models import s3_backends
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=partial(moto.serve_forever, 0.005), daemon=True).start()
    server = Server(files, S3Handler, **behaviour)
    bucket, store = f"bucket-{os.urandom(4).hex()}", s3_backends["123456789012"]["aws"]
    store.create_bucket(bucket, "us-east-1")
    server.moto_port, server.url = moto.server_port, f"s3://{bucket}"
    server.put = partial(store.put_object, bucket)
    server.options = {"endpoint_url": server.address, "key": "dummy-key", "secret": "dummy-secret"}
    for name in server.names():
        content = server.find(name)[0]
        server.put(name, content.read_bytes() if isinstance(content, Path) else content)
    try:
        with running(server):
            yield server
    finally:
        moto.shutdown()
        moto.server_close()


class GcsHandler(Handler):
    """The JSON API's list, metadata and media requests. A page has two names."""

    def name_of(self, path, query):
        return path.partition("/o/")[2]

    def answer(self, request):
        query = request.query
        if not re.match("(/download)?/storage/v1/b/bucket/o", self.route):
            self.reply(404)
        elif query.get("alt") == "media":
            self.send_file(request, tag_header="x-goog-generation")
        elif request.name:
            _, size, tag = found = self.server.find(request.name) or (None, 0, "")
            about = {"name": request.name, "size": str(size), "generation": tag}
            self.reply(404 if found[0] is None else 200, json.dumps(about).encode())
        else:
            prefix, start = query.get("prefix", ""), int(query.get("pageToken", 0))
            names = [name for name in self.server.names() if name.startswith(prefix)]
            if "delimiter" in query:
                names = [name for name in names if "/" not in name.removeprefix(prefix)]
            page = {"items": [{"name": name} for name in names[start : start + 2]]} if names else {}
            page |= {"nextPageToken": str(start + 2)} if names[start + 2 :] else {}
            self.reply(200, json.dumps(page).encode())


def serve_gcs(files, **behaviour):
    server = Server(files, GcsHandler, **behaviour)
    server.url, server.options = "gs://bucket", {"endpoint_url": server.address, "token": "anon"}
    return running(server)


def drive_id(name):
    return "id" + name.encode().hex()


def drive_link(name):
    kind = "file/d/{}/view" if name and not name.endswith("/") else "drive/folders/{}"
    return f"https://drive.google.com/{kind.format(drive_id(name))}?usp=sharing"


class DriveHandler(Handler):
    """Only the request for a file's content has the file's name, so faults strike that one.

    `server.confirmation` is "form" (today's page), "cookie" (the older one) or None (a small file).
    """

    def name_of(self, path, query):
        self.asked = bytes.fromhex(query.get("id", "id")[2:]).decode()
        is_confirmed = {
            None: True,
            "form": (query.get("confirm"), query.get("uuid")) == ("t", "one&only"),
            "cookie": query.get("confirm") == "x1"
            and self.headers["Cookie"] == "download_warning=x1",
        }[self.server.confirmation]
        return self.asked if path == "/download" and is_confirmed else path

    def answer(self, request):
        server, page = self.server, {"Content-Type": "text/html; charset=utf-8"}
        file_id = drive_id(self.asked)
        if request.name == "/embeddedfolderview":
            entries = "".join(
                f'<div class="flip-entry"><a href="{drive_link(self.asked + name)}"><img alt="x">'
                f'<div class="flip-entry-title">{html.escape(name.rstrip("/"))}</div></a></div>'
                for name in server.children(self.asked)
            )
            self.reply(200, f'<div class="flip-entries">{entries}</div>'.encode(), page)
        elif server.find(self.asked) is None:
            self.reply(404)
        elif request.name == "/uc":
            self.reply(303, b"", {"Location": f"/download?{urlsplit(self.path).query}"})
        elif request.name != "/download":
            kind = page if self.asked.endswith(".html") else {}
            self.send_file(request, {"Content-Disposition": "attachment", **kind}, "Last-Modified")
        elif server.confirmation == "form":
            values = {"id": file_id, "export": "download", "confirm": "t", "uuid": "one&amp;only"}
            inputs = "".join(
                f'<input type="hidden" name="{k}" value="{v}">' for k, v in values.items()
            )
            form = f'<form id="download-form" action="{server.address}/download">{inputs}</form>'
            self.reply(200, f"<title>Virus scan warning</title>{form}".encode(), page)
        else:
            link = f'<a href="/uc?export=download&amp;confirm=x1&amp;id={file_id}">Download</a>'
            self.reply(200, link.encode(), page | {"Set-Cookie": "download_warning=x1; Path=/"})


def serve_drive(files, confirmation="form", **behaviour):
    """`drive_link(name)` is a share link. Never read one without `.options`."""
    server = Server(files, DriveHandler, **behaviour)
    server.confirmation, server.options = confirmation, {"endpoint_url": server.address}
    server.url = drive_link("").partition("?")[0]
    return running(server)
