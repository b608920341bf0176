"""Files in a local or remote folder."""

import heapq
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, Unpack

from spdl_nodes.io import File
from spdl_nodes.io._image_formats import EXTENSIONS
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.source import IndexedSource
from spdl_nodes.sources.paths import LabelledPaths, PackedPaths
from spdl_nodes.sources.patterns import Pattern
from spdl_nodes.storage import Location, Storage, StorageOptions, is_url, walk
from spdl_nodes.storage.listing import address_of

_LITTER = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "lost+found",
    "system volume information",
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "icon\r",
}
_VIDEOS = {
    *(".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
}


def list_files(
    root: str | os.PathLike[str], pattern: str = "*", **options: Unpack[StorageOptions]
) -> Node[File]:
    """Return an indexed node of a `File` for each file under `root` that matches `pattern`.

    A pattern without a slash, like `"*.wav"`, matches names at any depth. One with a slash matches
    the path below `root`, where `**` stands for any number of folders. Letter case is ignored.
    The order is sorted, and hidden files and system litter are left out. `root` may be a URL,
    which is listed at once; its files download when they are read.

        sn.list_files("train", "*.jpg").shuffle().map(lambda file: {"image": file})

    Args:
        root: A local folder or a URL.
        pattern: Which files to give.
        options: For a URL: `storage_options`, `retries`, `cache_dir` and `cache_bytes`. See
            docs/storage.md.
    """
    wanted = Pattern(pattern)
    folder = _existing_folder(root, options)
    paths = PackedPaths(folder)
    for path in _walk(folder.name, "") if folder.is_local else _remote_files(folder):
        if wanted.matches(path):
            paths.append(path)
    if not paths:
        raise wanted.unmatched(f"file under {folder.name!r}", "check both")
    return FileList(paths)


def image_folder(root: str | os.PathLike[str], **options: Unpack[StorageOptions]) -> "ClassFolder":
    """Return an indexed node of `{"image": File, "label": int}` for `root/<class>/**/<image>`.

    Classes are numbered by their sorted folder names, which `.classes` lists, and samples come in
    torchvision's order. Hidden files and folders, and system litter, are left out. `root` may be
    a URL, as in `list_files`.

        sn.image_folder("train").shuffle().batch(64).fields(image=[V.RandomResizedCrop(224)])
    """
    return _class_folder(_existing_folder(root, options), "image", EXTENSIONS, "cat/1.jpg")


def video_folder(root: str | os.PathLike[str], **options: Unpack[StorageOptions]) -> "ClassFolder":
    """Return an indexed node of `{"video": File, "label": int}` for `root/<class>/**/<video>`.

    In all else it is like `image_folder`.
    """
    return _class_folder(_existing_folder(root, options), "video", _VIDEOS, "diving/1.mp4")


def _class_folder(
    folder: Location, field: str, extensions: Container[str], example: str
) -> "ClassFolder":
    classes = _files_by_class(folder)
    samples = LabelledPaths(folder, field)
    for label, paths in enumerate(classes.values()):
        for path in paths:
            if os.path.splitext(path)[1].lower() in extensions:
                samples.append(path)
                samples.labels.append(label)
    if not samples:
        raise FileNotFoundError(
            f"found no {field}s in the sub-folders of {folder.name!r}. {field}_folder expects one "
            f"folder for each class, like {example}; for {field}s without classes, use "
            f"sn.list_files(root).map(lambda file: {{{field!r}: file}})."
        )
    return ClassFolder(samples, list(classes))


class FileList(IndexedSource[Any]):
    def _label(self) -> str:
        return f"list_files({self._dataset.root!r}, {self._length()} files)"


class ClassFolder(IndexedSource[dict[str, Any]]):
    """What `image_folder` and `video_folder` return."""

    def __init__(self, samples: LabelledPaths, classes: list[str]) -> None:
        super().__init__(samples)
        #: The class names, in the order of their labels.
        self.classes = classes

    def _label(self) -> str:
        field = self._dataset.field
        return f"{field}_folder({self._dataset.root!r}, {self._length()} {field}s)"


def _existing_folder(root: str | os.PathLike[str], options: StorageOptions) -> Location:
    address, storage = address_of(root), Storage(**options)
    if is_url(address):
        return Location(address, storage)
    # Absolute, so that a later chdir does not move the data.
    folder = os.path.join(os.getcwd(), address)
    if not os.path.exists(folder):
        raise FileNotFoundError(f"there is no folder {folder!r}; check the path")
    if not os.path.isdir(folder):
        raise NotADirectoryError(f"{folder!r} is a file; give the folder that holds the data")
    return Location(folder, storage)


def _files_by_class(folder: Location) -> Mapping[str, Iterable[str]]:
    if folder.is_local:
        root = folder.name
        return {entry.name: _walk(root, entry.name) for entry in _visible(root) if entry.is_dir()}
    classes: dict[str, list[str]] = {}
    for path in _remote_files(folder):
        if "/" in path:
            classes.setdefault(path.partition("/")[0], []).append(path)
    return dict(sorted(classes.items()))


def _remote_files(folder: Location) -> list[str]:
    """Return what `_walk` would give for a local copy."""
    paths = (path for path in walk(folder) if all(map(_is_visible, path.split("/"))))
    return sorted(paths, key=lambda path: path.rpartition("/")[::2])


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


def _visible(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        visible = [entry for entry in found if _is_visible(entry.name)]
    for entry in visible:
        # It may stand for a whole class. One that is named like a file fails when it is read.
        if entry.is_symlink() and "." not in entry.name and not os.path.exists(entry):
            raise FileNotFoundError(
                f"{entry.path!r} links to {os.readlink(entry)!r}, which does not exist; "
                "restore that, or remove the link"
            )
    return sorted(visible, key=lambda entry: entry.name)


def _walk(root: str, start: str) -> Iterator[str]:
    """Yield the files below `start`, relative to `root`, ordered by folder and then by name."""
    pending: list[tuple[str, tuple[Any, ...]]] = [(start, (_identity(root),) if start else ())]
    while pending:
        # Always the least path, since "a b" sorts between "a" and "a/b".
        folder, ancestors = heapq.heappop(pending)
        path = os.path.join(root, folder)
        if (identity := _identity(path)) in ancestors:  # A link back up the tree.
            continue
        prefix = os.path.join(folder, "")
        for entry in _visible(path):
            if entry.is_dir():
                heapq.heappush(pending, (prefix + entry.name, (*ancestors, identity)))
            elif entry.is_file() or not os.path.exists(entry):  # A broken link fails when read.
                yield prefix + entry.name


def _identity(path: str) -> tuple[int, int] | str:
    status = os.stat(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
