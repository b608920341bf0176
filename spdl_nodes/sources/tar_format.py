"""The members of a tar, for `read_tar`, and for the formats that are made of them."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import FormatError
from spdl_nodes.io._names import pack_names, unpack_names
from spdl_nodes.io._native_formats import starts_tar_or_tfrecord
from spdl_nodes.io._tar import Needs, index_tar, stream_tar
from spdl_nodes.sources.file_format import Arrays, FileFormat, Index, Layout, Record, Spans
from spdl_nodes.sources.opened_file import OpenedFile
from spdl_nodes.sources.patterns import Pattern, is_mac_metadata

_ZIP = b"PK\3\4"
_BLOCK_BYTES, _TAIL_BYTES = 512, (1 << 18, 1 << 22)


def _refuse_zip(head: bytes) -> None:
    if head.startswith(_ZIP):
        raise FormatError("This is a ZIP, not a tar archive; read it with sn.read_zip")


def scan_members(file: BinaryIO, needs: Needs) -> tuple[list[str], NDArray[np.int64], str | None]:
    """Return the names, an `(offset, size)` row for each, and why they end early if they do."""
    _refuse_zip(os.pread(file.fileno(), len(_ZIP), 0))
    index = index_tar(file, needs)
    return index.all_names(), np.stack([index.offsets, index.sizes], axis=1), index.damage


def stream_members(
    file: OpenedFile, offset: int, needs: Needs, max_bytes: int | None
) -> Iterator[tuple[str, bytes, int]]:
    """Yield the name, the data and the end of each member from `offset` on."""
    stream = file.at(offset)
    _refuse_zip(file.head)
    return stream_tar(stream, offset, reopen=partial(file.at, 0), needs=needs, max_bytes=max_bytes)


def last_names(file: OpenedFile) -> list[str]:
    """Return the names of some members at the end of an uncompressed tar that is not cut off."""
    for size in _TAIL_BYTES:
        tail = memoryview(file.tail(size))
        for start in range(0, len(tail), _BLOCK_BYTES):
            is_header = starts_tar_or_tfrecord(tail[start : start + _BLOCK_BYTES])
            if is_header and len(index := index_tar(tail[start:], lambda _: False)):
                return [] if index.damage else index.all_names()
        if len(tail) < size:
            break
    return []


class MembersFormat(FileFormat):
    """An archive whose items are `(name, data)`."""

    def __init__(self, pattern: str, max_bytes: int | None) -> None:
        super().__init__(max_bytes)
        self._pattern = Pattern(pattern)

    def arguments(self) -> dict[str, Any]:
        return {"pattern": self._pattern.text}

    def nothing_chosen(self, names: Sequence[str]) -> Exception | None:
        if self._pattern.text == "*":
            return None
        more = f" and {len(names) - 1} more" if names[1:] else ""
        fix = "leave pattern= out to see the names"
        return self._pattern.unmatched(f"member of {names[0]!r}{more}", fix)

    def _wants(self, name: str) -> bool:
        return self._pattern.matches(name) and not is_mac_metadata(name)

    def _index(self, names: list[str], rows: NDArray[np.int64], damage: str | None) -> Index:
        kept = [number for number, name in enumerate(names) if self._wants(name)]
        packed = pack_names((names[number] for number in kept), "names")
        return Index(len(kept), {**packed, "rows": rows[kept]}, damage)


class TarFormat(MembersFormat):
    reader = "read_tar"

    def scan(self, file: BinaryIO) -> Index:
        return self._index(*scan_members(file, self._wants))

    def layout(self, arrays: Arrays) -> Layout:
        return _TarLayout(arrays)

    def records(self, file: OpenedFile, resume: int | None) -> Iterator[Record]:
        for name, data, end in stream_members(file, resume or 0, self._wants, self.max_bytes):
            if self._wants(name):
                yield (name, data), len(data), end


class _TarLayout(Layout):
    def __init__(self, arrays: Arrays) -> None:
        self._names, self._rows = unpack_names(arrays, "names"), arrays["rows"]

    def locate(
        self, number: int, dropped: Collection[str]
    ) -> tuple[Spans, Callable[[list[bytes]], Any]]:
        name = self._names.name(number)
        return [self._rows[number].tolist()], lambda parts: (name, parts[0])
