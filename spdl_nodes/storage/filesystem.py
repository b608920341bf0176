"""Every other protocol that fsspec knows. A read that has begun cannot be cancelled."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fsspec.core import url_to_fs

from spdl_nodes.storage.cancel import Cancel
from spdl_nodes.storage.client import Body, Client, Page, Version
from spdl_nodes.storage.errors import Denied, Missing, PastTheEnd, Transient, Unreachable, with_type

_TAGS = ("etag", "ETag", "generation", "blob_id", "mtime", "last_modified", "modify", "created")
_NO_CONNECTION = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)


class FilesystemClient(Client):
    """fsspec itself keeps one file system for each set of options, and drops them in a fork."""

    def get(self, url: str, offset: int, cancel: Cancel) -> Body:
        version = self.version(url, cancel)
        if offset and version.size is not None and offset >= version.size:
            raise PastTheEnd
        with _classified():
            filesystem, path = url_to_fs(url, **self.options)
            file = filesystem.open(path, "rb")
            start = file.seek(offset) if offset and file.seekable() else 0

        def readinto(view: memoryview) -> int:
            with _classified():
                data = file.read(len(view))
            view[: len(data)] = data
            return len(data)

        def close(owner: object = filesystem) -> None:  # Some close their files when dropped.
            with suppress(Exception):
                file.close()

        return Body(version, start, readinto, close)

    def version(self, url: str, cancel: Cancel) -> Version:
        with _classified():
            filesystem, path = url_to_fs(url, **self.options)
            filesystem.invalidate_cache(path)
            about = filesystem.info(path)
        tag = next((str(about[name]) for name in _TAGS if about.get(name)), "")
        return Version.of(about.get("size"), tag)

    def page(self, folder: str, prefix: str, deep: bool, token: str | None, cancel: Cancel) -> Page:
        with _classified():
            filesystem, path = url_to_fs(folder, **self.options)
            filesystem.invalidate_cache()
            found = filesystem.find(path, maxdepth=None if deep else 1)
        base = f"{path.rstrip('/')}/" if path else ""
        return Page([name.removeprefix(base) for name in found if name.startswith(base)])


@contextmanager
def _classified() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise Missing(type(error).__name__) from None
    except PermissionError as error:
        raise Denied(with_type(error)) from None
    except (IsADirectoryError, NotADirectoryError):
        raise
    except (OSError, EOFError) as error:
        if isinstance(error, socket.gaierror) or getattr(error, "errno", 0) in _NO_CONNECTION:
            raise Unreachable(with_type(error)) from None
        raise Transient(with_type(error)) from None


CLIENT = FilesystemClient
