"""Builds a file's index once, for all ranks and runs, and again when the file changes."""

import fcntl
import logging
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import blake2b

from spdl_nodes.io import FormatError
from spdl_nodes.io._native_ranges import read_ranges
from spdl_nodes.sources.file_format import Arrays, FileFormat, Index
from spdl_nodes.sources.index_format import (
    VERSION,
    Stamp,
    Summary,
    Unusable,
    read_index,
    read_summary,
    summarize,
    write_index,
)
from spdl_nodes.storage import Location, ObjectChanged
from spdl_nodes.storage.saving import written_beside

_log = logging.getLogger("spdl_nodes")

_BESIDE_THE_DATA = ".spdl_nodes"
_CLOCK_TICK_NS, _COARSE_CLOCK_TICK_NS = 10_000_000, 2_000_000_000
# A rank that is stopped while it builds an index must not stop the others for ever.
_PATIENCE_SECONDS = 600


class Busy(Exception):
    """Somebody else is building the index."""


class IndexCache:
    """The indexes of one format. Any failure to store or load one only costs a scan."""

    def __init__(self, file_format: FileFormat, cache_dir: str | None, thorough: bool) -> None:
        """A `thorough` index ends at the first record that cannot be read."""
        self._format, self._cache_dir = file_format, cache_dir
        self._thorough = thorough and file_format.checks_records
        kind = VERSION, file_format.reader, file_format.index_version, file_format.arguments()
        parses = self._thorough or file_format.skips_records
        self._kind = (*kind, file_format.decoding()) if parses else kind

    def summary(self, location: Location) -> Summary | None:
        """Return what a stored index says of the file, if it is up to date."""
        stamp = stamp_of(location.name)
        for path in self._paths(location):
            with suppress(OSError, Unusable):
                if (summary := read_summary(path)).stamp == stamp:
                    return summary
        return None

    def index(self, location: Location, wait: bool = True) -> tuple[Summary, Arrays, bool]:
        """Return the index of the file as it is now, and whether it is stored.

        Unless it may `wait`, it raises `Busy` if another process or thread is at the same work.
        """
        if stored := self._load(location):
            return *stored, True
        paths = self._paths(location)
        if self._cache_dir is None and not _is_writable(os.path.dirname(location.name)):
            del paths[0]
        with _first_locked(paths, wait) as usable:
            if stored := self._load(location):
                return *stored, True
            summary, arrays = self._build(location)
            if not (is_stored := any(_store(path, summary, arrays) for path in usable)):
                _log.info("cannot store the index of %s; pass cache_dir=", location.name)
            return summary, arrays, is_stored

    def _paths(self, location: Location) -> list[str]:
        folder, name = os.path.split(location.name)
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        outside = os.path.join(self._cache_dir or os.path.join(home, "spdl_nodes"), "indexes")
        paths = [
            os.path.join(folder, _BESIDE_THE_DATA, self._file_name(name, name)),
            os.path.join(outside, self._file_name(name, os.path.normpath(location.name))),
        ]
        return paths if self._cache_dir is None else paths[1:]

    def _file_name(self, name: str, identity: str) -> str:
        digest = blake2b(ascii((identity, self._kind)).encode(), digest_size=8).hexdigest()
        return f"{name[:50]}.{digest}.index"

    def _load(self, location: Location) -> tuple[Summary, Arrays] | None:
        stamp = stamp_of(location.name)
        for path in self._paths(location):
            with suppress(OSError, Unusable):
                if (stored := read_index(path))[0].stamp == stamp:
                    return stored
        return None

    def _build(self, location: Location) -> tuple[Summary, Arrays]:
        stamp = stamp_of(location.name)
        _outlast_tick(stamp)
        with location.open() as stream:
            content = stream.version
        try:
            with open(location.name, "rb") as file:
                index = self._format.scan(file)
        except FormatError as error:
            index = Index(0, {}, str(error))
        if self._thorough and index.count:
            index = self._readable_part(location.name, index)
        if stamp_of(location.name)[:2] != stamp[:2]:
            raise ObjectChanged(
                f"{location.name} changed while it was being indexed; wait until it is written"
            )
        return summarize(index, stamp, content), index.arrays

    def _readable_part(self, path: str, index: Index) -> Index:
        layout = self._format.layout(index.arrays)
        for number in range(index.count):
            spans, make = layout.locate(number, ())
            ((status, parts),) = read_ranges([(path, spans)])
            if isinstance(status, int):
                raise OSError(status, os.strerror(status), path)
            try:
                if parts is None:
                    raise FormatError(f"record {number} is cut off; fetch or write the file again")
                make(parts)
            except FormatError as error:
                return Index(number, index.arrays, str(error))
        return index


def stamp_of(path: str) -> Stamp:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _outlast_tick(stamp: Stamp) -> None:
    """A write in the same tick of the file system's clock as the last one would go unnoticed."""
    tick = _CLOCK_TICK_NS if stamp[2] % 10**9 else _COARSE_CLOCK_TICK_NS
    if 0 <= (age := time.time_ns() - stamp[2]) < tick:
        time.sleep((tick - age) / 1e9)


def _is_writable(folder: str) -> bool:
    # The system lets root write anywhere, but a folder that is marked read-only is meant to be.
    marked = os.stat(folder).st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    return bool(marked) and os.access(folder, os.W_OK)


@contextmanager
def _first_locked(paths: list[str], wait: bool) -> Iterator[list[str]]:
    """Lock the first of `paths` that can be written, and give it with those after it.

    The lock only saves work. Indexes appear by renaming, so two builders do no harm.
    """
    with ExitStack() as stack:
        while paths:
            try:
                os.makedirs(os.path.dirname(paths[0]), exist_ok=True)
                lock = stack.enter_context(open(f"{paths[0]}.lock", "ab", buffering=0))
            except OSError:
                paths = paths[1:]
                continue
            _acquire(lock.fileno(), wait)
            stack.callback(_remove, lock.name)
            break
        yield paths


def _acquire(descriptor: int, wait: bool) -> None:
    pause, deadline = 0.001, time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise Busy from None
        except OSError:  # The file system has no locks.
            return
        time.sleep(pause := min(2 * pause, 0.2))


def _store(path: str, summary: Summary, arrays: Arrays) -> bool:
    try:
        with written_beside(path) as file:
            write_index(file, summary, arrays)
            file.close()
            os.replace(file.name, path)
    except OSError:
        return False
    return True


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
