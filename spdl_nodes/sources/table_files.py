"""The files of a table, which may be a folder as Spark, Hive or pyarrow write one."""

import json
import os
import re
from functools import cached_property
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from spdl_nodes.io import FormatError
from spdl_nodes.io._compression import detect_compression
from spdl_nodes.sources.file_set import FileSet
from spdl_nodes.storage import Location, Paths, RemoteFile, Storage, expand, is_url, redact
from spdl_nodes.storage.listing import address_of, as_list
from spdl_nodes.storage.urls import is_web, split_query

_MARKERS = re.compile(
    r"/(_SUCCESS|_(common_)?metadata|_(committed|started)_\w+|[^/]*\.crc|[^/]*_\$folder\$)\Z"
)
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)\Z")
_HF_CACHE = re.compile(r"/cache-[0-9a-f]{16}[^/]*\.arrow\Z")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_STALE = "whose files include deleted and replaced rows; list the current ones with its library"
#: What shows that reading all of a folder's files would give wrong data.
_REFUSED = {
    r"(\A|/)_delta_log/": f"a Delta Lake table, {_STALE}",
    r"(\A|/)metadata/[^/]*\.metadata\.json\Z": f"an Iceberg table, {_STALE}",
    r"\Adataset_dict\.json\Z": "several splits of a dataset; name the folder of one",
}


class TableFiles(FileSet):
    """Leaves out what writers put beside the data, and reads `name=value` folders as columns."""

    def __init__(self, paths: Paths, storage: Storage, suffixes: tuple[str, ...]) -> None:
        self._suffixes = suffixes
        self._given = [_Given(path) for path in as_list(paths)]
        super().__init__([each.pattern for each in self._given], storage)
        if self.is_local:
            len(self)

    @cached_property
    def locations(self) -> list[Location]:
        found = []
        for given, part in zip(self._given, self._parts, strict=True):
            files = expand(part, self._storage) if isinstance(part, str) else part
            files = self._in_folder(given.root, files) if given.is_folder else files
            files = [file for file in files if not _is_by_product(file.name, given.root)]
            found += [file for file in files if not _HF_CACHE.search(file.name)] or files
        if not found:
            raise FileNotFoundError(f"{self.outline} has no data file; check the path")
        return found

    def _in_folder(self, root: str, files: list[Location]) -> list[Location]:
        names = [file.name.removeprefix(root) for file in files]
        for sign, what in _REFUSED.items():
            if any(re.search(sign, name) for name in names):
                raise ValueError(f"{root} holds {what}")
        shown = [f for f, name in zip(files, names, strict=True) if not _is_hidden(name)]
        shown = _without_leftovers(shown)
        # Hive and Impala give their files no extension.
        return [
            file
            for file in shown
            if _COMPRESSED.sub("", file.name.lower()).endswith(self._suffixes)
            or re.fullmatch(r"[^.]*\d[^.]*", os.path.basename(file.name))
        ] or shown

    def compression(self) -> str | None:
        """Say which file is compressed as a whole. A remote one is judged by its name."""
        if not self.is_local:
            names = (split_query(redact(str(each.pattern)))[0] for each in self._given)
            return next(
                (f"{name} is compressed" for name in names if _COMPRESSED.search(name)), None
            )
        return self.obstacle(detect_compression)

    @cached_property
    def partitions(self) -> dict[str, list[Any]]:
        """For each name in the folders below what was given, its value for each file."""
        roots = zip(*(each.root.split("/")[:-1] for each in self._given), strict=False)
        depth = sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, roots))
        names = (unquote(each.name) if is_web(each.name) else each.name for each in self.locations)
        folders = [name.split("/")[depth:-1] for name in names]
        found = [dict(part.split("=", 1) for part in each if "=" in part[1:]) for each in folders]
        for location, values in zip(self.locations, found, strict=True):
            if values.keys() != found[0].keys():
                raise FormatError(
                    f"{location.name} is partitioned by {list(values)}, but "
                    f"{self.locations[0].name} by {list(found[0])}; read them apart"
                )
        return {unquote(name): _typed([each[name] for each in found]) for name in found[0]}


class _Given:
    """A path as the user wrote it."""

    def __init__(self, path: Any) -> None:
        self.pattern, self.is_folder = path, False
        address = path.path if isinstance(path, RemoteFile) else address_of(path)
        if is_url(address):
            base, query = split_query(address)
            if base.endswith("/") and not isinstance(path, RemoteFile):
                self.pattern, self.is_folder = f"{base}**/*{query}", True
            name = redact(base)
        else:
            name = os.path.join(os.getcwd(), address)
            if os.path.isdir(name):
                name = os.path.join(name, "")
                self.pattern, self.is_folder = f"{name}**/*", True
        fixed = name if os.path.exists(name) else re.split(r"[*?\[{]", name)[0]
        #: The folder that it names in full, with a final slash.
        self.root = fixed[: fixed.rfind("/") + 1]


def _without_leftovers(files: list[Location]) -> list[Location]:
    """Hugging Face's `save_to_disk` lists its files, and does not remove an earlier save's."""
    names = {file.name for file in files}
    leftovers: set[str] = set()
    for file in files:
        folder, _, name = file.name.rpartition("/")
        if name == "state.json" and f"{folder}/dataset_info.json" in names:
            try:
                entries = json.loads(file.read())["_data_files"]
                listed = {f"{folder}/{each['filename']}" for each in entries}
            except (ValueError, LookupError, TypeError):
                raise FormatError(f"{file.name} is damaged; save the dataset again") from None
            if missing := listed - names:
                raise FileNotFoundError(f"{min(missing)} is missing; save the dataset again")
            beside = (each for each in names - listed if os.path.dirname(each) == folder)
            leftovers.update(each for each in beside if each.endswith(".arrow"))
    return [file for file in files if file.name not in leftovers]


def _is_hidden(relative: str) -> bool:
    return any(part.startswith(("_", ".")) and "=" not in part for part in relative.split("/"))


def _is_by_product(name: str, root: str) -> bool:
    return bool(_MARKERS.search(name)) or "/_temporary/" in f"/{name.removeprefix(root)}"


def _typed(texts: list[str]) -> list[Any]:
    """Give whole numbers if nothing is lost by that, as the zero of "007" would be."""
    values = [None if text == _NULL else unquote(text) for text in texts]
    if all(value is None or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in values):
        return [None if value is None else int(value) for value in values]
    return values
