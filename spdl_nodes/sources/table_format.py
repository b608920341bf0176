"""What Parquet and Arrow files share: a schema in each file, and metadata that counts the rows."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

from spdl_nodes.io import FormatError
from spdl_nodes.io._arrow import RecordBatch, Schema
from spdl_nodes.nodes.rebatch import Slice
from spdl_nodes.sources.file_format import Record, naming, unreadable
from spdl_nodes.sources.file_set import side_by_side
from spdl_nodes.sources.opened_file import OpenedFile
from spdl_nodes.sources.table_files import TableFiles
from spdl_nodes.sources.table_groups import Group, RowGroups, SliceFormat, Survey
from spdl_nodes.sources.table_schema import Choice, Conformer

_SURVEY_THREADS = 16


def _conformer(files: TableFiles, choice: Choice, schemas: dict[str, Schema]) -> Conformer:
    conformer = Conformer(choice, schemas, files.partitions)
    if len(files) > 1:
        conformer.widen_dictionaries()
    return conformer


class Described(NamedTuple):
    """One file, by its metadata."""

    schema: Schema
    groups: list[Group]
    version: str
    #: The same for a copy of the file on another disk or server.
    content: Any


class FileGroups(RowGroups):
    """All files are described before any is read, so all ranks agree on the schema and counts."""

    conformer: Conformer
    #: By the number of each readable file.
    versions: dict[int, str]

    def __init__(self, files: TableFiles, choice: Choice, skips_damage: bool) -> None:
        self.files, self.choice, self._skips_damage = files, choice, skips_damage
        self.outline, self.is_local = choice.outline(files.outline), files.is_local
        self.is_filtered = choice.filter is not None

    @abstractmethod
    def describe(self, file: int) -> Described: ...

    def arguments(self) -> dict[str, Any]:
        return self.choice.arguments()

    def name_of(self, group: Group) -> str:
        return self.files.locations[group.file].name

    def finish(self, group: Group, batch: RecordBatch) -> RecordBatch:
        return self.conformer(batch, group.file)

    def _survey(self) -> Survey:
        survey, versions = Survey([], []), {}
        schemas: dict[str, Schema] = {}
        for file, found in enumerate(self._described()):
            name = self.files.locations[file].name
            if isinstance(found, Exception):
                if not self._skips_damage:
                    found.add_note("To read the other files, pass on_error='skip'.")
                    raise found
                survey.damage.append((name, found))
                continue
            if not any(map(found.schema.equals, reversed(schemas.values()))):
                schemas[name] = found.schema
            versions[file] = found.version
            survey.groups += found.groups
            survey.contents.append(found.content)
        if not schemas:
            raise unreadable(self.reader, [error for _, error in survey.damage])
        self.conformer = _conformer(self.files, self.choice, schemas)
        self.versions = versions
        return survey

    def _described(self) -> Iterator[Described | Exception]:
        def attempt(file: int) -> Described | Exception:
            try:
                return self.describe(file)
            # Not an error that may pass: ranks that left out different files would lose rows.
            except (FormatError, FileNotFoundError) as error:
                return naming(error, self.files.locations[file].name)

        are_few = len(self.files) < (2 * _SURVEY_THREADS if self.files.is_local else 2)
        return side_by_side(attempt, range(len(self.files)), 0 if are_few else _SURVEY_THREADS)


class StreamedTable(SliceFormat):
    """Streams file by file. The schema is the first file's, which every rank looks at."""

    def __init__(self, files: TableFiles, choice: Choice, skips_damage: bool) -> None:
        super().__init__()
        self.files, self.choice, self._skips_damage = files, choice, skips_damage

    def arguments(self) -> dict[str, Any]:
        return self.choice.arguments()

    @abstractmethod
    def read(self, file: OpenedFile, resume: Any) -> Iterator[Any]:
        """Yield the file's schema, then `(batch, row_bytes, resume)` for each slice."""

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {location.name: number for number, location in enumerate(self.files.locations)}

    @cached_property
    def conformer(self) -> Conformer:
        errors = []
        for location in self.files.locations:
            try:
                with closing(OpenedFile(location, self.compression, None)) as file:
                    schema = next(self.read(file, None))
            except (FormatError, FileNotFoundError) as error:
                errors.append(naming(error, location.name))
                if not self._skips_damage:
                    raise errors[0] from None
            else:
                return _conformer(self.files, self.choice, {location.name: schema})
        raise unreadable(self.reader, errors)

    def records(self, file: OpenedFile, resume: Any) -> Iterator[Record]:
        name, parts = file.name, self.read(file, resume)
        schema = next(parts)
        self.conformer.check(name, schema)
        for batch, row_bytes, after in parts:
            batch = self.conformer(batch, self._numbers[name])
            yield Slice(batch, row_bytes), batch.get_total_buffer_size(), after
