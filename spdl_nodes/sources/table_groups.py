"""Tables as row groups: runs of rows whose counts are known, and that can be read apart."""

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from spdl_nodes.io import FormatError
from spdl_nodes.io._arrow import RecordBatch, as_rows, joined
from spdl_nodes.sources.file_format import Arrays, FileFormat, Index, Layout, naming
from spdl_nodes.sources.opened_file import Opener

# Orders and states depend on these two.
SLICE_ROWS, SLICE_BYTES = 1 << 14, 4 << 20
_KEPT_BYTES = 1 << 30


class Group(NamedTuple):
    file: int
    #: What finds it in its file.
    address: Any
    rows: int
    row_bytes: int

    @classmethod
    def of(cls, file: int, address: Any, rows: int, size: int) -> "Group":
        return cls(file, address, rows, size // max(rows, 1))

    @property
    def slice_rows(self) -> int:
        """How many rows are decoded at a time, so that a large group needs no more memory."""
        return max(1, min(SLICE_ROWS, SLICE_BYTES // max(self.row_bytes, 1)))

    def edges(self, start: int, stop: int) -> list[int]:
        """Return the bounds of the slices from row `start` to `stop`."""
        step = self.slice_rows
        return [start, *range(start - start % step + step, stop, step), stop]


@dataclass
class Survey:
    """What the files' metadata says."""

    groups: list[Group]
    #: Stands for the files' contents, wherever they lie.
    contents: list[Any]
    #: The names of the files that are left out, and why.
    damage: list[tuple[str, Exception]] = field(default_factory=list)

    @cached_property
    def rows(self) -> int:
        return sum(group.rows for group in self.groups)

    @cached_property
    def digest(self) -> str:
        shapes = [(group.file, group.rows, group.row_bytes) for group in self.groups]
        return blake2b(ascii([self.contents, shapes]).encode(), digest_size=8).hexdigest()


class RowGroups(ABC):
    """It reads no metadata until its length is asked for. It pickles, and threads share it."""

    #: The function that users call, and what they gave it.
    reader: str
    outline: str
    is_local = True
    #: `finish` drops rows, so the counts are only upper bounds.
    is_filtered = False

    def __len__(self) -> int:
        return len(self.survey.groups)

    @cached_property
    def survey(self) -> Survey:
        survey = self._survey()
        survey.groups = [group for group in survey.groups if group.rows]
        return survey

    def arguments(self) -> dict[str, Any]:
        """Return the options that a state must agree with."""
        return {}

    @abstractmethod
    def _survey(self) -> Survey: ...

    @abstractmethod
    def name_of(self, group: Group) -> str:
        """Return the name of its file."""

    @abstractmethod
    def decode(self, group: Group, opener: Opener) -> Iterator[RecordBatch]:
        """Yield all its rows, in batches of any size."""

    def finish(self, group: Group, batch: RecordBatch) -> RecordBatch:
        """Return decoded rows as users get them."""
        return batch

    def read(self, group: Group, edges: Sequence[int], opener: Opener) -> Iterator[RecordBatch]:
        """Yield the rows between each two `edges`."""
        try:
            for batch in cut(self.decode(group, opener), edges):
                yield self.finish(group, batch)
        except FormatError as error:
            raise naming(error, self.name_of(group)) from error.__cause__


def cut(batches: Iterable[RecordBatch], edges: Sequence[int]) -> Iterator[RecordBatch]:
    """Yield the rows between each two `edges`, however `batches` are cut."""
    source, begin, end = iter(batches), 0, 0
    batch: RecordBatch = None
    for start, stop in pairwise(edges):
        pieces = []
        while start < stop:
            while end <= start:
                if (batch := next(source, None)) is None:
                    raise FormatError(f"a row group ends after {end} rows, short of its count")
                begin, end = end, end + len(batch)
            count = min(stop, end) - start
            pieces.append(batch if count == len(batch) else batch.slice(start - begin, count))
            start += count
        yield joined(pieces)


class SliceFormat(FileFormat):
    """A format whose records are `Slice`s. It only streams: `RowGroups` stand in for an index."""

    checks_records = True

    def scan(self, file: BinaryIO) -> Index:
        raise NotImplementedError

    def layout(self, arrays: Arrays) -> Layout:
        raise NotImplementedError


class RandomRows:
    """Any row by its number. A row costs its whole group, so the latest groups are kept."""

    def __init__(self, groups: RowGroups) -> None:
        self.groups = groups
        self._kept: OrderedDict[int, tuple[list[RecordBatch], int]] = OrderedDict()
        self._kept_bytes, self._lock = 0, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomRows, (self.groups,)

    def __len__(self) -> int:
        return self.groups.survey.rows

    @cached_property
    def _starts(self) -> Any:
        return np.cumsum([0, *(group.rows for group in self.groups.survey.groups)])

    def __getitem__(self, index: int) -> Any:
        number = int(self._starts.searchsorted(index, "right")) - 1
        group = self.groups.survey.groups[number]
        part, row = divmod(index - int(self._starts[number]), group.slice_rows)
        with self._lock:
            if number not in self._kept:
                self._keep(number, group)
            self._kept.move_to_end(number)
            batch = self._kept[number][0][part]
        return as_rows(batch.slice(row, 1))[0]

    def _keep(self, number: int, group: Group) -> None:
        opener = Opener()
        try:
            slices = list(self.groups.read(group, group.edges(0, group.rows), opener))
        finally:
            opener.close()
        self._kept[number] = slices, (size := sum(each.nbytes for each in slices))
        self._kept_bytes += size
        while self._kept_bytes > _KEPT_BYTES and len(self._kept) > 1:
            self._kept_bytes -= self._kept.popitem(last=False)[1][1]
