"""Files that have not been opened yet."""

from collections.abc import Iterable

from spdl_nodes.io import File
from spdl_nodes.storage.cached_stream import CachedStream
from spdl_nodes.storage.client import Version
from spdl_nodes.storage.identities import identities
from spdl_nodes.storage.options import Storage
from spdl_nodes.storage.remote_stream import RemoteStream
from spdl_nodes.storage.stream import LocalStream, Stream
from spdl_nodes.storage.urls import is_url, join, redact


class Location:
    """Where one file is, and how to reach it. It is cheap to make, and pickles.

    A pickle holds the credentials, as a worker needs them. Put `name` in states and messages.
    """

    __slots__ = ("_address", "_storage", "is_local", "name")

    def __init__(self, address: str, storage: Storage) -> None:
        self._address, self._storage = address, storage
        self.is_local = not is_url(address)
        #: The path if it is local, and else the URL without credentials or a signature.
        self.name = address if self.is_local else redact(address)

    def open(self, offset: int = 0, version: str | None = None) -> Stream:
        """Return a stream from byte `offset`. For a remote file, the first read makes the request.

        With the `version` of an earlier stream, a file that differs raises `ObjectChanged`.
        """
        if self.is_local:
            return LocalStream(self._address, offset, version)
        kind = RemoteStream if self._storage.cache_dir is None else CachedStream
        expected = None if version is None else Version.parse(version)
        return kind(self._address, self._storage, offset, expected)

    def read(self) -> bytes:
        """Return the whole file."""
        with self.open() as stream:
            return stream.readall()

    def file(self) -> File:
        """Return what users get for this location: a `File`, or a `RemoteFile`."""
        return File(self._address) if self.is_local else RemoteFile(self)

    def below(self, relative: str) -> "Location":
        """Return the location of a path that `walk` gave for this folder."""
        return Location(join(self._address, relative), self._storage)

    def using(self, storage: Storage) -> "Location":
        """Return this location with whichever options `storage` was given."""
        return Location(self._address, storage.over(self._storage))

    def __repr__(self) -> str:
        return f"Location({self.name!r})"


def remote_identities(locations: Iterable[Location]) -> list[str]:
    """Return what tells each of the remote ones from the others. It may hold a secret."""
    return identities([each._address for each in locations if not each.is_local])


class RemoteFile(File):
    """A `File` that `read()` downloads. Its `path` is the URL without credentials."""

    __slots__ = ("location",)
    is_local = False

    def __init__(self, location: Location) -> None:
        self.path, self.location = location.name, location

    def read(self) -> bytes:
        return self.location.read()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteFile) and other.location._address == self.location._address

    def __hash__(self) -> int:
        return hash(self.path)

    def __fspath__(self) -> str:
        raise TypeError(f"{self.path} is remote, so it has no path on this machine; call .read()")
