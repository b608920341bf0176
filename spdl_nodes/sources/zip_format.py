"""The members of a ZIP."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO

from spdl_nodes.io._names import unpack_names
from spdl_nodes.io._zip import END, START, index_zip, read_zip_member
from spdl_nodes.sources.file_format import Arrays, Index, Layout, Record, Spans
from spdl_nodes.sources.opened_file import OpenedFile
from spdl_nodes.sources.tar_format import MembersFormat


class ZipFormat(MembersFormat):
    reader = "read_zip"
    checks_records = True

    def scan(self, file: BinaryIO) -> Index:
        index = index_zip(file)
        return self._index(index.all_names(), index.entries, None)

    def layout(self, arrays: Arrays) -> Layout:
        return _ZipLayout(arrays, self.max_bytes)

    def records(self, file: OpenedFile, resume: int | None) -> Iterator[Record]:
        with file.seekable(self.max_bytes) as source:
            index = index_zip(source)
            for number in range(resume or 0, len(index)):
                if self._wants(name := index.name(number)):
                    entry = index.entries[number]
                    data = bytes(read_zip_member(source, entry, name, max_bytes=self.max_bytes))
                    yield (name, data), len(data), number + 1


class _ZipLayout(Layout):
    def __init__(self, arrays: Arrays, max_bytes: int | None) -> None:
        self._names, self._rows = unpack_names(arrays, "names"), arrays["rows"]
        self._max_bytes = max_bytes

    def locate(
        self, number: int, dropped: Collection[str]
    ) -> tuple[Spans, Callable[[list[bytes]], Any]]:
        name, entry = self._names.name(number), self._rows[number].tolist()
        start, limit = entry[START], self._max_bytes

        def unpack(parts: list[bytes]) -> tuple[str, bytes]:
            return name, bytes(read_zip_member(parts[0], entry, name, base=start, max_bytes=limit))

        return [(start, entry[END] - start)], unpack
