"""Where `cache` keeps items. It keeps copies, so changing an item cannot reach them."""

import copy
import json
import logging
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine import pickling
from spdl_nodes.engine.seeds import Ints
from spdl_nodes.io import FormatError
from spdl_nodes.io._arrow import deserialized, is_table, serialized
from spdl_nodes.nodes import cache_format

_log = logging.getLogger("spdl_nodes")

_FILE_NAME = "cache.sqlite"
_PAGE_BYTES = 4096
_FLUSH_SECONDS, _FLUSH_BYTES = 1.0, 1 << 23
_LOCK_SECONDS = 120


class Shelf(Protocol):
    """The items of one graph, by number. One stream uses it."""

    def holds(self, numbers: Ints) -> NDArray[np.bool_]: ...

    def get(self, number: int) -> Any: ...

    def put(self, number: int, item: Any) -> None:
        """Store `item` if there is room. Nothing is ever evicted: each epoch needs it all."""

    def close(self) -> None: ...


class MemoryStore:
    """Shared by the copies of its node. A pickled copy starts empty."""

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes, self._used = max_bytes, 0
        self._shelves: dict[str, dict[int, Any]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryStore, (self._max_bytes,)

    def __str__(self) -> str:
        return ""

    def open(self, subject: str) -> Shelf:
        return _MemoryShelf(self, self._shelves.setdefault(subject, {}))

    def reserve(self, item: Any) -> bool:
        if self._max_bytes is None:
            return True
        size = len(pickling.dumps(item))
        with self._lock:
            fits = self._used + size <= self._max_bytes
            self._used += size if fits else 0
        return fits


class _MemoryShelf:
    def __init__(self, store: MemoryStore, items: dict[int, Any]) -> None:
        self._store, self._items, self._full = store, items, False

    def holds(self, numbers: Ints) -> NDArray[np.bool_]:
        return np.array([number in self._items for number in numbers.tolist()])

    def get(self, number: int) -> Any:
        return _copied(self._items[number])

    def put(self, number: int, item: Any) -> None:
        if not self._full and number not in self._items:
            self._full = not self._store.reserve(item)
            if not self._full:
                self._items[number] = _copied(item)

    def close(self) -> None:
        pass


def _copied(item: Any) -> Any:
    if type(item) is dict:
        return {key: _copied(value) for key, value in item.items()}
    if type(item) in (list, tuple):
        return type(item)(map(_copied, item))
    if is_table(item):  # Read-only and without a slice's parent, so no tensor will share it.
        return deserialized(serialized(item).to_pybytes(), type(item).__name__ == "RecordBatch")
    # deepcopy would copy all of the storage that a tensor is a view of.
    return item.detach().clone() if isinstance(item, torch.Tensor) else copy.deepcopy(item)


class DiskStore:
    """One SQLite file, whose transactions make it safe for ranks to share and for one to die."""

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int | None) -> None:
        self.file = Path(folder).expanduser().absolute() / _FILE_NAME
        self.max_bytes = max_bytes
        self.said_full = False

    def __str__(self) -> str:
        return repr(str(self.file.parent))

    def open(self, subject: str) -> Shelf:
        return _DiskShelf(self, subject)


class _DiskShelf:
    def __init__(self, store: DiskStore, subject: str) -> None:
        self._store, self._subject = store, subject
        self._unsaved: dict[int, bytes] = {}
        self._unsaved_bytes, self._flushed, self._full = 0, monotonic(), False
        store.file.parent.mkdir(parents=True, exist_ok=True)
        with self._explained():
            self._db = sqlite3.connect(store.file, timeout=_LOCK_SECONDS, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version == 0:
            self._db.executescript(
                f"""PRAGMA page_size = {_PAGE_BYTES}; BEGIN IMMEDIATE;
                CREATE TABLE IF NOT EXISTS items (
                    subject TEXT, number INTEGER, data BLOB, PRIMARY KEY (subject, number));
                PRAGMA user_version = {cache_format.VERSION}; COMMIT;"""
            )
        elif version != cache_format.VERSION:
            raise FormatError(
                f"the cache {self._store.file} has format version {version}, and this release "
                f"reads version {cache_format.VERSION}; upgrade spdl_nodes, or use another folder"
            )
        if self._store.max_bytes is not None:
            self._db.execute(
                f"PRAGMA max_page_count = {max(self._store.max_bytes // _PAGE_BYTES, 1)}"
            )

    def holds(self, numbers: Ints) -> NDArray[np.bool_]:
        self._flush()
        query = (
            "SELECT number FROM items "
            "WHERE subject = ? AND number IN (SELECT value FROM json_each(?))"
        )
        with self._explained():
            rows = self._db.execute(query, (self._subject, json.dumps(numbers.tolist()))).fetchall()
        return np.isin(numbers, [number for (number,) in rows])

    def get(self, number: int) -> Any:
        query = "SELECT data FROM items WHERE subject = ? AND number = ?"
        with self._explained():
            (data,) = self._db.execute(query, (self._subject, number)).fetchall()[0]
            return cache_format.decode(data)

    def put(self, number: int, item: Any) -> None:
        if self._full:
            return
        data = self._unsaved[number] = cache_format.encode(item)
        self._unsaved_bytes += len(data)
        if self._unsaved_bytes > _FLUSH_BYTES or monotonic() > self._flushed + _FLUSH_SECONDS:
            self._flush()

    def close(self) -> None:
        try:
            self._flush()
        finally:
            self._db.close()

    def _flush(self) -> None:
        rows = [(self._subject, number, data) for number, data in self._unsaved.items()]
        self._unsaved, self._unsaved_bytes = {}, 0
        size = len(rows)
        while rows and size:  # What does not fit is tried by halves, to use the room that is left.
            if self._insert(rows[:size]):
                rows = rows[size:]
            else:
                self._full, size = True, size // 2
        self._flushed = monotonic()
        if self._full and not self._store.said_full:
            self._store.said_full = True
            _log.warning(
                "the cache %s is full or read-only; other items are computed each epoch",
                self._store.file,
            )

    def _insert(self, rows: list[tuple[str, int, bytes]]) -> bool:
        with self._explained():
            try:
                with self._db:
                    self._db.executemany("INSERT OR IGNORE INTO items VALUES (?, ?, ?)", rows)
            except sqlite3.Error as error:
                no_room = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_READONLY)
                if error.sqlite_errorcode & 0xFF not in no_room:
                    raise
                return False
        return True

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot use the cache {self._store.file}: {error}") from error
        except (sqlite3.DatabaseError, cache_format.Damaged) as error:
            raise FormatError(
                f"the cache {self._store.file} is damaged ({error}); delete it to rebuild it"
            ) from error
