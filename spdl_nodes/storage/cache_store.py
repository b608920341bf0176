"""The folder that `cache_dir=` names. docs/stored_formats.md describes its layout.

Processes agree through `flock`, which the kernel releases when one is killed.
"""

import fcntl
import hashlib
import io
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from spdl_nodes.storage.client import Version
from spdl_nodes.storage.urls import unsigned

FOLDER = "downloads-v1"
HEADER_BYTES = 160
_MAGIC = "spdl_nodes download 1\n"
#: The header ends with a mark of the options under which the server last confirmed the file.
_MARK_BYTES = 16
_MARK_AT = HEADER_BYTES - _MARK_BYTES
_NAME = re.compile(r"[0-9a-f]{40}(\.part)?")
_KEPT_FREE_BYTES = 1 << 30


class CacheFull(OSError):
    pass


def read_header(file: io.FileIO) -> Version | None:
    text = os.pread(file.fileno(), HEADER_BYTES, 0).decode("ascii", "replace")
    if len(text) < HEADER_BYTES or not text.startswith(_MAGIC):
        return None
    return Version.parse(text.split("\n")[1])


def content_bytes(file: io.FileIO) -> int:
    return os.fstat(file.fileno()).st_size - HEADER_BYTES


def is_locked(file: io.FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def unlock_and_close(file: io.FileIO) -> None:
    fcntl.flock(file, fcntl.LOCK_UN)  # A forked child's copy of the descriptor would keep it.
    file.close()


@dataclass
class _Usage:
    bytes: int
    #: No file was last checked before this. It saves a scan when nothing could be evicted.
    oldest_ns: int


class Entry:
    """One URL's place in the cache, as seen by a reader that was built at `since_ns`.

    A file's time of change is when the server last confirmed it. Only files from before `since_ns`
    are evicted: as epochs read everything in turn, evicting the least recent would never hit.
    """

    def __init__(
        self, root: str, limit: int, since_ns: int, endpoint: str, url: str, access: bytes = b""
    ) -> None:
        self.folder, self._limit, self._since_ns = os.path.join(root, FOLDER), limit, since_ns
        identity = f"{endpoint}\n{unsigned(url)}".encode(errors="surrogateescape")
        self._path = os.path.join(self.folder, hashlib.sha256(identity).hexdigest()[:40])
        self._part_path = f"{self._path}.part"
        self._mark = hashlib.sha256(identity + access).hexdigest()[:_MARK_BYTES].encode()

    def header(self, version: Version) -> bytes:
        return f"{_MAGIC}{version}\n".encode().ljust(_MARK_AT, b"\n") + self._mark

    def open(self) -> tuple[io.FileIO, Version] | None:
        """Return the finished download, if there is a sound one."""
        try:
            file = io.FileIO(self._path)
        except FileNotFoundError:
            return None
        version = read_header(file)
        if version is not None and version.size == content_bytes(file):
            return file, version
        file.close()
        self.remove()
        return None

    def has_our_mark(self, file: io.FileIO) -> bool:
        return os.pread(file.fileno(), _MARK_BYTES, _MARK_AT) == self._mark

    def is_confirmed(self, file: io.FileIO) -> bool:
        is_recent = self._since_ns <= os.fstat(file.fileno()).st_mtime_ns <= time.time_ns()
        return is_recent and self.has_our_mark(file)

    def confirm(self, file: io.FileIO) -> None:
        # It may be another user's, or on a read-only disk.
        with suppress(OSError), io.FileIO(self._path, "r+") as writable:
            if os.path.sameopenfile(file.fileno(), writable.fileno()):
                os.pwrite(writable.fileno(), self._mark, _MARK_AT)
                _touch(writable)

    def remove(self) -> None:
        with self._usage() as usage:
            _unlink(self._path, usage)

    def claim(self) -> tuple[io.FileIO, bool] | None:
        """Return the unfinished file, and whether to write it. None if it has been finished."""
        with self._usage() as usage:
            if os.path.exists(self._path):
                return None
            with suppress(FileNotFoundError):
                if is_locked(other := io.FileIO(self._part_path)):
                    return other, False
                other.close()
                _unlink(self._part_path, usage)  # Its writer was killed.
            part = io.FileIO(self._part_path, "x+")
            fcntl.flock(part, fcntl.LOCK_EX)
            return part, True

    def append(self, part: io.FileIO, data: bytes | memoryview, coming: int = 0) -> None:
        """Write `data`, or raise `CacheFull` unless there is room for `coming` more bytes too."""
        needed = len(data) + coming
        if needed > self._limit:
            raise CacheFull(f"a file is larger than cache_bytes={self._limit}")
        if shutil.disk_usage(self.folder).free - needed < _KEPT_FREE_BYTES:
            raise CacheFull("its disk has less than 1 GiB left")
        with self._usage() as usage:
            if usage.bytes + needed > self._limit and usage.oldest_ns < self._since_ns:
                self._evict(usage, needed)
            if usage.bytes + needed > self._limit:
                raise CacheFull(f"it has reached cache_bytes={self._limit}")
            usage.bytes += len(data)
            while data:
                data = data[part.write(data) :]

    def finish(self, part: io.FileIO, tag: str) -> None:
        os.pwrite(part.fileno(), self.header(Version(content_bytes(part), tag)), 0)
        os.fsync(part.fileno())  # Or a power cut could leave a file of zeros under the name.
        _touch(part)
        with self._usage():
            os.replace(self._part_path, self._path)

    def abandon(self) -> None:
        with suppress(OSError), self._usage() as usage:
            _unlink(self._part_path, usage)

    @contextmanager
    def _usage(self) -> Iterator[_Usage]:
        """Hold the lock under which any file is made, grown or removed."""
        os.makedirs(self.folder, exist_ok=True)
        path = os.path.join(self.folder, "usage")
        file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            numbers = file.readall().split()
            if len(numbers) == 2 and all(number.isdigit() for number in numbers):
                usage = _Usage(*map(int, numbers))
            else:
                usage = _Usage(sum(size for _, size, _ in self._scan()), 0)
            # Blank meanwhile, so that whoever follows a killed process counts again.
            os.pwrite(file.fileno(), b" " * 41, 0)
            try:
                yield usage
            finally:
                os.pwrite(file.fileno(), b"%20d %20d" % (usage.bytes, usage.oldest_ns), 0)
        finally:
            unlock_and_close(file)

    def _scan(self) -> list[tuple[int, int, str]]:
        """Return each file's time, size and path, oldest first."""
        found = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _NAME.fullmatch(entry.name):
                        found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        return sorted(found)

    def _evict(self, usage: _Usage, needed: int) -> None:
        files = self._scan()
        usage.bytes, usage.oldest_ns = sum(size for _, size, _ in files), time.time_ns()
        target = self._limit - max(needed, self._limit // 20)  # So that scans are rare.
        for time_ns, _, path in files:
            if path.endswith(".part"):
                with suppress(FileNotFoundError), io.FileIO(path) as part:
                    if not is_locked(part):
                        _unlink(path, usage)
            elif time_ns < self._since_ns and usage.bytes > target:
                _unlink(path, usage)
            else:
                usage.oldest_ns = min(usage.oldest_ns, time_ns)


def _touch(file: io.FileIO) -> None:
    with suppress(OSError):
        os.utime(file.fileno(), ns=(now := time.time_ns(), now))


def _unlink(path: str, usage: _Usage) -> None:
    with suppress(FileNotFoundError):
        size = os.path.getsize(path)
        os.unlink(path)
        usage.bytes = max(0, usage.bytes - size)
