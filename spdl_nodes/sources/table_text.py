"""CSV and JSON Lines files as record batches."""

import os
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any

from spdl_nodes.io import FormatError
from spdl_nodes.io._arrow import RecordBatch
from spdl_nodes.io._extras import require
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.rebatch import Slice
from spdl_nodes.sources.file_format import Record, Skipped
from spdl_nodes.sources.file_set import FileSet
from spdl_nodes.sources.indexed_files import IndexedFiles
from spdl_nodes.sources.opened_file import OpenedFile, Opener
from spdl_nodes.sources.table_groups import Group, RowGroups, SliceFormat, Survey
from spdl_nodes.sources.table_reader import TableSettings
from spdl_nodes.sources.text_block import TextBlock
from spdl_nodes.sources.text_format import TextFormat
from spdl_nodes.storage import Paths

if TYPE_CHECKING:
    from spdl_nodes.sources.table_parsers import BlockParser

# Orders depend on it. A shuffle's window then has rows from 32 places in the files.
_GROUP_ROWS = 4096


def read_text_table(
    paths: Paths,
    text_format: TextFormat,
    batch_size: int,
    shuffle_rows: bool | int | None,
    drop_last: bool,
    schema: Any,
    **options: Any,
) -> Node[Any]:
    require("pyarrow", "tables", f"{text_format.reader} with batch_size=")
    from spdl_nodes.sources.table_schema import checked_schema

    table = TableSettings(text_format.reader, batch_size, shuffle_rows, drop_last, options)
    files = FileSet(paths, table.storage)
    text = _Text(files, text_format, checked_schema(schema))
    if table.streams(files.obstacle(text_format.compression)):
        return table.over_stream(files, text)
    return table.over_groups(_TextGroups(table.records(files, text_format), text))


class _Text(SliceFormat):
    """The schema is found at the start of the first files, so it is the same on all ranks."""

    def __init__(self, files: FileSet, text_format: TextFormat, schema: Any) -> None:
        super().__init__()
        self.files, self._format, self._schema = files, text_format, schema
        self.reader = text_format.reader

    def arguments(self) -> dict[str, Any]:
        return {**self._format.arguments(), "columns": self._format.columns}  # type: ignore[attr-defined]

    @cached_property
    def parser(self) -> "BlockParser":
        from spdl_nodes.sources.table_parsers import parser_for

        with closing(self._first_blocks()) as blocks:
            return parser_for(blocks, self._schema)

    def _first_blocks(self) -> Any:
        for location in self.files.locations:
            try:
                with closing(OpenedFile(location, self.compression, None)) as file:
                    yield from (block for block, _, _ in self._format.blocks(file, None))
            except (FormatError, FileNotFoundError):
                pass  # It is raised, or listed, when the file's turn comes.

    def records(self, file: OpenedFile, resume: Any) -> Iterator[Record]:
        for block, size, after in self._format.blocks(file, resume):
            batch, errors = self.parser.parse(block)
            if errors and not self._format.skips_records:
                raise errors[0]
            yield from ((Skipped(error), 0, None) for error in errors)
            yield Slice(batch, size // block.count), batch.get_total_buffer_size(), after


class _TextGroups(RowGroups):
    """Runs of the records that an index knows."""

    def __init__(self, records: IndexedFiles, text: _Text) -> None:
        self._records, self._text = records, text
        self.reader, self.outline = text.reader, text.files.outline

    def arguments(self) -> dict[str, Any]:
        return self._text.arguments()

    def name_of(self, group: Group) -> str:
        return self._records.locations[group.file].name

    def _survey(self) -> Survey:
        starts, groups = self._records.starts, []
        for file, location in enumerate(self._records.locations):
            count = starts[file + 1] - starts[file]
            entire = Group.of(file, 0, count, os.path.getsize(location.name))
            step = min(entire.slice_rows, _GROUP_ROWS)
            firsts = range(0, count, step)
            groups += [entire._replace(address=at, rows=min(step, count - at)) for at in firsts]
        damage = [(name, error) for _, name, error in self._records.damage()]
        return Survey(groups, [self._records.digest], damage)

    def decode(self, group: Group, opener: Opener) -> Iterator[RecordBatch]:
        layout = self._records.layout(group.file)
        spans, make = layout.block(group.address, group.address + group.rows)
        block: TextBlock = make(self._records.read_spans(group.file, spans))
        batch, errors = self._text.parser.parse(block)
        if errors:
            raise errors[0]
        yield batch
