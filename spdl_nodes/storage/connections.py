"""Kept-alive HTTP connections.

They are `http.client`'s, because that can receive straight into the caller's buffer, lets another
thread end any wait, and logs no URL. urllib3 copies each byte, and logs signed queries.
"""

import os
import socket
import ssl
from base64 import b64encode
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from spdl_nodes.storage.cancel import Cancel
from spdl_nodes.storage.errors import Failure, Transient, Unreachable, with_type
from spdl_nodes.storage.urls import split_user

_MAX_IDLE = 64
_ENOUGH_BYTES = 1 << 17
_MAX_DRAINED_BYTES = 1 << 16
_NETWORK_ERRORS = (OSError, HTTPException)


def basic_auth(user: str, password: str) -> str:
    return "Basic " + b64encode(f"{user}:{password}".encode()).decode()


def auth_from_url(user_and_password: str) -> str:
    user, _, password = user_and_password.partition(":")
    return basic_auth(unquote(user), unquote(password))


class Connection:
    def __init__(self, http: HTTPConnection, proxy_headers: dict[str, str] | None) -> None:
        self.http = http
        #: None unless requests go to a proxy as they are.
        self.proxy_headers = proxy_headers
        self._socket: socket.socket | None = None

    def connect(self, cancel: Cancel) -> None:
        def open_socket(address: tuple[str, int], timeout: float, *_: Any) -> socket.socket:
            *others, last = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
            for each in others:
                with suppress(OSError):
                    return self._open_socket(each, timeout, cancel)
            return self._open_socket(last, timeout, cancel)

        vars(self.http)["_create_connection"] = open_socket
        try:
            self.http.connect()
        finally:
            del vars(self.http)["_create_connection"]

    def _open_socket(self, address: Any, timeout: float, cancel: Cancel) -> socket.socket:
        if self._socket is not None:
            self._socket.close()
        # `http` gets a duplicate, since TLS takes over the object that it is given.
        self._socket = socket.socket(*address[:3])
        self._socket.settimeout(timeout)
        cancel.check()
        self._socket.connect(address[4])
        cancel.check()
        return self._socket.dup()

    def interrupt(self) -> None:
        if self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.http.close()
        if self._socket is not None:
            self._socket.close()

    __del__ = close


class Response:
    """Once it is read to its end, its connection serves the next request."""

    def __init__(
        self, raw: HTTPResponse, connection: Connection, idle: list[Connection], cancel: Cancel
    ) -> None:
        self.status = raw.status
        self.headers = {name.lower(): value for name, value in raw.getheaders()}
        self.cookies = raw.headers.get_all("set-cookie", [])
        #: The URL that answered, after redirects.
        self.url = ""
        self._raw, self._idle, self._cancel = raw, idle, cancel
        self._connection: Connection | None = connection
        self._left = raw.length
        self._broken: str | None = None

    def readinto(self, view: memoryview) -> int:
        """Give all that came before a break, and raise only at the next call."""
        if self._connection is None:
            return 0
        # TLS gives 16 KiB at a time, which is too little for a trip through all the layers above.
        is_secure = isinstance(self._connection.http, HTTPSConnection)
        enough, count = min(len(view), _ENOUGH_BYTES if is_secure else 1), 0
        try:
            while count < enough and self._left != 0 and self._broken is None:
                count += self._receive(view[count:])
        except _NETWORK_ERRORS as error:
            self._broken = with_type(error)
        self._cancel.check()  # An interrupted socket looks as if it had ended.
        if self._broken is not None and not count:
            raise Transient(self._broken)
        if self._left == 0:
            self.close()
        return count

    def _receive(self, view: memoryview) -> int:
        if self._left is None:
            data = self._raw.read1(min(len(view), _ENOUGH_BYTES))
            view[: len(data)] = data
            self._left = None if data else 0
            return len(data)
        count = self._raw.fp.readinto1(view[: self._left])
        self._left -= count
        if not count:
            self._broken = f"the connection was closed {self._left} bytes before the end"
        return count

    def read(self, limit: int) -> bytes:
        """Return the body, or more than `limit` bytes of it, and close."""
        data, view = bytearray(), memoryview(bytearray(1 << 16))
        try:
            while len(data) <= limit and (count := self.readinto(view)):
                data += view[:count]
        finally:
            self.close()
        return bytes(data)

    def discard(self) -> bytes:
        """Close, but save the connection if the body is short. Return what was read."""
        with suppress(Transient):
            if self._left is None or self._left <= _MAX_DRAINED_BYTES:
                return self.read(_MAX_DRAINED_BYTES)
        self.close()
        return b""

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        self._cancel.interrupt_with(None)
        self._raw.close()
        is_sound = self._left == 0 and not self._raw.will_close and not self._cancel.is_set
        if is_sound and len(self._idle) < _MAX_IDLE:
            self._idle.append(connection)
        else:
            connection.close()


class Connections:
    """Takes no lock: a list's `append` and `pop` are atomic."""

    def __init__(self, timeout: float, verify: Any = True) -> None:
        self._timeout, self._verify = timeout, verify
        self._idle: defaultdict[tuple[str, str], list[Connection]] = defaultdict(list)

    def request(self, method: str, url: str, headers: dict[str, str], cancel: Cancel) -> Response:
        parts = urlsplit(url)
        idle = self._idle[parts.scheme, parts.netloc]
        target = f"{parts.path or '/'}?{parts.query}" if parts.query else parts.path or "/"
        target = quote(target, safe="%/:?=&@!$'()*+,;[]", errors="surrogateescape")
        while True:
            try:
                connection, is_new = idle.pop(), False
            except IndexError:
                connection, is_new = self._new(parts), True
            cancel.interrupt_with(connection.interrupt)
            failure: type[Transient] = Unreachable
            try:
                if is_new:
                    connection.connect(cancel)
                failure = Transient
                to_proxy = connection.proxy_headers
                prefix = "" if to_proxy is None else f"http://{parts.netloc}"
                connection.http.request(method, prefix + target, None, headers | (to_proxy or {}))
                return Response(connection.http.getresponse(), connection, idle, cancel)
            except BaseException as error:
                connection.close()
                if isinstance(error, ssl.SSLCertVerificationError):
                    fix = "to trust a private authority, pass storage_options={'verify': path}"
                    raise Failure(f"{error}; {fix}") from None
                if not isinstance(error, _NETWORK_ERRORS):
                    raise
                # It is no failure that a server has dropped an idle connection.
                if is_new or cancel.is_set or isinstance(error, TimeoutError):
                    raise failure(with_type(error)) from None

    def _new(self, parts: SplitResult) -> Connection:
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise Failure("it is not, or redirects to what is not, an HTTP URL with a host")
        is_secure = parts.scheme == "https"
        address = parts.hostname, parts.port or (443 if is_secure else 80)
        proxy, proxy_headers = _proxy_for(parts)
        if not is_secure:
            http = HTTPConnection(*(proxy or address), timeout=self._timeout)
            return Connection(http, proxy_headers if proxy else None)
        http = HTTPSConnection(*(proxy or address), timeout=self._timeout, context=self._tls)
        if proxy:
            http.set_tunnel(*address, headers=proxy_headers)
        return Connection(http, None)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        trusted = os.environ.get("REQUESTS_CA_BUNDLE") if self._verify is True else self._verify
        if trusted and os.path.isdir(trusted):
            return ssl.create_default_context(capath=trusted)
        context = ssl.create_default_context(cafile=trusted or None)
        if self._verify is False:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif not trusted and "SSL_CERT_FILE" not in os.environ:
            with suppress(ImportError):  # Some builds of Python find no certificates without it.
                import certifi

                context.load_verify_locations(certifi.where())
        return context


def _proxy_for(parts: SplitResult) -> tuple[tuple[str, int] | None, dict[str, str]]:
    url = getproxies().get(parts.scheme)
    if not url or parts.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(parts.netloc):
        return None, {}
    url, user = split_user(url if "://" in url else f"http://{url}")
    proxy = urlsplit(url)
    if proxy.scheme != "http" or not proxy.hostname:
        raise Failure(f"{parts.scheme}_proxy must be an http:// URL, not a {proxy.scheme}:// one")
    headers = {"Proxy-Authorization": auth_from_url(user)} if user else {}
    return (proxy.hostname, proxy.port or 80), headers
