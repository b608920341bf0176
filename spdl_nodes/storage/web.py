"""HTTP and HTTPS. A folder is an index page, and its files are the links on it."""

import re
from collections.abc import Mapping
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urlencode, urljoin, urlsplit

from spdl_nodes.storage.cancel import Cancel
from spdl_nodes.storage.client import Body, Client, Page, Version, failure_for
from spdl_nodes.storage.connections import Connections, Response, auth_from_url, basic_auth
from spdl_nodes.storage.errors import Failure, Transient, Unreachable
from spdl_nodes.storage.urls import SECRET_NAME, join, split_user

MAX_PAGE_BYTES = 256 << 20
_MAX_REDIRECTS = 10
_OPTIONS = ("headers", "auth", "params", "verify", "timeout", "endpoint_url", "client_kwargs")
_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d+|\*)")


class WebClient(Client):
    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        super().__init__(options, timeout)
        settings = self._settings()
        self._headers = {
            str(name).title(): str(value).strip()  # A token that is read from a file ends a line.
            for name, value in (settings.get("headers") or {}).items()
        }
        if auth := settings.get("auth"):
            self._headers["Authorization"] = basic_auth(*auth[:2])
        self._query = urlencode(settings.get("params") or {}, doseq=True)
        timeout = settings.get("timeout") or timeout
        self._connections = Connections(timeout, settings.get("verify", True))

    def _settings(self) -> Mapping[str, Any]:
        # fsspec's users write some of them inside client_kwargs.
        settings = {**self.options.get("client_kwargs", {}), **self.options}
        if unknown := settings.keys() - _OPTIONS:
            raise TypeError(
                f"storage_options for HTTP has no {min(unknown)!r}; "
                "it takes headers, auth, params, verify and timeout"
            )
        if not isinstance(settings.get("auth") or (), tuple | list):
            raise TypeError("storage_options['auth'] must be a (user, password) pair")
        if not isinstance(settings.get("timeout") or 0, int | float):
            raise TypeError("storage_options['timeout'] must be a number of seconds")
        return settings

    @property
    def endpoint(self) -> str:
        # Without credentials, or a new token would lose every cached copy.
        plain = sorted(pair for pair in self._headers.items() if not SECRET_NAME.search(pair[0]))
        return super().endpoint + self._query + (ascii(plain) if plain else "")

    def credentials(self) -> dict[str, str]:
        return dict(self._headers)

    def request(
        self,
        url: str,
        cancel: Cancel,
        offset: int = 0,
        method: str = "GET",
        cookies: dict[str, str] | None = None,
    ) -> Response:
        """Follow redirects to a successful response. Credentials go only to the first host."""
        url, user = split_user(url)
        if self._query:
            url += ("&" if "?" in url else "?") + self._query
        private = self.credentials() | ({"Authorization": auth_from_url(user)} if user else {})
        public = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
        home = urlsplit(url)
        for _ in range(_MAX_REDIRECTS + 1):
            here = urlsplit(url)
            is_home = here.netloc == home.netloc and here.scheme in (home.scheme, "https")
            headers = {"User-Agent": "spdl_nodes", **(private if is_home else {}), **public}
            if cookies and is_home:
                headers["Cookie"] = "; ".join(cookies.values())
            response = self._connections.request(method, url, headers, cancel)
            if cookies is not None and is_home:
                cookies |= {each.split("=")[0]: each.split(";")[0] for each in response.cookies}
            if response.status in (200, 203, 206):
                response.url = url
                return response
            code = re.search(rb"<Code>(\w{1,40})</Code>", response.discard())
            location = response.headers.get("location")
            if response.status not in (301, 302, 303, 307, 308) or not location:
                raise failure_for(
                    response.status, response.headers, code[1].decode() if code else ""
                )
            # Headers are decoded as Latin-1, which would garble a path in UTF-8.
            location = quote(location, safe="%/:?#=&@!$'()*+,;[]", encoding="latin-1")
            url = split_user(urljoin(url, location))[0]
        raise Failure(f"it redirects more than {_MAX_REDIRECTS} times")

    def get(self, url: str, offset: int, cancel: Cancel) -> Body:
        return body_of(self.request(url, cancel, offset))

    def version(self, url: str, cancel: Cancel) -> Version:
        try:
            body = body_of(self.request(url, cancel, method="HEAD"))
        except Failure as failure:
            must_wait = isinstance(failure, Transient) and failure.retry_after > 0
            if must_wait or isinstance(failure, Unreachable):
                raise
            # A signed URL is good for one method only, and some servers fail at any HEAD.
            return super().version(url, cancel)
        body.close()
        return body.version

    def page(self, folder: str, prefix: str, deep: bool, token: str | None, cancel: Cancel) -> Page:
        response = self.request(join(folder, ""), cancel)
        if not is_html(response):
            response.close()
            raise Failure("it is no index page; name the files, as in shard-{000..099}.tar")
        here = urlsplit(response.url)
        base = _unquoted(here.path).rpartition("/")[0] + "/"
        files: set[str] = set()
        folders: set[str] = set()
        for href, _ in Html.of(read_page(response)).links:
            try:
                link = urlsplit(urljoin(response.url, href))
            except ValueError:
                continue
            path = _unquoted(link.path)
            name, slash, deeper = path.removeprefix(base).partition("/")
            is_child = link.netloc == here.netloc and path.startswith(base) and not deeper
            if is_child and name not in ("", ".", ".."):
                (folders if slash else files).add(name)
        return Page(list(files - folders), list(folders))


def body_of(response: Response) -> Body:
    headers = response.headers
    length = headers.get("content-length", "")
    start, size = 0, int(length) if length.isdecimal() else None
    if response.status == 206:
        if not (match := _RANGE.match(headers.get("content-range", ""))):
            response.close()
            raise Failure("the server sent a part of it, and did not say which")
        start, size = int(match[1]), None if match[2] == "*" else int(match[2])
    tag = headers.get("x-goog-generation") or headers.get("etag") or headers.get("last-modified")
    return Body(Version.of(size, tag), start, response.readinto, response.close)


def is_html(response: Response) -> bool:
    return "html" in response.headers.get("content-type", "").lower()


def read_page(response: Response) -> str:
    data = response.read(MAX_PAGE_BYTES)
    if len(data) > MAX_PAGE_BYTES:
        raise Failure(f"its page is over the limit of {MAX_PAGE_BYTES} bytes")
    return data.decode(errors="surrogateescape")


class Html(HTMLParser):
    """The links and forms of a page."""

    def __init__(self) -> None:
        super().__init__()
        #: Each is its target and its text.
        self.links: list[list[str]] = []
        #: Each is its action and its inputs.
        self.forms: list[tuple[str, dict[str, str]]] = []
        self._in_link = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = {name: value or "" for name, value in attrs}
        if tag == "a" and "href" in values:
            self.links.append([values["href"], ""])
            self._in_link = True
        elif tag == "form":
            self.forms.append((values.get("action", ""), {}))
        elif tag == "input" and self.forms and values.get("name"):
            self.forms[-1][1][values["name"]] = values.get("value", "")

    def handle_endtag(self, tag: str) -> None:
        self._in_link &= tag != "a"

    def handle_data(self, data: str) -> None:
        if self._in_link:
            self.links[-1][1] += data

    @classmethod
    def of(cls, text: str) -> "Html":
        html = cls()
        html.feed(text)
        html.close()
        return html


def _unquoted(path: str) -> str:
    return unquote(path, errors="surrogateescape")


CLIENT = WebClient
