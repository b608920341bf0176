"""`DatasetWriter`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from spdl_nodes.beton import Field
from spdl_nodes.beton._writer import (
    Preparer,
    checked_fields,
    checked_page_size,
    destination,
    write_prepared,
)
from spdl_nodes.dataloader.loader import DataLoader
from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.limits import own_cpus
from spdl_nodes.nodes.source import source

# Each worker holds two chunks of encoded samples.
_MAX_CHUNK = 32


class DatasetWriter:
    """Writes a `.beton`, which appears whole or not at all. As in FFCV, it replaces an old one.

    Args:
        fname: A local file.
        fields: The fields to store, by name, in the order of a sample's values.
        page_size: As for `sn.write_beton`.
        num_workers: How many encode samples at once. Below 1, one for each CPU that this rank has.
    """

    def __init__(
        self,
        fname: str | os.PathLike[str],
        fields: Mapping[str, Field],
        page_size: int | None = None,
        num_workers: int = -1,
    ) -> None:
        self.fname, self.fields = fname, checked_fields(fields)
        self.page_size = checked_page_size(page_size)
        self.num_workers = num_workers if num_workers > 0 else own_cpus()

    def from_indexed_dataset(
        self,
        dataset: Any,
        indices: Sequence[int] | None = None,
        chunksize: int = 100,
        shuffle_indices: bool = False,
    ) -> None:
        """Write `dataset[i]`, a tuple in the order of the fields, for each of `indices`."""
        order = np.arange(len(dataset)) if indices is None else np.array(indices)
        if shuffle_indices:
            np.random.shuffle(order)
        size = min(whole_number("chunksize", chunksize, least=1), _MAX_CHUNK)
        workers = min(self.num_workers, -(-len(order) // size))
        # Processes, as in FFCV: a dataset may seed a global generator or share an open file.
        chunks: DataLoader[Any] = DataLoader(
            _Prepared(dataset, order, Preparer(self.fields)),
            size,
            num_workers=workers if workers > 1 else 0,
            collate_fn=list,
        )
        try:
            self._write(chain.from_iterable(chunks), len(order))
        finally:
            chunks.close()

    def from_webdataset(self, shards: Sequence[str], pipeline: Callable[[Any], Any]) -> None:
        """Write what `pipeline(webdataset.WebDataset(shard))` gives, for each of `shards`."""
        try:
            from webdataset import WebDataset  # type: ignore[import-untyped]
        except ImportError:
            raise ImportError(
                "from_webdataset needs webdataset: pip install webdataset. Without it, use "
                "sn.write_beton(path, sn.read_webdataset(shards))."
            ) from None

        def samples() -> Iterator[Any]:
            for shard in shards:
                yield from pipeline(WebDataset(os.fspath(shard), shardshuffle=False))

        prepare = Preparer(self.fields)
        with source(samples).enumerate().map(prepare, workers=self.num_workers) as prepared:
            self._write(iter(prepared), None)

    def _write(self, prepared: Iterator[Any], count: int | None) -> None:
        write_prepared(destination(self.fname), self.fields, prepared, count, self.page_size, True)


class _Prepared(Dataset[list[Any]]):
    def __init__(self, dataset: Any, order: Any, prepare: Preparer) -> None:
        self._dataset, self._order, self._prepare = dataset, order, prepare

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, number: int) -> list[Any]:
        return self._prepare((number, self._dataset[self._order[number].item()]))
