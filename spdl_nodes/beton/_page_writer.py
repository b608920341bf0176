"""Lays samples out in pages, and finishes the file."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.beton._contents import (
    DESCRIPTOR,
    HEADER,
    MAX_PAGE_SIZE,
    VERSION,
    read_at,
    row_type,
)
from spdl_nodes.beton._fields import ARG_TYPE, CUSTOM, BuiltInField, Field, type_id

DEFAULT_PAGE_SIZE = 1 << 23
_COPIED_AT_ONCE = 1 << 23


def is_built_in(field: Field) -> bool:
    return type_id(field) != CUSTOM


class PageWriter:
    """Padding is never written, so most file systems do not store it."""

    def __init__(
        self, file: BinaryIO, fields: Mapping[str, Field], count: int | None, page_size: int | None
    ) -> None:
        """`count` is how many samples to expect. With no `page_size`, pages grow to hold any."""
        self._file, self._names, self._fields = file, list(fields), list(fields.values())
        self._descriptors = b"".join(map(_descriptor, fields, fields.values()))
        self._grows, self._page_size = page_size is None, page_size or DEFAULT_PAGE_SIZE
        self._rows = np.zeros(count or 1024, row_type(self._fields))
        self._built_in = list(map(is_built_in, self._fields))
        self.count = 0
        self._table = array("Q")
        self._start = self._end = self._next_page(self._rows_end(count or 0))
        #: The blobs of the sample that is being placed, and where the next would go.
        self._blobs: list[tuple[int, Any]] = []
        self._cursor = 0

    def add(self, values: Sequence[Any]) -> None:
        """Append a sample: what `_prepare` gave for each built-in field, and else the value."""
        if self.count == len(self._rows):
            stored = self._rows.view(np.uint8)  # A copy of records would leave their padding unset.
            self._rows = np.concatenate([stored, np.zeros_like(stored)]).view(self._rows.dtype)
        if not all(self._built_in) and self._table and self._rows_end(self.count + 1) > self._start:
            raise ValueError(
                f"a file with custom fields has room for {self.count} samples of a source that "
                "has no len(); give the source one, or pass a larger page_size"
            )
        start = self._end
        self._place(values, start)
        while self._blobs and (self._cursor - 1) // self._page_size != start // self._page_size:
            self._make_room(self._cursor - start)
            self._place(values, start := self._next_page(self._end))
        if self._blobs:
            self._file.seek(start)
            for pointer, blob in self._blobs:
                self._file.write(blob if len(blob) else b"\0")
                self._table.extend((self.count, pointer, len(blob)))
            self._end = self._cursor
        self.count += 1

    def finish(self) -> None:
        table = np.frombuffer(self._table, np.uint64).reshape(-1, 3).astype("<u8")
        rows, rows_end = self._rows[: self.count], self._rows_end(self.count)
        table_at = self._next_page(self._end) if len(table) else rows_end
        if len(table) and rows_end > self._start:
            table_at = self._move_first_pages(self._next_page(rows_end), table_at, table)
        self._file.seek(0)
        header = HEADER.pack(VERSION, len(self._fields), self._page_size, self.count, table_at)
        self._file.write(header + self._descriptors)
        self._file.write(rows.view(np.uint8).data)
        self._file.seek(table_at)
        self._file.write(table.tobytes())

    def _rows_end(self, count: int) -> int:
        return HEADER.size + len(self._descriptors) + count * self._rows.itemsize

    def _next_page(self, offset: int) -> int:
        return offset + -offset % self._page_size

    def _place(self, values: Sequence[Any], start: int) -> None:
        self._blobs, self._cursor = [], start
        for number, field in enumerate(self._fields):
            column = self._rows[f"f{number}"]
            if self._built_in[number]:
                assert isinstance(field, BuiltInField)
                rest, blob = values[number]
                column[self.count] = field._entry(rest, 0 if blob is None else self._append(blob))
                continue
            try:
                field.encode(column[self.count : self.count + 1], values[number], self._malloc)
            except Exception as error:
                error.add_note(f"Raised in field {self._names[number]!r} of sample {self.count}.")
                raise

    def _append(self, blob: Any) -> int:
        pointer = self._cursor
        self._blobs.append((pointer, blob))
        self._cursor += max(len(blob), 1)  # FFCV finds sizes by pointer, so none may be shared.
        return pointer

    def _malloc(self, size: int) -> tuple[int, NDArray[np.uint8]]:
        self._make_room(size := int(size))
        blob = np.zeros(size, np.uint8)
        return self._append(blob), blob

    def _make_room(self, size: int) -> None:
        """What lies within a page still does once pages are twice as large."""
        if size > (MAX_PAGE_SIZE if self._grows else self._page_size):
            raise ValueError(
                f"sample {self.count} has {size} bytes, and must fit in a page of "
                f"{MAX_PAGE_SIZE if self._grows else self._page_size}; store it smaller"
                + ("" if self._grows else ", or pass a larger page_size")
            )
        while size > self._page_size:
            self._page_size *= 2

    def _move_first_pages(self, stop: int, end: int, table: NDArray[np.uint64]) -> int:
        """Make way for more rows than were expected, and return the new end of the pages."""
        first = self._start - self._start % self._page_size
        shift, moved_end = max(end, stop) - first, min(stop, self._end)
        self._file.flush()
        with open(self._file.name, "rb") as reader:
            for at in range(self._start, moved_end, _COPIED_AT_ONCE):
                block = read_at(reader, at, min(_COPIED_AT_ONCE, moved_end - at))
                self._file.seek(at + shift)
                self._file.write(block)
                self._file.seek(at)
                self._file.write(bytes(len(block)))
        columns = [table[:, 1]]
        for number, field in enumerate(self._fields):
            assert isinstance(field, BuiltInField)
            if (pointers := field._pointers(self._rows[f"f{number}"][: self.count])) is not None:
                columns.append(pointers)
        for pointers in columns:
            pointers[pointers < stop] += np.uint64(shift)
        return self._next_page(moved_end + shift)


def _descriptor(name: str, field: Field) -> bytes:
    arguments = field.to_binary()
    data = bytes(arguments) if isinstance(arguments, bytes | bytearray) else arguments.tobytes()
    if len(data) > ARG_TYPE.itemsize:
        raise ValueError(f"to_binary() of field {name!r} gave {len(data)} bytes; the limit is 1024")
    return DESCRIPTOR.pack(type_id(field), name.encode("ascii"), data)
