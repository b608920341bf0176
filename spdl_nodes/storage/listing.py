"""From what users write to the files that they mean."""

import glob
import os
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from spdl_nodes.storage.braces import expand_braces
from spdl_nodes.storage.location import Location, RemoteFile
from spdl_nodes.storage.options import Storage
from spdl_nodes.storage.urls import is_url

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def expand(paths: Paths, storage: Storage) -> list[Location]:
    """Return the files that a path, URL, glob, brace pattern or list of them stands for.

    Lists and braces keep their order, and a glob's matches are sorted. Local paths become absolute
    and must exist. Only a remote glob makes requests. The result is never empty.
    """
    found: list[Location] = []
    for path in [paths] if isinstance(paths, str | bytes | os.PathLike) else paths:
        if isinstance(path, RemoteFile):
            found.append(path.location)
        elif is_url(path):
            found += (Location(url, storage) for url in expand_braces(str(path)))
        else:
            found += (Location(each, storage) for each in _local(os.fsdecode(path)))
    if not found:
        raise ValueError("the list of files is empty")
    return found


def walk(folder: Location) -> list[str]:
    """Return the paths of all files below a remote folder, relative to it, with slashes, sorted.

    `folder.below(path)` is the location of each.
    """
    raise NotImplementedError


def _local(path: str) -> Iterator[str]:
    path = os.path.expanduser(path.removeprefix("file://"))
    for each in [path] if os.path.exists(path) else expand_braces(path):
        matches = [each] if os.path.exists(each) else sorted(glob.glob(each, recursive=True))
        if not matches:
            raise FileNotFoundError(f"there is no file {each!r}; check the path")
        yield from (os.path.join(os.getcwd(), match) for match in matches)
