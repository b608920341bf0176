"""What each kind of storage provides, and this process's one client for it."""

import hashlib
import importlib.util
import json
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property, lru_cache
from http.client import responses
from importlib import import_module
from time import time
from typing import Any

from spdl_nodes.storage.cancel import Cancel
from spdl_nodes.storage.errors import Denied, Failure, Missing, PastTheEnd, Transient
from spdl_nodes.storage.options import Storage
from spdl_nodes.storage.urls import is_drive, is_web, redact, scheme_of, split_user

_MAX_CLIENTS = 256
_CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


@dataclass(frozen=True)
class Version:
    """What tells one content of a remote file from another. States store its text."""

    size: int | None
    #: An ETag, a generation or a time of change. Empty if the server gives none.
    tag: str

    @classmethod
    def of(cls, size: int | None, tag: str | None) -> "Version":
        tag = (tag or "").removeprefix("W/").replace('"', "")
        if len(tag) > 80 or not (tag.isascii() and tag.isprintable()):
            tag = hashlib.sha256(ascii(tag).encode()).hexdigest()
        return cls(size, tag)

    @classmethod
    def parse(cls, text: str) -> "Version":
        size, _, tag = text.partition(" bytes")
        return cls(int(size) if size.isdecimal() else None, tag.removeprefix(", "))

    def matches(self, other: "Version") -> bool:
        sizes = self.size, other.size
        return self.tag == other.tag and (None in sizes or self.size == other.size)

    def __str__(self) -> str:
        return f"{'?' if self.size is None else self.size} bytes, {self.tag}".removesuffix(", ")


@dataclass
class Body:
    """A response that is being received."""

    version: Version
    #: The offset of its first byte, which is 0 if the server ignores ranges.
    start: int
    readinto: Callable[[memoryview], int]
    close: Callable[[], None]


@dataclass
class Page:
    """Part of a folder's listing. Names are relative to the folder."""

    files: list[str]
    folders: list[str] = field(default_factory=list)
    #: What to ask with for the next page.
    token: str | None = None


class Client:
    """Makes single attempts, from any thread, and raises a `Failure` for those that fail."""

    #: Whether a new client may find other credentials, in the environment or in a file.
    finds_credentials = False

    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        self.options, self.timeout = options, timeout

    @property
    def endpoint(self) -> str:
        """What decides, beside a URL, which file that is."""
        return str(self.options.get("endpoint_url") or self.options.get("account_name") or "")

    @cached_property
    def access(self) -> bytes:
        """Stands for all the options. A server may give other credentials another file."""
        try:
            text = json.dumps(self.options, sort_keys=True, default=repr)
        except (TypeError, ValueError):
            text = ascii(self.options)
        return hashlib.sha256(text.encode()).digest()

    def get(self, url: str, offset: int, cancel: Cancel) -> Body:
        raise NotImplementedError

    def version(self, url: str, cancel: Cancel) -> Version:
        body = self.get(url, 0, cancel)
        body.close()
        return body.version

    def page(self, folder: str, prefix: str, deep: bool, token: str | None, cancel: Cancel) -> Page:
        """List `folder`. Only names with `prefix` are needed; with `deep`, those at any depth."""
        raise NotImplementedError


def failure_for(status: int, headers: Mapping[str, str], code: str = "") -> Failure:
    """Classify an HTTP status. `headers` has its names in lower case; `code` is the service's."""
    reason = f"HTTP {status} {code or responses.get(status, '')}".rstrip()
    if status in (404, 410):
        return Missing(reason)
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken", "TokenRefreshRequired"):
        return Denied(reason)
    if status == 416:
        return PastTheEnd(reason)
    is_lasting = status in (501, 505) or (status < 500 and status not in (408, 425, 429))
    if is_lasting and code != "RequestTimeout":
        return Failure(reason)
    wait = headers.get("retry-after", "").strip()
    if date := parsedate_tz(wait):
        now = parsedate_tz(headers.get("date", ""))  # The two clocks may differ.
        return Transient(reason, mktime_tz(date) - (mktime_tz(now) if now else time()))
    return Transient(reason, float(wait) if wait.replace(".", "", 1).isdecimal() else 0.0)


@lru_cache(maxsize=256)  # Every read asks.
def kind_of(url: str) -> str:
    """Return the module of this package that serves `url`."""
    if is_web(url):
        return "drive" if is_drive(url) else "web"
    return _CLOUDS.get(url.partition("://")[0].lower(), "filesystem")


def check_supported(url: str) -> None:
    """Raise the error that every request for `url` would, without making one."""
    kind = kind_of(url)
    if kind in ("s3", "gcs"):
        if not importlib.util.find_spec(f"{kind}fs"):
            raise ImportError(
                f"reading {redact(url)} needs {kind}fs; pip install 'spdl_nodes[{kind}]'"
            )
        if split_user(url)[1]:
            raise ValueError(f"give the credentials for {redact(url)} in storage_options=")
    elif kind == "filesystem":
        import_module("fsspec").get_filesystem_class(scheme_of(url))


_clients: dict[tuple[str, bytes, float], Client] = {}
_lock = threading.RLock()
# A child must neither use nor finalise these: it shares their connections with its parent.
_inherited: list[Client] = []


def client_for(url: str, storage: Storage, refused: Client | None = None) -> Client:
    """Return this process's client. If that is still `refused`, make a new one."""
    key = kind, _, timeout = kind_of(url), storage.client_key, storage.retries.timeout
    if (client := _clients.get(key)) is not None and client is not refused:
        return client
    check_supported(url)
    with _lock:
        if (client := _clients.get(key)) is None or client is refused:
            make: type[Client] = import_module(f"spdl_nodes.storage.{kind}").CLIENT
            client = _clients[key] = make(storage.client_options(), timeout)
            if len(_clients) > _MAX_CLIENTS:
                del _clients[next(iter(_clients))]
        return client


def _forget_clients() -> None:
    global _lock
    _lock = threading.RLock()
    _inherited.extend(_clients.values())
    _clients.clear()


os.register_at_fork(after_in_child=_forget_clients)
