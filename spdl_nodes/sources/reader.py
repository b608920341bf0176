"""`read_files`: the node of any reader, indexed or streaming, from its format."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Unpack

import numpy as np

from spdl_nodes.engine import cpu_clock
from spdl_nodes.engine.chunk import Chunk, Cursor, Sizer
from spdl_nodes.engine.epoch import Epoch, Failure
from spdl_nodes.engine.errors import one_of, whole_number
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.metering import timed
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.quasi_random import Pages
from spdl_nodes.nodes.source import IndexedSource
from spdl_nodes.sources.file_format import FileFormat
from spdl_nodes.sources.file_set import FileSet
from spdl_nodes.sources.file_stream import FileStream
from spdl_nodes.sources.indexed_files import IndexedFiles, ReadRecords
from spdl_nodes.storage import Paths, Storage, StorageOptions

_RUN_SECONDS = 0.004


class ReaderOptions(StorageOptions, total=False):
    """Keyword options of every reader."""

    #: None indexes the files if all are local and uncompressed, and else streams them.
    indexed: bool | None
    #: "skip" drops a bad line of text or the rest of a broken file; see `node.failures()`.
    on_error: Literal["raise", "skip"]
    #: How many files a stream reads in turn. By default 8 if it is shuffled, and else 1.
    interleave: int | None


class ReaderSettings:
    """`ReaderOptions`, checked."""

    def __init__(self, reader: str, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - ReaderOptions.__annotations__:
            known = ", ".join(ReaderOptions.__annotations__)
            raise TypeError(f"{reader} has no option {min(unknown)!r}; all readers take {known}")
        rest = dict(options)
        indexed, interleave = rest.pop("indexed", None), rest.pop("interleave", None)
        one_of("a reader's on_error", on_error := rest.pop("on_error", "raise"), ("raise", "skip"))
        if indexed not in (None, True, False):
            raise TypeError(f"indexed must be True, False or None, got {indexed!r}")
        self.indexed = None if indexed is None else bool(indexed)
        self.interleave = None if interleave is None else whole_number("interleave", interleave, 1)
        self.skips_damage, self.storage = on_error == "skip", Storage(**rest)

    def streams(self, obstacle: str | None) -> bool:
        """Decide, given why the files cannot be indexed, if that is so."""
        if self.indexed and obstacle:
            raise ValueError(
                f"indexed=True needs local, uncompressed files, but {obstacle}; leave indexed= out "
                "to stream them, or make plain local copies"
            )
        return bool(obstacle) or self.indexed is False

    def records(self, files: FileSet, file_format: FileFormat) -> IndexedFiles:
        return IndexedFiles(files.locations, file_format, self.storage.cache_dir, self.skips_damage)


def read_files(
    paths: Paths, file_format: FileFormat, **options: Unpack[ReaderOptions]
) -> Node[Any]:
    """Return the node of the records in `paths`. It looks at no more than each file's start."""
    settings = ReaderSettings(file_format.reader, options)
    files = FileSet(paths, settings.storage)
    if settings.streams(files.obstacle(file_format.compression)):
        return FileStream(files, file_format, settings.interleave, settings.skips_damage)
    return IndexedReader(settings.records(files, file_format), file_format, files.outline)


class IndexedReader(IndexedSource[Any]):
    _scans = True
    _dataset: IndexedFiles
    _open_pages: int | None = None

    def __init__(self, records: IndexedFiles, file_format: FileFormat, outline: str) -> None:
        super().__init__(records)
        self._format, self._outline = file_format, outline

    def _arguments(self) -> dict[str, Any]:
        data = {"length": self._length(), "files": self._dataset.digest}
        return {"reader": self._format.reader, **data, **self._format.arguments()}

    def _label(self) -> str:
        return f"{self._format.reader}({self._outline})"

    def _bind(self, run: Run) -> None:
        super()._bind(run)
        self._records = ReadRecords(self._label(), self._dataset)
        # A stage's workers would read small records one by one, which costs more than it saves.
        self._read = None if self._format.has_small_records else self._records

    def _gather(self, epoch: Epoch, cursor: Cursor, indices: Indices) -> Iterator[Chunk]:
        chunks = self._blocks(epoch, indices)
        return self._in_runs(epoch, chunks) if self._format.has_small_records else chunks

    @timed
    def _in_runs(self, epoch: Epoch, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        # Each run waits once for the GIL. If waits counted, a busy trainer would shrink the runs.
        sizer = Sizer(_RUN_SECONDS)
        for chunk in chunks:
            done = 0
            while done < len(chunk):
                epoch.scope.check()
                started = cpu_clock.now()
                items, error = self._records.read_run(chunk.items[done : done + sizer.size], ())
                sizer.record(len(items), cpu_clock.now() - started)
                if items:
                    yield chunk[done : done + len(items)].holding(items)
                if error is not None:
                    raise error
                done += len(items)

    def _pages(self) -> Pages:
        """For `shuffle(window=)`, each file is a page."""
        return Pages(np.array(self._dataset.starts))

    def _blocks(self, epoch: Epoch, indices: Indices) -> Iterator[Chunk]:
        if self._dataset not in epoch.shared:
            epoch.shared[self._dataset] = None
            for position, name, error in self._dataset.damage():
                epoch.failures.append(Failure(self._label(), epoch.number, position, name, error))
        yield from super()._blocks(epoch, indices)
