import os
from collections.abc import Mapping
from typing import Any


class File(os.PathLike[str]):
    """A file that has not been read yet. Decoders read it themselves, without the GIL.

    It is path-like, so `open(file)` and `PIL.Image.open(file)` work too.

    >>> sn.File(os.devnull).read()
    b''
    """

    __slots__ = ("path",)
    #: False for a file from a remote folder. `read()` downloads it, and `path` is its URL.
    is_local = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)

    def read(self) -> bytes:
        """Return the file's contents."""
        with open(self.path, "rb") as file:
            return file.read()

    def __fspath__(self) -> str:
        return self.path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"File({self.path!r})"


def unwrapped(value: Any) -> Any:
    """Return the file in a `{"bytes", "path"}`, as Hugging Face stores one, or else `value`."""
    if isinstance(value, Mapping):
        return value.get("bytes") or value.get("path") or value
    return value
