"""The files that a reader was given."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from hashlib import blake2b
from typing import Any, TypeVar

from spdl_nodes.storage import Location, Paths, RemoteFile, Storage, expand, is_url, redact
from spdl_nodes.storage.listing import as_list
from spdl_nodes.storage.location import remote_identities

R = TypeVar("R")

_HEAD_BYTES = 4096


class FileSet:
    """A sequence of the files' numbers. Local paths are expanded at once, and URLs when needed."""

    def __init__(self, paths: Paths, storage: Storage) -> None:
        given = as_list(paths)
        self._storage = storage
        self._parts: list[list[Location] | str] = [
            str(path) if is_url(path) else expand(path, storage) for path in given
        ] or [expand([], storage)]
        self.is_local = not any(is_url(path) or isinstance(path, RemoteFile) for path in given)
        first = given[0].path if isinstance(given[0], RemoteFile) else os.fsdecode(given[0])
        #: For labels. It holds no credential.
        self.outline = repr(redact(first)) + (f" and {len(given) - 1} more" if given[1:] else "")

    def __len__(self) -> int:
        return len(self.locations)

    def __getitem__(self, number: int) -> int:
        return number

    @cached_property
    def locations(self) -> list[Location]:
        return [
            location
            for part in self._parts
            for location in (expand(part, self._storage) if isinstance(part, str) else part)
        ]

    @cached_property
    def digest(self) -> str:
        """Stands for the files and their order, on any mount or server. It makes no download."""
        digest, remote = blake2b(digest_size=8), iter(remote_identities(self.locations))
        for location in self.locations:
            if location.is_local:
                digest.update(b"%d " % os.path.getsize(location.name) + _head_of(location))
            else:
                digest.update(ascii(next(remote)).encode())
        return digest.hexdigest()

    def obstacle(self, detect: Callable[[bytes], str | None]) -> str | None:
        """Say why the files cannot be indexed, if so. `detect` names a file's compression."""
        if not self.is_local:
            return f"{self.outline} names remote files"
        for location in self.locations:
            if compression := detect(_head_of(location)):
                return f"{location.name} is compressed with {compression}"
        return None


def side_by_side(function: Callable[[Any], R], files: Sequence[Any], threads: int) -> Iterator[R]:
    """Like `map`, on `threads` if there are any: a look at a file mostly waits for storage."""
    if not threads:
        yield from map(function, files)
        return
    executor = ThreadPoolExecutor(threads, "spdl_nodes index")
    try:
        yield from executor.map(function, files)
    finally:
        executor.shutdown(cancel_futures=True)


def _head_of(location: Location) -> bytes:
    """Return the first bytes of a local file."""
    if not os.path.isfile(location.name) and os.path.exists(location.name):
        raise ValueError(
            f"{location.name} is a pipe or a device, which cannot be read again for another epoch "
            "or a resume; save it to a file, or parse it with a function of sn.io"
        )
    with open(location.name, "rb", buffering=0) as file:
        return file.read(_HEAD_BYTES)
