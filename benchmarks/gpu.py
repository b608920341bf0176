"""The GPU paths beside their peers: python -m benchmarks.gpu

`--device cpu --quick` runs the same code without a GPU, to check it. Its figures mean nothing.
"""

import argparse
import io
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch.nn.functional import interpolate

import spdl_nodes as sn

#: A contestant's name, and one run of it.
Entry = tuple[str, Callable[[], object]]


@dataclass
class Race:
    title: str
    unit: str
    #: How many units one run is.
    amount: float
    entries: list[Entry]


def kernel(device: torch.device, scale: int) -> Iterator[Race]:
    frames = torch.randint(256, (scale, 1620, 1920), dtype=torch.uint8, device=device)
    out = sn.io.nv12_to_rgb(frames)
    source = torch.zeros((frames.numel() + out.numel()) // 2, dtype=torch.uint8, device=device)
    entries: list[Entry] = [
        ("spdl_nodes", partial(sn.io.nv12_to_rgb, frames, out=out)),
        ("spdl_nodes, into planes", partial(sn.io.nv12_to_rgb, frames, out=out.contiguous())),
        ("a plain copy of as many bytes", partial(torch.empty_like(source).copy_, source)),
    ]
    yield Race("NV12 to RGB, 1080p", "GB/s read and written", 2 * source.numel() / 1e9, entries)
    entries = [
        ("spdl_nodes", partial(sn.io.nv12_to_rgb, frames, size=(224, 224))),
        ("converted, then resized by torch", lambda: _resized(sn.io.nv12_to_rgb(frames), 224)),
    ]
    yield Race("NV12 to RGB, 1080p to 224x224", "frames/s", scale, entries)


def transfer(device: torch.device, scale: int) -> Iterator[Race]:
    batches = [torch.randint(256, (4 * scale, 3, 224, 224), dtype=torch.uint8)] * scale
    pinned = [batches[0].pin_memory() if device.type == "cuda" else batches[0]] * scale
    weights = torch.randn(64 * scale, 64 * scale, device=device)

    def entries(step: Callable[[torch.Tensor], object]) -> list[Entry]:
        def loop(source: Callable[[], Iterator[torch.Tensor]]) -> Callable[[], None]:
            def run() -> None:
                for batch in source():
                    step(batch)

            return run

        def in_loop(items: list[torch.Tensor]) -> Iterator[torch.Tensor]:
            return (batch.to(device, non_blocking=True) for batch in items)

        loader = torch.utils.data.DataLoader(batches, None, pin_memory=device.type == "cuda")
        return [
            ("spdl_nodes", loop(sn.source(batches).to_device(device).__iter__)),
            ("spdl_nodes, already pinned", loop(sn.source(pinned).to_device(device).__iter__)),
            ("a plain copy", loop(partial(in_loop, batches))),
            ("a plain copy, already pinned", loop(partial(in_loop, pinned))),
            ("DataLoader(pin_memory=True)", loop(partial(in_loop, loader))),
        ]

    yield Race("Host to device", "GB/s", scale * batches[0].numel() / 1e9, entries(len))
    busy = entries(lambda batch: (weights @ weights @ weights, batch.sum()))
    yield Race("Host to device, beside a step", "steps/s", scale, busy)


def video(device: torch.device, scale: int) -> Iterator[Race]:
    from torchcodec.decoders import VideoDecoder

    data = _video(frames=75 if scale == 1 else 300)
    starts = np.random.default_rng(0).integers(len(VideoDecoder(data)) - 60, size=2 * scale)
    clips = [list(range(start, start + 64, 4)) for start in starts.tolist()]

    def ours(indices: list[int], device: torch.device = device) -> torch.Tensor:
        return sn.media.load_video(data, indices, size=(112, 112), device=device).data

    def theirs(indices: list[int]) -> torch.Tensor:
        decoder = VideoDecoder(data, device=str(device), seek_mode="approximate")
        frames = decoder.get_frames_at(indices).data
        if device.type == "cuda" and decoder.cpu_fallback:
            raise RuntimeError(f"torchcodec did not use NVDEC: {decoder.cpu_fallback}")
        return _resized(frames, 112)

    if (difference := (ours(clips[0]).float() - theirs(clips[0])).abs().mean()) > 3:
        raise RuntimeError(f"the clips differ from torchcodec's by {difference:.1f} levels")
    decoders = {
        "spdl_nodes": ours,
        "spdl_nodes, on the CPU": partial(ours, device=torch.device("cpu")),
        "torchcodec": theirs,
    }
    for threads in 1, 4:
        with ThreadPoolExecutor(threads) as pool:
            entries = [(name, partial(_each, pool, f, clips)) for name, f in decoders.items()]
            title = f"H.264 clips of 16 frames, 340x256 to 112x112, {threads} thread(s)"
            yield Race(title, "clips/s", len(clips), entries)


def jpeg(device: torch.device, scale: int) -> Iterator[Race]:
    from PIL import Image
    from torchcodec.decoders import decode_jpeg

    Image.fromarray(_picture(375, 500)).save(file := io.BytesIO(), "JPEG", quality=90)
    files = [file.getvalue()] * 4 * scale
    entries: list[Entry] = [
        ("spdl_nodes", partial(sn.io.decode_image, files, device=device)),
        ("spdl_nodes, on one CPU core", partial(sn.io.decode_image, files)),
        ("torchcodec", partial(decode_jpeg, files, device=device)),
    ]
    yield Race("JPEG, 500x375", "images/s", len(files), entries)


def _each(pool: ThreadPoolExecutor, function: Callable[..., object], items: list[object]) -> None:
    list(pool.map(function, items))


def _resized(frames: torch.Tensor, side: int) -> torch.Tensor:
    resized = interpolate(frames.float(), (side, side), mode="bilinear", antialias=True)
    return resized.round_().to(torch.uint8)


def _picture(height: int, width: int) -> np.ndarray:
    """Detail at every scale, as in a photograph."""
    generator = torch.Generator().manual_seed(0)
    layers = (torch.rand(1, 3, side, side, generator=generator) for side in (4, 16, 64, 256))
    mean = sum(interpolate(layer, (height, width), mode="bilinear") for layer in layers) / 4
    return (255 * mean[0]).permute(1, 2, 0).to(torch.uint8).contiguous().numpy()


def _video(frames: int) -> bytes:
    import av

    scene = _picture(256, 340 + frames)
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", 30, {"g": "60", "preset": "veryfast"})
        stream.height, stream.width = 256, 340
        for left in range(frames):
            pixels = np.ascontiguousarray(scene[:, left : left + 340])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def seconds(run: Callable[[], object], device: torch.device, least: float) -> float:
    """Time enough runs to fill `least` seconds, up to the end of the device's work."""
    count = 1
    while True:
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        for _ in range(count):
            run()
        torch.get_device_module(device).synchronize()
        if (elapsed := time.perf_counter() - started) >= least:
            return elapsed / count
        count *= 4


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cuda"))
    parser.add_argument("--quick", action="store_true", help="tiny inputs, run once")
    options = parser.parse_args(arguments)
    device, failed = options.device, False
    if device.type == "cuda" and not torch.cuda.is_available():
        print("NOT RUN: every benchmark, because torch sees no GPU")
        return 1
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    scale, rounds, least = (1, 1, 0.0) if options.quick else (64, 3, 0.1)
    print(f"On {where}, with torch {torch.__version__}; the median of {rounds}")
    for races in kernel, transfer, video, jpeg:
        try:
            for race in races(device, scale):
                print(f"\n{race.title}, in {race.unit}")
                for name, run in race.entries:
                    run()
                    took = statistics.median(seconds(run, device, least) for _ in range(rounds))
                    print(f"  {name:36}{race.amount / took:12,.1f}", flush=True)
        except Exception as error:  # The machine may be hard to come by, so the others still run.
            print(f"\nNOT RUN: the rest of {races.__name__}: {type(error).__name__}: {error}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
