"""`write_webdataset`."""

import gzip
import os
import re
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from tqdm.auto import tqdm

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.source import source as as_node
from spdl_nodes.sources.webdataset_encoding import key_of, members_of
from spdl_nodes.storage import saving

_NUMBER = re.compile(r"%(0\d+)?d|\{(?::(0\d+)?d?)?\}")
_TAR_NAME = re.compile(r".*\.(tar|tar\.gz|tgz)")
# Fixed, so that the same samples give the same bytes. GNU tar warns about 0.
_MEMBER_TIME = 946_684_800
_END_BYTES = 2 * tarfile.BLOCKSIZE


def write_webdataset(
    path: str | os.PathLike[str],
    source: Iterable[Mapping[str, Any]] | Any,
    *,
    max_samples: int | None = 10_000,
    max_bytes: int | None = 1 << 30,
    overwrite: bool = False,
    progress: bool = True,
) -> list[str]:
    """Write one epoch of `source` as WebDataset shards, in its order, and return their paths.

    The shards get their names only once all are written, so an error leaves the folder as it was.
    docs/archives.md says how each kind of value is stored.

    >>> import tempfile
    >>> samples = [{"txt": "a", "cls": 1}] * 3
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     shards = write_webdataset(f"{folder}/%02d.tar", samples, max_samples=2, progress=False)
    >>> [os.path.basename(shard) for shard in shards]
    ['00.tar', '01.tar']

    Args:
        path: A name with a place for the number, like `"train-%06d.tar"` or `"train-{:06d}.tgz"`;
            a folder, for `shard-%06d.tar` in it; or the name of one tar, for all the samples.
        source: A node, or what `sn.source` takes, of dicts by extension. `"__key__"` is optional.
        max_samples: The most samples in a shard.
        max_bytes: The largest size of a shard before compression, unless it holds one sample.
        overwrite: Replace shards of this name, and remove those that are left over.
        progress: Show a progress bar.
    """
    names = _Names(saving.local_destination(path))
    for name, limit in (("max_samples", max_samples), ("max_bytes", max_bytes)):
        if limit is not None:
            whole_number(name, limit, least=1)
    if not overwrite and (existing := names.existing()):
        raise FileExistsError(
            f"{existing[0]!r} exists; choose another name, or pass overwrite=True"
        )
    shards: list[_Shard] = []
    with ExitStack() as stack:
        node = source if isinstance(source, Node) else stack.enter_context(as_node(source))
        if node._as_operation()._is_endless():
            raise ValueError("the source never ends; end it with .take(n)")
        bar = tqdm(
            total=_length(node), desc="Writing shards", unit=" samples", disable=not progress
        )
        stack.enter_context(bar)
        keys: set[str] = set()
        for number, sample in enumerate(node):
            key, pieces = _pieces(sample, number)
            size = sum(map(len, pieces))
            if not shards or (
                names.is_numbered and shards[-1].is_full(size, max_samples, max_bytes)
            ):
                if shards:
                    shards[-1].finish()
                shards.append(_Shard(names.path(len(shards))))
                stack.callback(shards[-1].discard)
                keys.clear()
            if key in keys:
                error = ValueError(
                    f"two samples of one shard have the __key__ {key!r}, and could read as one; "
                    "make the keys unique, or leave __key__ out to number the samples"
                )
                raise _noted(error, sample, number)
            keys.add(key)
            shards[-1].add(pieces, size)
            bar.update()
        if not shards:
            raise ValueError("the source gave no samples, so nothing was written")
        shards[-1].finish()
        # All old shards go first: a crash from here on leaves some missing, and never a mixture.
        for old in names.existing() if overwrite and names.is_numbered else ():
            os.unlink(old)
        for shard in reversed(shards):
            shard.publish()
    return [shard.path for shard in shards]


def _length(node: Node[Any]) -> int | None:
    with suppress(TypeError):
        return len(node)
    return None


def _pieces(sample: Any, number: int) -> tuple[str, list[bytes | memoryview]]:
    """Return a sample's key, and its part of a tar."""
    pieces: list[bytes | memoryview] = []
    try:
        key = key_of(sample, number)
        for name, data in members_of(sample, key):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), _MEMBER_TIME
            header = member.tobuf(tarfile.PAX_FORMAT, "utf-8")
            pieces += header, data, bytes(-len(data) % tarfile.BLOCKSIZE)
    except Exception as error:
        _noted(error, sample, number)
        raise
    return key, pieces


def _noted(error: Exception, sample: Any, number: int) -> Exception:
    error.add_note(f"Raised while writing sample {number}, {describe(sample)}.")
    return error


class _Names:
    def __init__(self, path: str) -> None:
        self._folder, name = os.path.split(path)
        is_archive = _NUMBER.search(name) or re.search(r"\.(tar|tgz|zip)\b", name)
        if os.path.isdir(path) or not is_archive:
            self._folder, name = path, "shard-%06d.tar"
        numbers = list(_NUMBER.finditer(name))
        if (
            not _TAR_NAME.fullmatch(name)
            or len(numbers) > 1
            or re.search("[%{*]", _NUMBER.sub("", name))
        ):
            raise ValueError(
                f"{name!r} must end with .tar, .tar.gz or .tgz, and have at most one place for the "
                "shard's number, like 'train-%06d.tar'"
            )
        self.is_numbered = bool(numbers)
        self._before, self._after, self._width = name, "", 0
        for number in numbers:
            self._before, self._after = name[: number.start()], name[number.end() :]
            self._width = int(number[1] or number[2] or 0)

    def path(self, number: int) -> str:
        digits = str(number).zfill(self._width) if self.is_numbered else ""
        return os.path.join(self._folder, self._before + digits + self._after)

    def existing(self) -> list[str]:
        """Return the files that have a name that `path` could give."""
        names = os.listdir(self._folder) if os.path.isdir(self._folder) else []
        middles = (name.removeprefix(self._before).removesuffix(self._after) for name in names)
        possible = {self.path(int(middle) if middle.isdecimal() else 0) for middle in middles}
        return sorted(filter(os.path.lexists, possible))


class _Shard:
    def __init__(self, path: str) -> None:
        self.path, self._samples, self._bytes = path, 0, 0
        self._file = saving.create_beside(path)
        self._zipped = gzip.GzipFile("", "wb", 6, self._file, 0) if path.endswith("gz") else None

    def is_full(self, more: int, max_samples: int | None, max_bytes: int | None) -> bool:
        is_too_large = max_bytes is not None and self._bytes + more + _END_BYTES > max_bytes
        return is_too_large or self._samples == max_samples

    def add(self, pieces: Sequence[bytes | memoryview], size: int) -> None:
        (self._zipped or self._file).writelines(pieces)
        self._samples, self._bytes = self._samples + 1, self._bytes + size

    def finish(self) -> None:
        (self._zipped or self._file).write(bytes(_END_BYTES))
        if self._zipped:
            self._zipped.close()
        saving.flush_to_disk(self._file)
        self._file.close()

    def publish(self) -> None:
        os.replace(self._file.name, self.path)

    def discard(self) -> None:
        with suppress(OSError), closing(self._file):  # A full disk fails the last flush too.
            if self._zipped:
                self._zipped.close()
        with suppress(FileNotFoundError):
            os.unlink(self._file.name)
