"""`read_beton`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import numpy as np

from spdl_nodes.beton._contents import checked_classes
from spdl_nodes.beton._fields import Field
from spdl_nodes.beton._files import BetonFiles, ReadSamples
from spdl_nodes.beton._format import BetonFormat
from spdl_nodes.engine.chunk import Chunk
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.quasi_random import Pages
from spdl_nodes.sources.reader import IndexedReader, ReaderOptions, read_files
from spdl_nodes.storage import Paths

_ANNOUNCED_AT_ONCE = 128
# Linux reads no more than a device's read-ahead for one request, and this is its default.
_ADVICE_BYTES = 1 << 17


def read_beton(
    paths: Paths,
    *,
    custom_fields: Mapping[str, type[Field]] | None = None,
    mmap: bool = True,
    **options: Unpack[ReaderOptions],
) -> Node[dict[str, Any]]:
    """Give a dict for each sample of files in FFCV's format. See docs/beton.md.

    An image is a JPEG's bytes or an `(H, W, 3)` array, and `.fields` decodes either. Local,
    uncompressed files are indexed, and others stream.

        sn.read_beton("train.beton").shuffle().shard().batch(64).fields(image=[...], workers=8)

    Args:
        paths: A path, URL, glob or brace pattern, or a list of them.
        custom_fields: The class of each field that is not of a built-in kind.
        mmap: Let `.fields` crop raw images straight from a memory map of the file.
        options: Those of every reader: `indexed`, `on_error`, `interleave`, `storage_options`,
            `retries`, `cache_dir` and `cache_bytes`. See docs/readers.md.
    """
    node = read_files(paths, BetonFormat(checked_classes(custom_fields)), **options)
    return BetonReader(node, bool(mmap)) if isinstance(node, IndexedReader) else node


class BetonReader(IndexedReader):
    _dataset: BetonFiles

    def __init__(self, plain: IndexedReader, maps: bool) -> None:
        super().__init__(BetonFiles(plain._dataset), plain._format, plain._outline)
        self._maps = maps

    def _bind(self, run: Run) -> None:
        super()._bind(run)
        if self._maps:
            self._read = self._reader = ReadSamples(self._label(), self._dataset)

    def _pages(self) -> Pages:
        return Pages.numbered(self._dataset.pages.numbers)

    def _blocks(self, epoch: Epoch, indices: Indices) -> Iterator[Chunk]:
        chunks = super()._blocks(epoch, indices)
        if self._open_pages is None or not hasattr(os, "posix_fadvise"):
            return chunks
        return self._reading_pages(chunks, self._open_pages)

    def _reading_pages(self, chunks: Iterator[Chunk], window: int) -> Iterator[Chunk]:
        """Have the system read each page whole as it is opened: one seek, not one a sample."""
        pages, count = self._dataset.pages, 0
        patience = 2 * (window + _ANNOUNCED_AT_ONCE)
        last_used = np.full(len(pages.spans), -patience)
        for chunk in chunks:
            for start in range(0, len(chunk), _ANNOUNCED_AT_ONCE):
                part = chunk[start : start + _ANNOUNCED_AT_ONCE]
                used = np.unique(pages.numbers[part.items])
                for file, offset, size in pages.spans[used[last_used[used] <= count - patience]]:
                    _read_ahead(self._dataset.locations[file].name, int(offset), int(size))
                last_used[used] = count = count + len(part)
                yield part


def _read_ahead(path: str, offset: int, size: int) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:  # The reading itself reports it.
        return
    try:
        for at in range(offset, offset + size, _ADVICE_BYTES):
            os.posix_fadvise(descriptor, at, _ADVICE_BYTES, os.POSIX_FADV_WILLNEED)
    except OSError:
        pass
    finally:
        os.close(descriptor)
