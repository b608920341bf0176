"""S3, through the client that s3fs builds. Its own reads would ask again for every block."""

import asyncio
import os
from collections.abc import Coroutine
from typing import Any, TypeVar

import aiohttp
from botocore import exceptions
from botocore.parsers import ResponseParserError
from s3fs import S3FileSystem

from spdl_nodes.storage.cancel import Cancel
from spdl_nodes.storage.client import Body, Client, Page, Version, failure_for
from spdl_nodes.storage.errors import Denied, Failure, Transient, Unreachable, with_type

R = TypeVar("R")

_BLOCK_BYTES = 1 << 20
_CONNECT_ERRORS = (
    exceptions.ConnectTimeoutError,
    exceptions.EndpointConnectionError,
    exceptions.ProxyConnectionError,
)
_NETWORK_ERRORS = (
    OSError,
    aiohttp.ClientError,
    exceptions.ConnectionError,
    exceptions.CredentialRetrievalError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    ResponseParserError,
)


class S3Client(Client):
    finds_credentials = True

    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        super().__init__(options, timeout)
        config = {
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "retries": {"total_max_attempts": 1},
            # Each open stream holds one, so the default of 10 would stall the eleventh for ever.
            "max_pool_connections": 4096,
            **(options.get("config_kwargs") or {}),
        }
        own = {"config_kwargs": config, "skip_instance_cache": True}
        self._filesystem = S3FileSystem(**options | own)

    @property
    def endpoint(self) -> str:
        filesystem = self._filesystem
        given = filesystem.endpoint_url or filesystem.client_kwargs.get("endpoint_url")
        variable = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        return str(given or variable or "")

    def get(self, url: str, offset: int, cancel: Cancel) -> Body:
        asked = self._object(url) | ({"Range": f"bytes={offset}-"} if offset else {})
        found = self._wait(self._call("get_object", asked), cancel)
        start, size = 0, found.get("ContentLength")
        if part := found.get("ContentRange"):
            start, size = int(part.split()[-1].split("-")[0]), int(part.split("/")[1])
        receiver = _Receiver(found["Body"])

        def readinto(view: memoryview) -> int:
            count = 0
            for piece in self._wait(receiver.receive(min(len(view), _BLOCK_BYTES)), cancel):
                view[count : count + len(piece)] = piece
                count += len(piece)
            return count

        def close() -> None:
            self._filesystem.loop.call_soon_threadsafe(found["Body"].close)

        return Body(Version.of(size, found.get("ETag")), start, readinto, close)

    def version(self, url: str, cancel: Cancel) -> Version:
        found = self._wait(self._call("head_object", self._object(url)), cancel)
        return Version.of(found.get("ContentLength"), found.get("ETag"))

    def page(self, folder: str, prefix: str, deep: bool, token: str | None, cancel: Cancel) -> Page:
        bucket, key, _ = self._filesystem.split_path(folder.removesuffix("/"))
        base = f"{key}/" if key else ""
        asked = {"Bucket": bucket, "Prefix": base + prefix} | ({} if deep else {"Delimiter": "/"})
        asked |= {"ContinuationToken": token} if token else {}
        found = self._wait(self._call("list_objects_v2", asked), cancel)
        files = [item["Key"].removeprefix(base) for item in found.get("Contents", ())]
        return Page(files, token=found.get("NextContinuationToken"))

    def _object(self, url: str) -> dict[str, str]:
        bucket, key, _ = self._filesystem.split_path(url)
        version = url.partition("?versionId=")[2]
        if not key:
            raise Failure("it is a bucket; name a file in it, or give a pattern like /*.tar")
        return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

    async def _call(self, operation: str, arguments: dict[str, str]) -> Any:
        filesystem = self._filesystem
        await filesystem.set_session()
        client = await filesystem.get_s3(arguments["Bucket"])
        model = client.meta.service_model.operation_model(
            client.meta.method_to_api_mapping[operation]
        )
        extra = filesystem.s3_additional_kwargs | filesystem.req_kw
        extra = {name: value for name, value in extra.items() if name in model.input_shape.members}
        return await getattr(client, operation)(**extra | arguments)

    def _wait(self, coroutine: Coroutine[Any, Any, R], cancel: Cancel) -> R:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._filesystem.loop)
        cancel.interrupt_with(future.cancel)
        try:
            return future.result()
        except exceptions.ClientError as error:
            about = error.response.get("ResponseMetadata", {})
            code = str(error.response.get("Error", {}).get("Code") or "")
            status, headers = about.get("HTTPStatusCode", 500), about.get("HTTPHeaders", {})
            raise failure_for(status, headers, code if code.isalpha() else "") from None
        except exceptions.NoCredentialsError:
            raise Denied("none were found; for a public bucket, pass {'anon': True}") from None
        except _CONNECT_ERRORS as error:
            raise Unreachable(with_type(error)) from None
        except _NETWORK_ERRORS as error:
            raise Transient(with_type(error)) from None
        finally:
            cancel.interrupt_with(None)
            future.cancel()  # For Ctrl-C.


class _Receiver:
    """Gathers many small reads for each trip to the event loop."""

    def __init__(self, body: Any) -> None:
        self._body = body
        self._error: Exception | None = None

    async def receive(self, wanted: int) -> list[bytes]:
        pieces: list[bytes] = []
        try:
            while wanted and self._error is None and (piece := await self._body.read(wanted)):
                pieces.append(piece)
                wanted -= len(piece)
        except Exception as error:
            self._error = error
        if self._error is not None and not pieces:
            raise self._error
        return pieces


CLIENT = S3Client
