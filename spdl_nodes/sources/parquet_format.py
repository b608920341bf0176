"""The row groups of Parquet files, on a disk or by ranges from a server."""

import io
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spdl_nodes.io import FormatError
from spdl_nodes.io._arrow import RecordBatch, Schema
from spdl_nodes.io._compression import detect_compression, read_up_to
from spdl_nodes.sources.opened_file import OpenedFile, Opener
from spdl_nodes.sources.table_files import TableFiles
from spdl_nodes.sources.table_format import Described, FileGroups, StreamedTable
from spdl_nodes.sources.table_groups import Group, Survey, cut
from spdl_nodes.sources.table_schema import Choice, as_format_errors
from spdl_nodes.storage import DownloadError

_MAGIC = b"PAR1"
_TAIL_BYTES = _BUFFER_BYTES = 1 << 16
_KEPT_FOOTERS = 32
# Under these, a test can hold for NaN, of which a group's least and greatest value say nothing.
_TRUE_OF_NAN = ("!=", "invert", "is_nan", "is_null", "is_in", "is_finite", "xor", "and_not")


class Footer:
    """A file's metadata."""

    def __init__(self, source: Any) -> None:
        if getattr(source, "size", 0) is None:
            raise DownloadError(
                f"the server does not tell the size of {source.name}; pass indexed=False"
            )
        source.seek(0)
        head = read_up_to(source, 64)
        self.size = source.seek(0, io.SEEK_END)
        tail = _read_at(source, max(self.size - _TAIL_BYTES, 0), _TAIL_BYTES)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail[-4:] != _MAGIC or length + len(_MAGIC) > self.size:
            raise FormatError(_why_not_parquet(head, tail))
        if length > len(tail):
            tail = _read_at(source, self.size - length, length - len(tail)) + tail
        #: A file with nothing but the metadata.
        self.alone = pa.py_buffer(_MAGIC + tail[-length:])
        with as_format_errors("its Parquet metadata cannot be read"):
            file = pq.ParquetFile(pa.BufferReader(self.alone))
            self.metadata, self.schema = file.metadata, file.schema_arrow

    def groups(self, file: int) -> list[Group]:
        found = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        return [Group.of(file, at, g.num_rows, g.total_byte_size) for at, g in enumerate(found)]

    def ranges(self, group: Group, columns: Sequence[str]) -> list[tuple[int, int]]:
        """Return the offsets and sizes of a group's columns."""
        stored, names = self.metadata.row_group(group.address), tuple(f"{c}." for c in columns)
        found = []
        for column in map(stored.column, range(stored.num_columns)):
            if f"{column.path_in_schema}.".startswith(names):
                offsets = column.dictionary_page_offset, column.data_page_offset
                found.append((min(filter(None, offsets), default=0), column.total_compressed_size))
        return sorted(found)

    def decode(self, source: Any, group: Group, columns: list[str]) -> Iterator[RecordBatch]:
        with as_format_errors(f"row group {group.address} cannot be read"):
            file = pq.ParquetFile(
                source,
                metadata=self.metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            # Arrow's threads must not call into Python: at exit, that ends the process.
            in_parallel = isinstance(source, pa.NativeFile)
            yield from file.iter_batches(group.slice_rows, [group.address], columns, in_parallel)

    def may_match(self, table: Schema, choice: Choice, constants: dict[str, Any]) -> set[int]:
        """Return the groups that the statistics and the folders' names do not rule out."""
        import pyarrow.dataset as ds

        known, stored = pc.scalar(True), self.schema
        for name in choice.tested(table.names):
            kind = table.field(name).type
            if name in stored.names:
                has_nan = any(word in str(kind) for word in ("float", "double"))
                is_unsure = has_nan and any(word in str(choice.filter) for word in _TRUE_OF_NAN)
                if is_unsure or stored.field(name).type != kind:
                    return set(range(self.metadata.num_row_groups))
            elif constants.get(name) is not None:
                known &= pc.field(name) == pa.scalar(constants[name]).cast(kind)
        fragment = ds.ParquetFileFormat().make_fragment(self.alone, partition_expression=known)
        return {group.id for group in fragment.subset(choice.filter, table).row_groups}


def _why_not_parquet(head: bytes, tail: bytes) -> str:
    if not head:
        return "it is empty"
    if tail[-4:] == b"PARE":
        return "it is encrypted, which is not supported; decrypt it with pyarrow first"
    if head.startswith(_MAGIC):
        return "its Parquet footer is missing, so it is cut off or still being written"
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the data with git lfs pull"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "it is an Arrow file; use read_arrow"
    if compression := detect_compression(head):
        return f"it is compressed with {compression}; pass indexed=False"
    return f"it is no Parquet file: it starts with {head[:16]!r}"


def _read_at(source: Any, offset: int, size: int) -> bytes:
    source.seek(offset)
    return read_up_to(source, size)


class _Fetched(io.RawIOBase):
    """A file of which some ranges are read at once, in order.

    pyarrow goes from column to column for each slice, and remotely every such seek is a request.
    """

    def __init__(self, source: Any, size: int, ranges: Sequence[tuple[int, int]]) -> None:
        self._source, self._size, self._place = source, size, 0
        self._held = [(start, _read_at(source, start, length)) for start, length in ranges]

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def read(self, size: int = -1) -> Any:
        start = self._place
        for first, held in self._held:
            if first <= start and start + size <= first + len(held):
                data: Any = memoryview(held)[start - first : start - first + size]
                break
        else:
            data = _read_at(self._source, start, size)
        self._place += len(data)
        return data


class ParquetGroups(FileGroups):
    reader = "read_parquet"

    def __init__(self, files: TableFiles, choice: Choice, skips_damage: bool) -> None:
        super().__init__(files, choice, skips_damage)
        self._footers: dict[int, Footer] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_footers": {}}

    def _footer(self, file: int, source: Any) -> Footer:
        return self._footers.get(file) or self._keep(file, Footer(source))

    def _keep(self, file: int, footer: Footer) -> Footer:
        self._footers = dict([*self._footers.items(), (file, footer)][-_KEPT_FOOTERS:])
        return footer

    def describe(self, file: int) -> Described:
        with self.files.locations[file].open() as stream:
            footer = self._keep(file, Footer(stream))
            content = footer.size, zlib.crc32(footer.alone)
            return Described(footer.schema, footer.groups(file), stream.version, content)

    def _survey(self) -> Survey:
        survey = super()._survey()
        if self.choice.filter is not None:
            kept = lru_cache(1)(self._may_match)
            survey.groups = [group for group in survey.groups if group.address in kept(group.file)]
        return survey

    def _may_match(self, file: int) -> set[int]:
        with self.files.locations[file].open(0, self.versions[file]) as stream:
            footer = self._footer(file, stream)
        constants = {name: values[file] for name, values in self.files.partitions.items()}
        return footer.may_match(self.conformer.schema, self.choice, constants)

    def decode(self, group: Group, opener: Opener) -> Iterator[RecordBatch]:
        location = self.files.locations[group.file]
        with opener.open(location, self.versions[group.file]) as stream:
            footer = self._footer(group.file, stream)
            columns = self.conformer.to_read(footer.schema)
            if location.is_local:
                source = pa.OSFile(location.name)
            else:
                source = _Fetched(stream, footer.size, footer.ranges(group, columns))
            with source:
                yield from footer.decode(source, group, columns)


class ParquetStream(StreamedTable):
    """It resumes from `[group, row]`."""

    reader = "read_parquet"

    def read(self, file: OpenedFile, resume: Any) -> Iterator[Any]:
        first, start = resume or (0, 0)
        with file.seekable() as source:
            footer = Footer(source)
            yield footer.schema
            columns, groups = self.conformer.to_read(footer.schema), footer.groups(0)[first:]
            if self.choice.filter is not None:
                kept = footer.may_match(self.conformer.schema, self.choice, {})
                groups = [group for group in groups if group.address in kept]
            for group in groups:
                begin = start if group.address == first else 0
                if begin < group.rows:
                    fetched = _Fetched(source, footer.size, footer.ranges(group, columns))
                    edges = group.edges(begin, group.rows)
                    batches = cut(footer.decode(fetched, group, columns), edges)
                    for batch, end in zip(batches, edges[1:], strict=True):
                        yield batch, group.row_bytes, [group.address, end]
