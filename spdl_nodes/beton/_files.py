"""Indexed `.beton` files. Worker processes import this module, so it does not import torch."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.beton._contents import Contents
from spdl_nodes.beton._format import BetonLayout
from spdl_nodes.io._buffers import map_file
from spdl_nodes.sources.file_format import Layout
from spdl_nodes.sources.indexed_files import IndexedFiles, ReadRecords


class FilePages(NamedTuple):
    #: Each sample's page, counted over all files.
    numbers: NDArray[np.int64]
    #: `(file, offset, size)` of each page.
    spans: NDArray[np.int64]


class BetonFiles(IndexedFiles):
    def __init__(self, files: IndexedFiles) -> None:
        vars(self).update(vars(files))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "pages"}

    def contents(self, file: int) -> Contents:
        """The file must hold samples."""
        layout: BetonLayout = self.layout(file)
        return layout.contents

    @cached_property
    def pages(self) -> FilePages:
        numbers, spans = [np.empty(0, np.int64)], [np.empty((0, 3), np.int64)]
        len(self)
        for file in np.flatnonzero(np.diff(self._starts)).tolist():
            contents = self.contents(file)
            own, size = contents.page_numbers(), contents.page_size
            numbers.append(own + sum(map(len, spans)))
            offsets = np.arange(own.max() + 1) * size
            spans.append(np.stack(np.broadcast_arrays(file, offsets, size), axis=1))
        return FilePages(np.concatenate(numbers), np.concatenate(spans))


class _MappedFiles(IndexedFiles):
    """Its raw images are views of a mapping. Each read still checks that the file is unchanged."""

    def __init__(self, files: BetonFiles) -> None:
        len(files)
        vars(self).update(vars(files), _layouts={})
        self._files = files

    def _load(self, file: int) -> Layout:
        mapping = map_file(self.locations[file].name)
        layout = self._layouts[file] = BetonLayout(self._files.contents(file), mapping)
        return layout


class ReadSamples(ReadRecords):
    """Only `fields` reads runs, and keeps no sample, so only it is lent mapped memory."""

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "dataset": self.dataset}

    @cached_property
    def _mapped(self) -> ReadRecords:
        return ReadRecords(self.name, _MappedFiles(self.dataset))

    def read_run(
        self, indices: Sequence[int], dropped: Collection[str]
    ) -> tuple[list[Any], Exception | None]:
        return self._mapped.read_run(indices, dropped)
