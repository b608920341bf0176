"""The graphs, each with the lines that one epoch of it must give."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

import spdl_nodes as sn
from soak import functions, model, observe
from soak.server import RETRIES
from spdl_nodes import vision as V


@dataclass(frozen=True)
class Setup:
    """Where the data is, and the settings that may change nothing but the speed."""

    folder: Path
    url: str
    workers: int = 2
    backend: str = "thread"
    depth: int = 2

    @property
    def pool(self) -> dict[str, Any]:
        return {"workers": self.workers, "backend": self.backend}

    def ahead(self, node: sn.Node) -> sn.Node:
        return node.prefetch(self.depth) if self.depth else node


@dataclass(frozen=True)
class Job:
    build: Callable[[Setup], Any]
    observe: Callable[[Any], list[str]]
    expected: list[str]
    #: The writer of its files.
    data: str | None = None
    #: Whether an epoch's batches are the same in every run.
    is_repeatable: bool = True
    #: Whether its worker processes start without importing torch, which takes seconds.
    starts_quickly: bool = False
    #: Turns all that was observed in an epoch into lines.
    assemble: Callable[[list[str]], list[str]] = list


def _augment(samples: sn.Node, setup: Setup, **options: Any) -> sn.Node:
    image = [V.RandomResizedCrop(32), V.RandomHorizontalFlip()]
    return setup.ahead(samples.fields(image=image, on_error="skip", **setup.pool, **options))


def folder(setup: Setup) -> sn.Node:
    samples = sn.image_folder(setup.folder / "images").shuffle(seed=1)
    return _augment(samples.map(functions.folder_sample), setup, batch_size=16)


def remote_folder(setup: Setup) -> sn.Node:
    samples = sn.image_folder(f"{setup.url}/images/", retries=RETRIES).shuffle(seed=2)
    return _augment(samples.map(functions.folder_sample).batch(16), setup)


def _shards(setup: Setup, paths: str, **options: Any) -> sn.Node:
    samples = sn.read_webdataset(paths, on_error="skip", retries=RETRIES, **options)
    return _augment(samples.shuffle(seed=3, buffer=50).map(functions.shard_sample).batch(16), setup)


def local_shards(setup: Setup) -> sn.Node:
    return _shards(setup, f"{setup.folder}/shards/plain-*.tar")


def remote_shards(setup: Setup) -> sn.Node:
    return _shards(setup, f"{setup.url}/shards/mixed-{{0..5}}.tar", interleave=3)


def cached_shards(setup: Setup) -> sn.Node:
    """The trainers share a cache that holds about half of the shards."""
    cache = {"cache_dir": setup.folder / "downloads", "cache_bytes": 350_000}
    return _shards(setup, f"{setup.url}/shards/plain-{{0..5}}.tar", **cache)


def beton(setup: Setup) -> sn.Node:
    samples = sn.read_beton(setup.folder / "beton/pictures.beton")
    return _augment(samples.shuffle(seed=4).batch(16), setup)


def _pack(documents: sn.Node, setup: Setup, mode: str) -> sn.Node:
    rows = documents.tokenize("bytes", **setup.pool).pack(160, mode=mode, eos=observe.EOS)
    return setup.ahead(rows.batch(16).collate())


def split_text(setup: Setup) -> sn.Node:
    documents = sn.read_jsonl(f"{setup.folder}/text/*.jsonl", on_error="skip")
    return _pack(documents.shuffle(seed=5), setup, "split")


def remote_text(setup: Setup) -> sn.Node:
    paths = [f"{setup.url}/text/{name}" for name in ("0.jsonl", "1.jsonl.gz", "2.jsonl")]
    documents = sn.read_jsonl(paths, on_error="skip", retries=RETRIES)
    return _pack(documents.shuffle(seed=6, buffer=100), setup, "fit")


def _parquet(setup: Setup, root: object) -> sn.Node:
    options = {"batch_size": 400, "shuffle_rows": 1500, "on_error": "skip", "retries": RETRIES}
    batches = sn.read_parquet(f"{root}/tables/{{0..3}}.parquet", **options)
    step = sn.tables.Select("number", "value", "name")
    return setup.ahead(batches.shuffle(seed=7).map(step, **setup.pool))


def parquet(setup: Setup) -> sn.Node:
    return _parquet(setup, setup.folder)


def remote_parquet(setup: Setup) -> sn.Node:
    return _parquet(setup, setup.url)


def csv(setup: Setup) -> sn.Node:
    return setup.ahead(sn.read_csv(f"{setup.folder}/tables/*.csv", batch_size=400).shuffle(seed=8))


def _media(setup: Setup, field: str, steps: list[Any], batch_size: int) -> sn.Node:
    files = sn.list_files(setup.folder / field).shuffle(seed=9)
    samples = files.map(partial(functions.file_sample, field)).batch(batch_size)
    return setup.ahead(samples.fields(**{field: steps}, on_error="skip", **setup.pool))


def audio(setup: Setup) -> sn.Node:
    return _media(setup, "audio", [sn.media.RandomAudioCrop(0.5)], 4)


def video(setup: Setup) -> sn.Node:
    return _media(setup, "video", [sn.media.RandomClip(4), V.RandomResizedCrop(16)], 2)


def merged(setup: Setup) -> sn.Node:
    """An indexed input and a stream."""
    indexed = sn.source(range(300)).shuffle(seed=10)
    stream = sn.source(lambda: iter(range(30, model.NUMBERS // 10))).flat_map(functions.ten_from)
    numbers = sn.merge(indexed, stream.shuffle(seed=11, buffer=30), weights=[2, 1])
    samples = numbers.map(functions.square_or_fail, on_error="skip", **setup.pool)
    return setup.ahead(samples.random_map(functions.add_noise, workers=2).batch(20))


def routed(setup: Setup) -> sn.Node:
    """A branch of async calls, and one on the pool."""
    branches = {
        0: lambda node: node.map(functions.square_later, workers=16, on_error="skip"),
        1: lambda node: node.map(functions.square_or_fail, on_error="skip", **setup.pool),
    }
    numbers = sn.source(range(model.NUMBERS)).shuffle(seed=12)
    samples = numbers.route(lambda number: number % 2, branches)
    return setup.ahead(samples.batch(20, by=lambda sample: sample["number"] % 3))


def unordered(setup: Setup) -> sn.Node:
    numbers = sn.source(range(model.NUMBERS)).shuffle(seed=13)
    samples = numbers.map(functions.square_or_fail, ordered=False, on_error="skip", **setup.pool)
    return setup.ahead(samples.batch(20))


def subprocess(setup: Setup) -> sn.Node:
    """The whole graph runs in one process."""
    samples = sn.source(range(model.NUMBERS)).shuffle(seed=14).map(functions.square, workers=2)
    return samples.batch(20).prefetch(setup.depth + 1, backend=setup.backend)


class Squares:
    def __len__(self) -> int:
        return model.NUMBERS

    def __getitem__(self, number: int) -> dict[str, Any]:
        return {
            "number": number,
            "array": np.resize(functions.square_or_fail(number)["array"], 999),
        }


class StreamedSquares(IterableDataset):
    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        for number in range(worker.id, model.NUMBERS, worker.num_workers):
            yield {"number": number, "array": torch.full((999,), number**2)}


def drop_in(setup: Setup) -> sn.DataLoader:
    """Workers that live for one epoch, and an order from torch's global generator."""
    workers = {"num_workers": setup.workers, "worker_method": setup.backend}
    return sn.DataLoader(Squares(), 20, shuffle=True, on_error="skip", **workers)


def drop_in_stream(setup: Setup) -> sn.DataLoader:
    """An iterable dataset resumes only on as many workers as it had."""
    workers = {"num_workers": 2, "worker_method": setup.backend, "persistent_workers": True}
    return sn.DataLoader(StreamedSquares(), 20, **workers)


_IN_FOLDER = model.pictures(model.good(model.PICTURES))
_IN_SHARDS = model.pictures(model.good(model.CUT_AT))
_DOCUMENTS = [model.document(number) for number in model.good(model.DOCUMENTS)]
_ALL_NUMBERS = model.numbers(range(model.NUMBERS))
_GOOD_NUMBERS = model.numbers(model.good(model.NUMBERS))

JOBS = {
    job.build.__name__: job
    for job in [
        Job(folder, observe.pictures, _IN_FOLDER, "images"),
        Job(remote_folder, observe.pictures, _IN_FOLDER, "images"),
        Job(local_shards, observe.pictures, _IN_SHARDS, "shards"),
        Job(remote_shards, observe.pictures, _IN_SHARDS, "shards"),
        Job(cached_shards, observe.pictures, _IN_SHARDS, "shards"),
        Job(beton, observe.pictures, model.pictures(range(model.PICTURES)), "beton"),
        Job(split_text, observe.packed_text, _DOCUMENTS, "text", assemble=observe.documents),
        Job(remote_text, observe.packed_text, _DOCUMENTS, "text", assemble=observe.documents),
        Job(parquet, observe.rows, model.rows(), "tables"),
        Job(remote_parquet, observe.rows, model.rows(), "tables"),
        Job(csv, observe.rows, model.rows(), "tables"),
        Job(audio, observe.recordings, model.recordings(), "audio"),
        Job(video, observe.videos, model.videos(), "video"),
        Job(merged, observe.numbers, _GOOD_NUMBERS, starts_quickly=True),
        Job(routed, observe.numbers, _GOOD_NUMBERS, starts_quickly=True),
        Job(unordered, observe.numbers, _GOOD_NUMBERS, is_repeatable=False, starts_quickly=True),
        Job(subprocess, observe.numbers, _ALL_NUMBERS),
        Job(
            drop_in,
            observe.collated_numbers,
            _GOOD_NUMBERS,
            is_repeatable=False,
            starts_quickly=True,
        ),
        Job(drop_in_stream, observe.collated_numbers, _ALL_NUMBERS, starts_quickly=True),
    ]
}
