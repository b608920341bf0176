"""A remote file that is read through the cache.

Whoever first wants a file downloads it at full speed, on a thread, and all its readers follow the
growing copy. So no rank waits for another's consumer, which could be waiting for that rank.
Whenever the cache cannot serve, the stream goes on from the server at the same offset.
"""

import io
import logging
import os
import threading
from dataclasses import replace
from time import monotonic

from spdl_nodes.storage import cache_store
from spdl_nodes.storage.attempts import attempt
from spdl_nodes.storage.cache_store import HEADER_BYTES, Entry, content_bytes, read_header
from spdl_nodes.storage.client import Version, client_for
from spdl_nodes.storage.errors import DownloadError, Offline, changed
from spdl_nodes.storage.options import Storage
from spdl_nodes.storage.remote_stream import BLOCK_BYTES, LazyStream, RemoteStream

_FOLLOW_SECONDS = 0.01
_OFFLINE_SECONDS = 60.0
_HELD_BACK_BYTES = 1 << 16
_log = logging.getLogger("spdl_nodes")
_warned: set[str] = set()
#: By reader and server, until when cached files are used without trying to connect.
_offline_until: dict[tuple[int, str], float] = {}


def _warn_of(entry: Entry, error: OSError) -> None:
    if entry.folder not in _warned:
        _warned.add(entry.folder)
        _log.warning("Some downloads are not kept in %s: %s", entry.folder, error)


class _Download:
    """Copies a stream into the cache. Its thread refers to no reader, so dropping one ends it."""

    def __init__(self, source: RemoteStream, entry: Entry, part: io.FileIO) -> None:
        self.source, self._entry, self._part = source, entry, part
        self._progress = threading.Condition()
        self._thread: threading.Thread | None = None
        self._available, self._has_ended = 0, False
        #: What the server did, as opposed to the disk.
        self.error: Exception | None = None
        #: The block that the cache refused. `source` goes on after it.
        self._refused = memoryview(b"")

    def start(self, version: Version) -> None:
        if version.size is not None and version.size <= BLOCK_BYTES:
            self._run(version)
        else:
            name = "spdl_nodes download"
            self._thread = threading.Thread(None, self._run, name, [version], daemon=True)
            self._thread.start()

    def wait_for(self, position: int) -> int:
        """Return how many bytes may be read there, which is none if the download has ended."""
        with self._progress:
            self._progress.wait_for(lambda: self._available > position or self._has_ended)
            return max(0, self._available - position)

    def read_refused(self, view: memoryview, position: int) -> int:
        block = self._refused[position - self._available :][: len(view)]
        view[: len(block)] = block
        return len(block)

    def join(self) -> None:
        if self._thread not in (None, threading.current_thread()):
            self._thread.join(1.0)

    def _run(self, version: Version) -> None:
        written, count, is_finished = 0, 0, False
        view = memoryview(bytearray(min(version.size or BLOCK_BYTES, BLOCK_BYTES)))
        try:
            while count := self._fill(view):
                self._entry.append(self._part, view[:count])
                written += count
                # A reader that needs no more closes us, so it gets the end only once that is kept.
                self._publish(written - _HELD_BACK_BYTES)
            if self.error is None:
                self._entry.finish(self._part, version.tag)
                is_finished = True
        except OSError as error:
            _warn_of(self._entry, error)
            self._refused = view[:count]
        finally:
            if not is_finished:
                self._entry.abandon()
            cache_store.unlock_and_close(self._part)
            self._publish(written, has_ended=True)

    def _fill(self, view: memoryview) -> int:
        filled = 0
        try:
            while self.error is None and (count := self.source.readinto(view[filled:])):
                filled += count
        except Exception as error:
            self.error = error.with_traceback(None)
        return filled

    def _publish(self, available: int, has_ended: bool = False) -> None:
        with self._progress:
            self._available, self._has_ended = available, has_ended
            self._progress.notify_all()


class CachedStream(LazyStream):
    def __init__(self, url: str, storage: Storage, offset: int, expected: Version | None) -> None:
        super().__init__(url, storage, offset, expected)
        self._file: io.FileIO | None = None
        self._download: _Download | None = None
        self._direct: RemoteStream | None = None

    def _start(self) -> Version:
        storage, client = self._storage, client_for(self._url, self._storage)
        root, limit = str(storage.cache_dir), storage.cache_bytes
        entry = Entry(root, limit, storage.created_ns, client.endpoint, self._url, client.access)
        try:
            found = self._from_cache(entry)
        except OSError as error:
            if error.errno is None:  # Then it is one of ours, about the server.
                raise
            _warn_of(entry, error)
            found = None
        if found is None:
            self._release()
            found = self._go_direct().found()
        if self._expected is not None and not self._expected.matches(found):
            raise changed(self.name, str(self._expected), str(found))
        self._found = found
        return found

    def _from_cache(self, entry: Entry) -> Version | None:
        while True:
            self._release()
            if kept := entry.open():
                self._file, version = kept
                if entry.is_confirmed(self._file) or self._is_current(entry, *kept):
                    return version
                entry.remove()
            elif self._position > BLOCK_BYTES:  # A resume does not download what came before.
                return None
            elif claimed := entry.claim():
                part, is_ours = claimed
                if is_ours:
                    return self._begin_download(entry, part)
                self._file = part
                self._follow(part, -1)
                if begun := read_header(part):
                    is_same = entry.has_our_mark(part) or self._is_current(entry, part, begun)
                    return begun if is_same else None
                if cache_store.is_locked(part):
                    return None

    def _is_current(self, entry: Entry, file: io.FileIO, kept: Version) -> bool:
        url, storage, cancel = self._url, self._storage, self._cancel
        server = storage.created_ns, "/".join(self.name.split("/")[:3])
        may_go_unchecked = entry.has_our_mark(file)
        until = _offline_until.get(server) if may_go_unchecked else None
        if until is not None and monotonic() < until:
            return True
        # A server that has sat out all the retries gets one try from then on, until it is back.
        retries = None if until is None else replace(storage.retries, times=0)
        try:
            now = attempt(lambda client: client.version(url, cancel), url, storage, cancel, retries)
        except Offline as error:
            if not may_go_unchecked:
                raise
            _log.warning("Using cached files without checking that they are current: %s", error)
            _offline_until[server] = monotonic() + _OFFLINE_SECONDS
            return True
        except DownloadError:
            if until is None:
                raise
            _offline_until.pop(server, None)
            return self._is_current(entry, file, kept)
        _offline_until.pop(server, None)
        if is_current := bool(kept.tag) and kept.matches(now):
            entry.confirm(file)
        return is_current

    def _begin_download(self, entry: Entry, part: io.FileIO) -> Version:
        source = RemoteStream(self._url, self._storage, 0, self._expected)
        self._cancel.interrupt_with(source.close)
        try:
            version = source.found()
            try:
                entry.append(part, entry.header(version), coming=version.size or 0)
                self._file = io.FileIO(os.dup(part.fileno()))
                self._download = _Download(source, entry, part)
            except OSError as error:
                _warn_of(entry, error)
                self._direct = source
        finally:
            if self._download is None:
                entry.abandon()
                cache_store.unlock_and_close(part)
        if self._download is not None:
            self._download.start(version)
        return version

    def _follow(self, part: io.FileIO, position: int) -> None:
        """Wait until another's download has passed `position`, has ended, or stands still."""
        size, grew_at = None, 0.0
        while (now := content_bytes(part)) <= position and cache_store.is_locked(part):
            if now != size:
                size, grew_at = now, monotonic()
            elif monotonic() > grew_at + 2 * self._storage.retries.timeout:
                return
            self._cancel.sleep(_FOLLOW_SECONDS)  # Nothing portable wakes us when a file grows.

    def _read(self, view: memoryview) -> int:
        size = (self._found or self._start()).size
        if size is not None and self._position >= size:
            return 0
        if self._file is not None:
            if (count := self._read_copy(self._file, view)) is not None:
                return count
            self._direct = self._download.source if self._download else None
            self._release()
        direct = self._direct or self._go_direct()
        direct.seek(self._position)
        return direct.readinto(view)

    def _read_copy(self, file: io.FileIO, view: memoryview) -> int | None:
        """Return None if the copy stops short of the end."""
        download, position = self._download, self._position
        if download is None:
            self._follow(file, position)
        wanted = view if download is None else view[: download.wait_for(position)]
        self._cancel.check()
        if count := os.preadv(file.fileno(), [wanted], HEADER_BYTES + position):
            return count
        if download is not None:
            if count := download.read_refused(view, position):
                return count
            if download.error is not None:
                raise download.error
        # The header of a finished file has its size, even if the server did not tell.
        version = read_header(file)
        has_ended = version and version.size is not None and position >= version.size
        return 0 if has_ended else None

    def _go_direct(self) -> RemoteStream:
        expected = self._found or self._expected
        self._direct = RemoteStream(self._url, self._storage, self._position, expected)
        self._cancel.interrupt_with(self._direct.close)
        return self._direct

    def _release(self) -> None:
        file, download = self._file, self._download
        self._file = self._download = None
        if file is not None:
            file.close()
        if download is not None:
            download.join()
