"""From what users write to the files that they mean."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import unquote

from spdl_nodes.storage.attempts import attempt
from spdl_nodes.storage.braces import expand_braces
from spdl_nodes.storage.cancel import Cancel
from spdl_nodes.storage.client import Client, Page, check_supported
from spdl_nodes.storage.errors import DownloadError
from spdl_nodes.storage.location import Location, RemoteFile
from spdl_nodes.storage.options import Storage
from spdl_nodes.storage.urls import is_url, is_web, join, redact, split_query, split_user

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

MAX_DEPTH = 32
_WILDCARD = re.compile(r"[*?\[]")


def expand(paths: Paths, storage: Storage) -> list[Location]:
    """Return the files that a path, URL, glob, brace pattern or list of them stands for.

    Lists and braces keep their order, and a glob's matches are sorted. Local paths become absolute
    and must exist. Only a remote glob makes requests. The result is never empty.
    """
    found: list[Location] = []
    for path in as_list(paths):
        if isinstance(path, RemoteFile):
            found.append(path.location.using(storage))
        else:
            found += (Location(each, storage) for each in _expanded(address_of(path), storage))
    if not found:
        raise ValueError("the list of files is empty; give at least one path or URL")
    return found


def as_list(paths: Paths) -> list[Any]:
    """Return one path or several as a list, in an order that all processes share."""
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        return [paths]
    return sorted(paths, key=str) if isinstance(paths, set | frozenset) else list(paths)


def address_of(path: object) -> str:
    """Return a URL as it is, and anything else as a local path."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"expected a path or a URL, got a {type(path).__name__}")
    text = os.fsdecode(path)
    if text[:7].lower() == "file://":  # `Path.as_uri()` quotes, and fsspec's users do not.
        text = text[7:].removeprefix("localhost")
        return text if os.path.exists(text) else unquote(text)
    if text.startswith("pipe:") and not os.path.exists(text):
        raise ValueError("a pipe: command is never run; give the URL that it would download")
    if re.match(r"(https?|s3|gs|gcs):/[^/]", text) and not os.path.exists(text):
        name = redact(text.replace(":/", "://", 1))
        raise ValueError(f"{name} has lost a slash, as in a pathlib.Path; give a URL as a str")
    return text if is_url(text) else os.path.expanduser(text)


def walk(folder: Location) -> list[str]:
    """Return the paths of all files below a remote folder, relative to it, with slashes, sorted.

    `folder.below(path)` is the location of each.
    """
    return sorted(_listed(folder._address, folder._storage, "", None))


def _expanded(pattern: str, storage: Storage) -> list[str]:
    is_remote = is_url(pattern)
    if is_remote:
        check_supported(pattern)
    names = [pattern] if not is_remote and os.path.exists(pattern) else expand_braces(pattern)
    # `*.{tar,tgz}` needs no file of each kind, but `{train,val}/*` needs both.
    may_lack = "*" in pattern.partition("{")[0]
    found: list[str] = []
    for name in names:
        matches = _remote_matches(name, storage) if is_remote else _local_matches(name)
        if not matches and not may_lack:
            raise _no_file(name)
        found += matches
    if not found:
        raise _no_file(pattern)
    return found


def _no_file(pattern: str) -> FileNotFoundError:
    subject = "no file matches" if "*" in pattern else "there is no file"
    return FileNotFoundError(f"{subject} {redact(pattern)!r}; check the path")


def _local_matches(pattern: str) -> list[str]:
    pattern = os.path.join(os.getcwd(), pattern)  # So that a later chdir does not move the data.
    if os.path.isdir(pattern):
        example = os.path.join(pattern, f"*{_usual_extension(pattern)}")
        raise IsADirectoryError(f"{pattern!r} is a folder; name its files, as in {example!r}")
    if os.path.exists(pattern):
        return [pattern]
    root = os.path.dirname(pattern)
    while not os.path.isdir(root):  # A folder that exists is no pattern, whatever its name holds.
        root = os.path.dirname(root)
    matches = glob.glob(pattern[len(root) :].lstrip(os.sep), root_dir=root, recursive=True)
    paths = (os.path.join(root, match) for match in matches)
    return sorted({path for path in paths if not os.path.isdir(path)})


def _usual_extension(folder: str) -> str:
    extensions = Counter(os.path.splitext(name)[1] for name in os.listdir(folder))
    return max(filter(None, extensions), key=extensions.__getitem__, default="")


def _remote_matches(url: str, storage: Storage) -> list[str]:
    base, query = split_query(url)
    path_start = base.find("/", base.find("://") + 3 + len(split_user(base)[1]))
    wildcard = _WILDCARD.search(base, path_start) if path_start > 0 else None
    if wildcard is None:
        return [url]
    cut = base.rfind("/", 0, wildcard.start()) + 1
    folder, pattern, prefix = base[:cut] + query, base[cut:], base[cut : wildcard.start()]
    if is_web(url):
        if "*" not in pattern:  # Most servers cannot list, and brackets are common in names.
            return [url]
        pattern, prefix = unquote(pattern), unquote(prefix)
    parts = pattern.split("/")
    names = set(_listed(folder, storage, prefix, None if "**" in parts else len(parts)))
    matches = [pattern] if pattern in names else [n for n in names if _matches(n.split("/"), parts)]
    return [join(folder, name) for name in sorted(matches)]


def _matches(names: list[str], parts: list[str]) -> bool:
    """Match as `glob` does, in which no wildcard stands for a leading dot."""
    if not names or not parts:
        return not names and not parts
    is_hidden = names[0].startswith(".") and not parts[0].startswith(".")
    if parts[0] == "**":
        return _matches(names, parts[1:] or ["*"]) or (not is_hidden and _matches(names[1:], parts))
    return not is_hidden and fnmatchcase(names[0], parts[0]) and _matches(names[1:], parts[1:])


def _listed(root: str, storage: Storage, prefix: str, depth: int | None) -> Iterator[str]:
    """Yield at least the files that start with `prefix` and have at most `depth` components."""
    cancel = Cancel()

    def fetch(folder: str, token: str | None, client: Client) -> Page:
        return client.page(folder, prefix if folder == root else "", depth != 1, token, cancel)

    pending: list[tuple[str, str | None]] = [("", None)]
    while pending:
        above, token = pending.pop()
        if (level := above.count("/") + 1) > MAX_DEPTH:
            raise DownloadError(
                f"{redact(root)} has folders over {MAX_DEPTH} deep, as a link in a circle gives"
            )
        folder = join(root, above) if above else root
        page = attempt(partial(fetch, folder, token), folder, storage, cancel)
        # Consoles make an empty object whose name ends with a slash, to stand for a folder.
        yield from (above + name for name in page.files if name and not name.endswith("/"))
        if page.token:
            pending.append((above, page.token))
        if depth is None or level < depth:
            below = (f"{above}{name}/" for name in page.folders)
            pending += ((each, None) for each in below if each.startswith(prefix))
