"""Measure time and memory on a usual amount of data and on ten times as much. Linux only.

Each run reads half a shuffled epoch in a new process, and another process resumes from there.
Samples are tiny, so that what grows with their number shows.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from torchvision import transforms
from torchvision.datasets import ImageFolder

import spdl_nodes as sn
from soak import data, model
from spdl_nodes import vision as V

PICTURE = data.picture(1)
IMAGES, DOCUMENTS, ROWS = 20_000, 50_000, 2_000_000
CROP = [V.RandomResizedCrop(16)]


def write_folder(folder: Path, count: int) -> None:
    for first in range(0, count, 500):
        (original := folder / str(first) / "0.jpg").parent.mkdir()
        original.write_bytes(PICTURE)
        for number in range(1, 500):
            os.link(original, original.with_stem(str(number)))


def write_shards(folder: Path, count: int) -> None:
    fields = {"jpg": PICTURE, "cls": b"1"}
    content = data.tar({f"{n}.{name}": fields[name] for n in range(1000) for name in fields})
    (folder / "0.tar").write_bytes(content)
    for number in range(1, count // 1000):
        os.link(folder / "0.tar", folder / f"{number}.tar")


def write_beton(folder: Path, count: int) -> None:
    sn.write_beton(folder / "a.beton", [{"image": PICTURE, "label": 1}] * count, progress=False)


def write_text(folder: Path, count: int) -> None:
    lines = "".join(json.dumps({"text": model.document(n)}) + "\n" for n in range(10_000))
    (folder / "0.jsonl").write_text(lines)
    for number in range(1, count // 10_000):
        os.link(folder / "0.jsonl", folder / f"{number}.jsonl")


def write_parquet(folder: Path, count: int) -> None:
    import pyarrow.parquet

    columns = np.random.default_rng(0).integers(0, 1 << 20, (8, 100_000))
    table = pyarrow.table(dict(zip("abcdefgh", columns, strict=True)))
    pyarrow.parquet.write_table(table, folder / "0.parquet", row_group_size=25_000)
    for number in range(1, count // 100_000):
        os.link(folder / "0.parquet", folder / f"{number}.parquet")


def _cropped(samples: sn.Node, field: str = "image") -> sn.Node:
    return samples.shuffle().batch(100).fields(**{field: CROP}, workers=2).prefetch(2)


def drop_in(folder: Path) -> sn.DataLoader:
    steps = transforms.Compose([transforms.RandomResizedCrop(16), transforms.PILToTensor()])
    return sn.DataLoader(ImageFolder(folder, steps), 100, shuffle=True, num_workers=2)


def text(folder: Path) -> sn.Node:
    documents = sn.read_jsonl(f"{folder}/*.jsonl").shuffle().tokenize("bytes")
    return documents.pack(1024, eos=256).batch(8).collate().prefetch(2)


@dataclass(frozen=True)
class Case:
    write: Callable[[Path, int], None]
    build: Callable[[Path], Any]
    #: The usual number of items, and how many make a batch.
    count: int
    batch_size: float = 100


def _shards(indexed: bool) -> Callable[[Path], sn.Node]:
    return lambda folder: _cropped(sn.read_webdataset(f"{folder}/*.tar", indexed=indexed), "jpg")


_TOKENS_A_DOCUMENT = np.mean([len(model.document(n).encode()) + 1 for n in range(10_000)])
CASES = {
    "Image folder": Case(write_folder, lambda folder: _cropped(sn.image_folder(folder)), IMAGES),
    "Drop-in": Case(write_folder, drop_in, IMAGES),
    "Shards, indexed": Case(write_shards, _shards(indexed=True), IMAGES),
    "Shards, streamed": Case(write_shards, _shards(indexed=False), IMAGES),
    ".beton": Case(write_beton, lambda folder: _cropped(sn.read_beton(folder / "a.beton")), IMAGES),
    "Packed text": Case(write_text, text, DOCUMENTS, 8 * 1024 / _TOKENS_A_DOCUMENT),
    "Parquet": Case(
        write_parquet,
        lambda folder: sn.read_parquet(folder, batch_size=4000).shuffle().prefetch(2),
        ROWS,
        4000,
    ),
}


def _status_kib(name: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])


def _cpu_seconds() -> float:
    workers = psutil.Process().children()
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def _start(case: Case, small: Path, folder: Path, state: str | None) -> tuple[Any, Any, float, int]:
    """Return the graph, its loop, the seconds to its first batch, and the memory before that."""
    warm_up = case.build(small)  # Imports are no part of the figures.
    next(iter(warm_up))
    warm_up.close()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    memory, start = _status_kib("VmRSS"), time.perf_counter()
    graph = case.build(folder)
    if state:
        graph.load_state_dict(json.loads(state))
    next(batches := iter(graph))
    return graph, batches, time.perf_counter() - start, memory


def first_half(name: str, small: Path, folder: Path, count: int) -> tuple[float, float, float, str]:
    case = CASES[name]
    graph, batches, first, memory = _start(case, small, folder, None)
    cpu = _cpu_seconds()
    steps = sum(1 for _ in islice(batches, int(count / 2 / case.batch_size)))
    cpu = (_cpu_seconds() - cpu) / (steps * case.batch_size)
    workers = sum(worker.memory_full_info().uss for worker in psutil.Process().children())
    peak = (_status_kib("VmHWM") - memory) / 2**10 + workers / 2**20
    state = json.dumps(graph.state_dict())
    graph.close()
    return first, cpu, peak, state


def resume(name: str, small: Path, folder: Path, state: str) -> float:
    graph, _, seconds, _ = _start(CASES[name], small, folder, state)
    graph.close()
    return seconds


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def written(case: Case, root: str, count: int) -> Path:
    if not (folder := Path(root, f"{case.write.__name__}-{count}")).exists():
        folder.mkdir()
        in_new_process(case.write, folder, count)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m soak.scale", description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    parser.add_argument("--sizes", nargs="+", type=float, default=[1, 10], help="default: 1 10")
    options = parser.parse_args()
    print("| Data | Items | First batch | CPU an item | Peak memory | State | Resume |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(prefix="spdl-nodes-scale-") as root:
        for name in options.cases:
            case = CASES[name]
            small = written(case, root, case.count // 20)
            for count in (round(size * case.count) for size in options.sizes):
                folders = small, written(case, root, count)
                first, cpu, peak, state = in_new_process(first_half, name, *folders, count)
                again = in_new_process(resume, name, *folders, state)
                print(
                    f"| {name} | {count:,} | {first * 1e3:,.0f} ms | {cpu * 1e6:.3g} µs "
                    f"| {peak:.0f} MiB | {len(state):,} B | {again * 1e3:,.0f} ms |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
