"""The row groups of Arrow IPC files, and of tables in memory."""

import io
import os
from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice
from typing import Any

import pyarrow as pa

from spdl_nodes.io import FormatError
from spdl_nodes.io._arrow import RecordBatch, is_table
from spdl_nodes.io._compression import read_up_to
from spdl_nodes.nodes.hf_datasets import StoredRows
from spdl_nodes.sources.opened_file import OpenedFile, Opener
from spdl_nodes.sources.table_format import Described, FileGroups, StreamedTable
from spdl_nodes.sources.table_groups import Group, RowGroups, Survey, cut
from spdl_nodes.sources.table_schema import Choice, Conformer, as_format_errors

_DAMAGED = "its Arrow data is damaged or cut off"
_OTHER_FORMATS = {
    b"": "it is empty",
    b"PAR1": "it is a Parquet file; use read_parquet",
    b"FEA1": "it is in Feather version 1; write it again with pyarrow.feather",
}


class _Ipc:
    """Either format. A batch's address is its offset in a stream, and else its number."""

    def __init__(self, source: Any, fields: list[int] | None = None) -> None:
        source.seek(0)
        head = bytes(source.read(8))
        source.seek(0)
        if head[:4] in _OTHER_FORMATS:
            raise FormatError(_OTHER_FORMATS[head[:4]])
        self._source, self._is_file = source, head.startswith(b"ARROW1")
        if not (self._is_file or head.startswith(b"\xff\xff\xff\xff") or head[3:4] == b"\0"):
            raise FormatError(f"it is no Arrow file: it starts with {head!r}")
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        with as_format_errors(_DAMAGED):
            opener = pa.ipc.open_file if self._is_file else pa.ipc.open_stream
            self._reader = opener(source, options=options)
        self.schema = self._reader.schema

    def batches(self, address: int, seeks: bool) -> Iterator[tuple[int, RecordBatch]]:
        """Yield the batches from `address` on, each after its own. The first has the address 0."""
        with as_format_errors(_DAMAGED):
            if self._is_file:
                for number in range(address, self._reader.num_record_batches):
                    yield number, self._reader.get_batch(number)
            elif seeks:
                if address:
                    self._source.seek(address)
                for batch in self._reader:
                    yield address, batch
                    address = self._source.tell()
            else:
                yield from islice(zip(count(), self._reader), address, None)

    @property
    def seeks(self) -> bool:
        """A stream's dictionaries lie between its batches, so none of it can be passed over."""
        return self._is_file or not any("dictionary<" in str(field.type) for field in self.schema)


def _checked(source: Any, conformer: Conformer, address: int) -> Iterator[tuple[int, RecordBatch]]:
    """Arrow trusts a file's offsets, and would read past its buffers if they were damaged."""
    whole = _Ipc(source)
    fields = sorted(map(whole.schema.get_field_index, conformer.to_read(whole.schema)))
    for place, batch in _Ipc(source, fields).batches(address, whole.seeks):
        with as_format_errors(_DAMAGED):
            batch.validate(full=True)
        yield place, batch


class ArrowGroups(FileGroups):
    """A group is as many consecutive record batches as fill a slice."""

    reader = "read_arrow"

    def describe(self, file: int) -> Described:
        location = self.files.locations[file]
        with location.open() as stream:
            version = stream.version
        with pa.memory_map(location.name) as source:  # So that only the headers are read.
            whole = _Ipc(source)
            batches = _Ipc(source, [0] if whole.schema else None).batches(0, whole.seeks)
            counts = [(address, len(batch)) for address, batch in batches]
        size = os.path.getsize(location.name)
        entire = Group.of(file, 0, sum(rows for _, rows in counts), size)
        groups: list[Group] = []
        for address, rows in counts:
            if groups and (groups[-1].rows + rows <= entire.slice_rows or not whole.seeks):
                groups[-1] = groups[-1]._replace(rows=groups[-1].rows + rows)
            else:
                groups.append(entire._replace(address=address, rows=rows))
        return Described(whole.schema, groups, version, version)

    def decode(self, group: Group, opener: Opener) -> Iterator[RecordBatch]:
        location = self.files.locations[group.file]
        with opener.open(location, self.versions[group.file]), pa.OSFile(location.name) as source:
            for _, batch in _checked(source, self.conformer, group.address):
                yield batch


class _Whole(io.RawIOBase):
    """Arrow takes a short read for the end of the file."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._source.seek(offset, whence))

    def read(self, size: int = -1) -> bytes:
        return read_up_to(self._source, size)


class ArrowStream(StreamedTable):
    """It resumes from `[address, row]`."""

    reader = "read_arrow"

    def read(self, file: OpenedFile, resume: Any) -> Iterator[Any]:
        first, start = resume or (0, 0)
        with file.seekable() as raw:
            source = _Whole(raw)
            yield _Ipc(source).schema
            for address, batch in _checked(source, self.conformer, first):
                group = Group.of(0, address, len(batch), batch.get_total_buffer_size())
                if start < group.rows:
                    edges = group.edges(start, group.rows)
                    for rows, end in zip(cut([batch], edges), edges[1:], strict=True):
                        yield rows, group.row_bytes, [address, end]
                start = 0


class MemoryGroups(RowGroups):
    """Each slice is a group, since any can be reached at no cost."""

    reader = "read_arrow"

    def __init__(self, data: Any, choice: Choice) -> None:
        self._data, self._choice, self.is_filtered = data, choice, choice.filter is not None
        self._name = f"{type(data).__name__} of {len(data)}"
        self.outline = choice.outline(self._name)
        self._stored = None if is_table(data) else StoredRows(data)
        self._table = pa.table(data) if self._stored is None else self._stored.table()

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryGroups, (self._data, self._choice)

    def arguments(self) -> dict[str, Any]:
        return self._choice.arguments()

    def name_of(self, group: Group) -> str:
        return self._name

    @cached_property
    def _conformer(self) -> Conformer:
        return Conformer(self._choice, {self._name: self._table.schema}, {})

    def _survey(self) -> Survey:
        # To a power of two, so that how the table happens to be chunked rarely changes the order.
        row_bytes = 1 << (self._table.nbytes // max(len(self._table), 1)).bit_length()
        total, step = len(self._data), Group(0, 0, 0, row_bytes).slice_rows
        groups = [Group(0, at, min(step, total - at), row_bytes) for at in range(0, total, step)]
        return Survey(groups, self._conformer.given)

    def decode(self, group: Group, opener: Opener) -> Iterator[RecordBatch]:
        if self._stored is not None and self._stored.is_reordered:
            batch = self._stored.take(range(group.address, group.address + group.rows))
            yield batch.select(self._conformer.to_read(batch.schema))
            return
        rows = self._table.slice(group.address, group.rows)
        for batch in rows.select(self._conformer.to_read(rows.schema)).to_batches():
            yield pa.concat_batches([batch])  # A copy: a tensor may be made of its memory.

    def finish(self, group: Group, batch: RecordBatch) -> RecordBatch:
        return self._conformer(batch, 0)
