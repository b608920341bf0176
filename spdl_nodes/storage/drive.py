"""Files and folders that are shared on Google Drive with anyone who has the link."""

import re
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urljoin, urlsplit

from spdl_nodes.storage.cancel import Cancel
from spdl_nodes.storage.client import Body, Client, Page, Version
from spdl_nodes.storage.errors import Denied, Failure, Missing
from spdl_nodes.storage.urls import is_drive
from spdl_nodes.storage.web import Html, WebClient, body_of, is_html, read_page

_FILE = re.compile(r"/file/(?:u/\d+/)?d/([\w-]+)")
_FOLDER = re.compile(r"/folders/([\w-]+)/?(.*)")
_PRIVATE = "Google Drive asks to sign in; share it with anyone who has the link"

#: The query that names a file or folder: its id, and for some old ones a resource key.
Handle = dict[str, str]


class DriveClient(WebClient):
    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        super().__init__(options, timeout)
        self._host = str(options.get("endpoint_url") or "https://drive.google.com").rstrip("/")
        self._folders: dict[str, dict[str, Handle]] = {}

    def get(self, url: str, offset: int, cancel: Cancel) -> Body:
        query = urlencode({"export": "download", **self._resolve(url, False, cancel)})
        url = f"{self._host}/uc?{query}"
        cookies: dict[str, str] = {}
        for _ in range(3):
            response = self.request(url, cancel, offset, cookies=cookies)
            if not is_html(response) or "content-disposition" in response.headers:
                return body_of(response)
            url = self._confirmation(response.url, read_page(response))
        raise Failure("Google Drive keeps asking to confirm the download")

    def version(self, url: str, cancel: Cancel) -> Version:
        return Client.version(self, url, cancel)  # Only a GET leads past the confirmation.

    def page(self, folder: str, prefix: str, deep: bool, token: str | None, cancel: Cancel) -> Page:
        names = self._list(self._resolve(folder, True, cancel), cancel)
        folders = [name[:-1] for name in names if name.endswith("/")]
        return Page([name for name in names if not name.endswith("/")], folders)

    def _confirmation(self, url: str, text: str) -> str:
        """Return where "Download anyway" leads, on the page that stands before a large file."""
        html = Html.of(text)
        targets = [
            f"{action}{'&' if '?' in action else '?'}{urlencode(inputs)}"
            for action, inputs in html.forms
        ]
        for target in targets + [href for href, _ in html.links]:
            target = urljoin(url, target)
            is_own = target.startswith(f"{self._host}/") or (
                is_drive(self._host) and is_drive(target)
            )
            if "confirm=" in target and is_own:
                return target
        if re.search("quota exceeded|too many users", text, re.IGNORECASE):
            raise Failure(
                "Google Drive's download quota for it is used up; try again in a day, and use "
                "cache_dir= to download it only once"
            )
        raise Denied(_PRIVATE)

    def _resolve(self, url: str, is_folder: bool, cancel: Cancel) -> Handle:
        folder = _FOLDER.search(urlsplit(url).path)
        names = [unquote(name) for name in folder[2].split("/") if name] if folder else []
        if folder and not names and not is_folder:
            raise Failure("it is a folder; give it to sn.list_files, or end its path with /*.tar")
        handle = _handle(url)
        if handle is None:
            raise Failure("it is no share link of a file or a folder, like /file/d/ID/view")
        for depth, name in enumerate(names, start=1):
            key = f"{name}/" if is_folder or depth < len(names) else name
            if key not in (children := self._folders.get(handle["id"], {})):
                children = self._list(handle, cancel)
            if key not in children:
                raise Missing(f"the folder holds no {name!r}")
            handle = children[key]
        return handle

    def _list(self, folder: Handle, cancel: Cancel) -> dict[str, Handle]:
        """Return a folder's children by name. That of a folder ends with a slash."""
        text = read_page(
            self.request(f"{self._host}/embeddedfolderview?{urlencode(folder)}", cancel)
        )
        if "flip-entries" not in text:
            raise Denied(_PRIVATE)
        children: dict[str, Handle] = {}
        for href, title in Html.of(text).links:
            # Documents and sheets have other links, and no bytes to download.
            if (_FILE.search(href) or _FOLDER.search(href)) and (handle := _handle(href)):
                name = title.strip().replace("/", "_") + ("/" if _FOLDER.search(href) else "")
                if children.setdefault(name, handle) != handle:
                    raise Failure(f"the folder holds {name!r} twice; rename or remove one")
        self._folders[folder["id"]] = children
        return children


def _handle(url: str) -> Handle | None:
    parts = urlsplit(url)
    handle = {
        name: value for name, value in parse_qsl(parts.query) if name in ("id", "resourcekey")
    }
    if match := _FOLDER.search(parts.path) or _FILE.search(parts.path):
        handle["id"] = match[1]
    return handle if "id" in handle else None


CLIENT = DriveClient
