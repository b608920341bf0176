"""Local files that appear whole or not at all."""

import filecmp
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from spdl_nodes.engine.errors import describe
from spdl_nodes.storage.listing import address_of
from spdl_nodes.storage.urls import is_url, redact


def local_destination(path: str | os.PathLike[str]) -> str:
    if is_url(address := address_of(path)):
        raise ValueError(
            f"cannot write to {redact(address)}; write to a local folder, and upload it"
        )
    return os.path.join(os.getcwd(), address)


def is_confined(name: str) -> bool:
    """Tell whether `name` can only be a file below the folder that it is joined to."""
    parts = name.replace("\\", "/").split("/")
    return "\0" not in name and ".." not in parts and parts[0] != "" and parts[-1] not in ("", ".")


def path_below(folder: str, name: object) -> str:
    """Join a name that may come from an archive."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"filename must return a relative path, got {describe(name)}")
    path, root = os.path.join(folder, name), os.path.realpath(folder)
    if is_confined(os.fspath(name)):
        parent = os.path.realpath(os.path.dirname(path))  # A link may lead out too.
        if os.path.commonpath([root, parent]) == root:
            return os.path.normpath(path)
    raise ValueError(
        f"{describe(name)} names no file inside {folder!r}; filename must return a relative path "
        "without '..', so do not pass an archive's names on as they are"
    )


def create_beside(path: str) -> BinaryIO:
    """Return a new file to rename to `path`. It is hidden, so that no glob finds it meanwhile."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    return open(os.path.join(folder, f".{os.urandom(8).hex()}.partial"), "xb")


@contextmanager
def written_beside(path: str) -> Iterator[BinaryIO]:
    """Give `create_beside`'s file, and remove it at the end unless it has been renamed."""
    file = create_beside(path)
    try:
        with file:
            yield file
    finally:
        with suppress(FileNotFoundError):
            os.unlink(file.name)


def flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def save(path: str, blocks: Iterable[bytes | memoryview], overwrite: bool) -> None:
    with written_beside(path) as file:
        file.writelines(blocks)
        file.close()
        if overwrite:
            os.replace(file.name, path)
        elif not _create_as(file.name, path) and not filecmp.cmp(file.name, path, shallow=False):
            raise FileExistsError(
                f"{path!r} exists with other content; give each item a name of its own, or pass "
                "overwrite=True"
            )


def _create_as(source: str, path: str) -> bool:
    try:
        os.link(source, path)  # Unlike a rename, it fails if another worker was first.
    except OSError:
        if os.path.lexists(path):
            return False
        os.replace(source, path)  # This file system has no hard links.
    return True
