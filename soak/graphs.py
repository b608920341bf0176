"""The graphs that the soak runs."""

from collections.abc import Iterator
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


def interleaved(setup: Setup) -> sn.Node:
    """Inner graphs come and go, and a bucket replays its window on a resume."""
    tens = sn.source(range(model.NUMBERS // 10)).shuffle(seed=15)
    numbers = tens.interleave(lambda ten: sn.source(list(functions.ten_from(ten))).prefetch(), 3)
    samples = numbers.map(functions.square, **setup.pool)
    return setup.ahead(samples.bucket("array", batch_size=20, buffer=90))


def forked(setup: Setup) -> sn.Node:
    """Two branches of one input must stay in step."""
    left, right = sn.source(range(model.NUMBERS)).shuffle(seed=16).fork(2)
    pairs = sn.zip(left, right.map(functions.square, **setup.pool))
    return setup.ahead(pairs.map(lambda pair: pair[1] | {"number": pair[0]}).batch(20))


def disk_cache(setup: Setup) -> sn.Node:
    """The trainers share it, and each setting fills a part of its own, so kills meet writes."""
    samples = sn.source(range(model.NUMBERS)).map(functions.square, **setup.pool)
    cached = samples.cache(setup.folder / "cache", key=repr((setup.pool, setup.depth)))
    return setup.ahead(cached.shuffle(seed=17).batch(20))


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
