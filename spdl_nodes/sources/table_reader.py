"""The node of any reader of tables: slices from row groups or from a stream, cut for the user."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from spdl_nodes.engine.chunk import Chunk
from spdl_nodes.engine.epoch import Epoch, Failure
from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.seeds import make_key
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.order import Shuffle
from spdl_nodes.nodes.rebatch import Rebatch
from spdl_nodes.nodes.source import IndexedSource
from spdl_nodes.sources.file_format import FileFormat
from spdl_nodes.sources.file_set import FileSet
from spdl_nodes.sources.file_stream import FileStream
from spdl_nodes.sources.reader import ReaderSettings
from spdl_nodes.sources.table_groups import RandomRows, RowGroups
from spdl_nodes.sources.table_source import TableSource


class TableSettings(ReaderSettings):
    """A table reader's options, checked, and the nodes that they make."""

    def __init__(
        self, reader: str, size: Any, shuffle_rows: Any, drop_last: bool, common: Mapping[str, Any]
    ) -> None:
        super().__init__(reader, common)
        self.batch_size = None if size is None else whole_number("batch_size", size, least=1)
        if not isinstance(shuffle_rows, bool | None):
            shuffle_rows = whole_number("shuffle_rows", shuffle_rows) or False
        self.shuffle_rows: bool | int | None = shuffle_rows
        self.drop_last = drop_last

    def over_groups(self, groups: RowGroups) -> Node[Any]:
        if self.indexed and self.batch_size is None and not self.drop_last:
            rows = IndexedRows(groups)
            return rows.shuffle(salt="shuffle_rows") if self.shuffle_rows else rows
        steps = partial(_steps, self.batch_size or 1, self.drop_last)
        mixes = self.shuffle_rows is not False
        return self._reader(TableSource(groups, steps, mixes, self.interleave, self.skips_damage))

    def over_stream(self, files: FileSet, file_format: FileFormat) -> Node[Any]:
        """The records of `file_format` are `Slice`s."""
        interleave = self.interleave or (1 if self.shuffle_rows is False else None)
        return self._reader(FileStream(files, file_format, interleave, self.skips_damage))

    def _reader(self, slices: Operation[Any]) -> Node[Any]:
        if self.shuffle_rows:
            slices = slices._over(Shuffle(slices.input, 0, None, "shuffle_rows"))
        return TableReader(slices, self.batch_size, self.drop_last, self.shuffle_rows)


def _steps(size: int, drop_last: bool, rows: int) -> int:
    return rows // size if drop_last else -(-rows // size)


class TableReader(Rebatch):
    """Its windows do not depend on the batch size, so a state fits another."""

    _replays = _count_varies = False
    _shuffles_with_files = True

    def _is_endless(self) -> bool:
        return False

    def _length(self) -> int | None:
        rows = self.input._row_count() if isinstance(self.input, TableSource) else None
        return None if rows is None else _steps(self._batch_size or 1, self._drop_last, rows)

    def _window(self) -> bool | int:
        return bool(self._kinds["shuffle"]) if self._shuffle_rows is None else self._shuffle_rows

    def _arguments(self) -> dict[str, Any]:
        return {"shuffle_rows": self._window()}

    def _random_key(self, epoch: Epoch) -> int:
        shuffles = (node for node in self.input._walk() if isinstance(node, Shuffle))
        return make_key("rows", *(node._random_key(epoch) for node in shuffles))

    def select(self, *args: Any, **kwargs: Any) -> Node[Any]:
        return self._by_number(Node.select)(*args, **kwargs)

    def sample(self, *args: Any, **kwargs: Any) -> Node[Any]:
        return self._by_number(Node.sample)(*args, **kwargs)

    def _by_number(self, method: Callable[..., Node[Any]]) -> Callable[..., Node[Any]]:
        """Return `method` of the indexed form of these rows, if they have one."""
        source = self.input
        is_bare = not (self._batch_size or source.input.inputs or source._count_varies)
        has_one = is_bare and isinstance(source, TableSource)
        return partial(method, IndexedRows(source.input._dataset) if has_one else self)  # type: ignore[attr-defined]


class IndexedRows(IndexedSource[Any]):
    _scans = True
    _dataset: RandomRows

    def __init__(self, groups: RowGroups) -> None:
        if groups.is_filtered:
            raise ValueError(
                "indexed=True numbers the rows, which filters= would prevent; leave one of them out"
            )
        super().__init__(RandomRows(groups))

    def _arguments(self) -> dict[str, Any]:
        groups = self._dataset.groups
        data = {"length": self._length(), "files": groups.survey.digest}
        return {"reader": groups.reader, **data, **groups.arguments()}

    def _label(self) -> str:
        return f"{self._dataset.groups.reader}({self._dataset.groups.outline})"

    def _blocks(self, epoch: Epoch, indices: Indices) -> Iterator[Chunk]:
        if self._dataset not in epoch.shared:
            epoch.shared[self._dataset] = None
            for name, error in self._dataset.groups.survey.damage:
                epoch.failures.append(Failure(self._label(), epoch.number, 0, name, error))
        yield from super()._blocks(epoch, indices)
