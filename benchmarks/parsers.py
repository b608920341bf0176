"""Time the parsers of spdl_nodes.io beside SPDL's and stock Python's, on files in memory."""

import argparse
import gzip
import io
import platform
import tarfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from statistics import median
from typing import Any

import numpy as np
import soundfile

from benchmarks import report
from benchmarks.job import missing_package
from spdl_nodes import io as ours

spdl = None if missing_package("spdl.io") else import_module("spdl.io")
rng = np.random.default_rng(0)

Parse = Callable[[bytes], Any]


@dataclass
class Case:
    title: str
    file: bytes
    ours: Parse
    #: None where SPDL cannot read the file.
    spdl: Parse | None
    stock: Parse
    #: Times are given for one of this many.
    items: int = 1


def written(write: Callable[[io.BytesIO], object]) -> bytes:
    write(file := io.BytesIO())
    return file.getvalue()


def wav_case(title: str, subtype: str, dtype: str) -> Case:
    samples = rng.uniform(-1, 1, (160_000, 2))
    return Case(
        title,
        written(lambda file: soundfile.write(file, samples, 16_000, subtype, format="WAV")),
        ours.load_wav,
        (lambda data: np.asarray(spdl.load_wav(data))) if subtype == "PCM_16" else None,
        lambda data: soundfile.read(io.BytesIO(data), dtype=dtype)[0],
    )


def tar_of(count: int, make: Callable[[], bytes]) -> bytes:
    def write(file: io.BytesIO) -> None:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for number in range(count):
                info, data = tarfile.TarInfo(f"train/{number:08}.jpg"), make()
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))

    return written(write)


def stock_tar(data: bytes) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for member in archive:
            yield member.name, archive.extractfile(member).read()


def tar_cases() -> Iterator[Case]:
    small = tar_of(1000, lambda: rng.bytes(1000))
    large = tar_of(200, lambda: rng.bytes(110_000))
    for size, file, count in ("1 kB", small, 1000), ("110 kB", large, 200):
        yield Case(
            f"TAR, per member of {size}",
            file,
            ours.iter_tar,
            lambda data: spdl.iter_tarfile(data),
            stock_tar,
            count,
        )
        yield Case(
            f"TAR from a file-like, per member of {size}",
            file,
            lambda data: ours.iter_tar(io.BytesIO(data)),
            lambda data: spdl.iter_tarfile(io.BytesIO(data)),
            stock_tar,
            count,
        )
    text = tar_of(200, lambda: str(rng.integers(0, 1000, 2000).tolist()).encode())
    yield Case(
        "TAR with gzip, per member of 10 kB",
        gzip.compress(text, 6),
        ours.iter_tar,
        lambda data: spdl.iter_tarfile(gzip.GzipFile(fileobj=io.BytesIO(data))),
        stock_tar,
        200,
    )


def npz_case(title: str, save: Callable[..., None]) -> Case:
    arrays = {f"array{i}": rng.poisson(20, (128, 256)).astype(np.float32) for i in range(8)}
    return Case(
        title,
        written(lambda file: save(file, **arrays)),
        lambda data: list(ours.load_npz(data).values()),
        lambda data: list(spdl.load_npz(data).values()),
        lambda data: list(np.load(io.BytesIO(data)).values()),
    )


def cases() -> Iterator[Case]:
    yield wav_case("WAV, 10 s", "PCM_16", "int16")
    yield wav_case("WAV, 10 s of 24 bits", "PCM_24", "int32")
    yield from tar_cases()
    yield Case(
        "NPY, 1 MiB",
        written(lambda file: np.save(file, rng.random((512, 512), np.float32))),
        ours.load_npy,
        lambda data: spdl.load_npy(data),
        lambda data: np.load(io.BytesIO(data)),
    )
    yield npz_case("NPZ, 8 arrays of 128 KiB", np.savez)
    yield npz_case("NPZ, the same compressed", np.savez_compressed)


def contents(result: Any) -> Any:
    if isinstance(result, np.ndarray):
        return result.dtype, result.shape, result.tobytes()
    if isinstance(result, Iterator | list | tuple):
        return [contents(item) for item in result]
    return result if isinstance(result, str) else bytes(result)


def seconds_a_call(parse: Parse, file: bytes, calls: int) -> float:
    lazy = isinstance(parse(file), Iterator)
    start = time.perf_counter()
    if lazy:
        for _ in range(calls):
            deque(parse(file), maxlen=0)
    else:
        for _ in range(calls):
            parse(file)
    return (time.perf_counter() - start) / calls


def measure(case: Case, rounds: int) -> list[str]:
    parsers = {"ours": case.ours, "spdl": spdl and case.spdl, "stock": case.stock}
    parsers = {name: parse for name, parse in parsers.items() if parse}
    expected = contents(case.stock(case.file))
    for name, parse in parsers.items():
        if contents(parse(case.file)) != expected:
            raise SystemExit(f"{case.title}: the result of {name} differs from the stock reader's")
    calls = {
        name: 1 + int(0.02 / seconds_a_call(parse, case.file, 3)) for name, parse in parsers.items()
    }
    times: dict[str, list[float]] = {name: [] for name in parsers}
    # Each round runs everything once, so that a slow spell of the machine is shared out.
    for _ in range(rounds):
        for name, parse in parsers.items():
            times[name].append(seconds_a_call(parse, case.file, calls[name]) * 1e6 / case.items)
    took = {name: median(samples) for name, samples in times.items()}
    return [
        case.title,
        *(report.number(took[name]) if name in took else "" for name in ("ours", "spdl", "stock")),
        *(
            f"{took[name] / took['ours']:.1f}x" if name in took else ""
            for name in ("spdl", "stock")
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parsers", description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="runs of each (default: 11)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error(f"--rounds must be at least 1, not {rounds}")
    print(f"{platform.platform()}, Python {platform.python_version()}, NumPy {np.__version__}")
    header = ["parser", "spdl_nodes, µs", "SPDL, µs", "stock, µs", "vs SPDL", "vs stock"]
    print("\n".join(report.table(header, [measure(case, rounds) for case in cases()])))
    if spdl is None:
        print("SPDL: skipped, spdl not installed")


if __name__ == "__main__":
    main()
