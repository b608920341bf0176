"""Google Cloud Storage: gcsfs finds and refreshes the credentials, and the bytes come by HTTP."""

import json
import os
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

# Not the default class, which first asks a second service, over gRPC, what kind a bucket is.
from gcsfs.core import GCSFileSystem
from google.auth.exceptions import TransportError

from spdl_nodes.storage.cancel import Cancel
from spdl_nodes.storage.client import Body, Page, Version
from spdl_nodes.storage.errors import Denied, Unreachable, with_type
from spdl_nodes.storage.web import WebClient, read_page


class GcsClient(WebClient):
    finds_credentials = True

    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        super().__init__(options, timeout)
        self._lock = threading.Lock()
        self._made: Any = None

    def _settings(self) -> Mapping[str, Any]:
        return {}

    @property
    def endpoint(self) -> str:
        return super().endpoint or os.environ.get("STORAGE_EMULATOR_HOST", "")

    @property
    def _filesystem(self) -> Any:
        with self._lock:
            if self._made is None:  # "asynchronous" only keeps it from starting an event loop.
                own = {"skip_instance_cache": True, "asynchronous": True}
                self._made = GCSFileSystem(**self.options | own)
            return self._made

    def credentials(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        credentials = self._filesystem.credentials
        try:
            credentials.apply(headers)
        except TransportError as error:
            raise Unreachable(with_type(error)) from None
        except Exception as error:
            raise Denied(with_type(error)) from None
        return headers

    def get(self, url: str, offset: int, cancel: Cancel) -> Body:
        return super().get(self._filesystem.url(url) + self._billing(), offset, cancel)

    def version(self, url: str, cancel: Cancel) -> Version:
        address = self._filesystem.url(url).replace("/download/storage/", "/storage/", 1)
        found = self._json(address.replace("?alt=media", "?alt=json"), cancel)
        # An object that is stored compressed arrives inflated, at another size.
        size = None if found.get("contentEncoding") == "gzip" else int(found["size"])
        return Version.of(size, str(found["generation"]))

    def page(self, folder: str, prefix: str, deep: bool, token: str | None, cancel: Cancel) -> Page:
        bucket, _, key = folder.partition("://")[2].partition("/")
        base = f"{key.removesuffix('/')}/" if key else ""
        query = {"prefix": base + prefix, "fields": "items(name),nextPageToken"}
        query |= ({} if deep else {"delimiter": "/"}) | ({"pageToken": token} if token else {})
        address = f"{self._filesystem.base}b/{quote(bucket)}/o?{urlencode(query, quote_via=quote)}"
        found = self._json(address, cancel)
        files = [item["name"].removeprefix(base) for item in found.get("items", ())]
        return Page(files, token=found.get("nextPageToken"))

    def _json(self, address: str, cancel: Cancel) -> Any:
        return json.loads(read_page(self.request(address + self._billing(), cancel)))

    def _billing(self) -> str:
        payer = self._filesystem.requester_pays
        if not payer:
            return ""
        return (
            f"&userProject={quote(payer if isinstance(payer, str) else self._filesystem.project)}"
        )


CLIENT = GcsClient
