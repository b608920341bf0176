"""Work that reaches every native function. Each of `WORKLOADS` takes a folder that `prepare` has
filled, and returns what several threads then call at once, on the same inputs.
"""

import gzip
import io
import tempfile
import threading
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
import soundfile
import torch
from PIL import Image

import spdl_nodes as sn
from fuzz import writers
from soak import data
from soak.tsan.meeting import THREADS
from spdl_nodes import media
from spdl_nodes import tables as T
from spdl_nodes import vision as V
from spdl_nodes.io import _native_image
from spdl_nodes.io._image_pipeline import ImagePipeline
from spdl_nodes.text import Tokenizer

Work = Callable[[], Any]
#: The parsers keep the GIL for less.
LARGE = 300_000


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def _jpeg(pixels: np.ndarray, mode: str = "RGB", **options: Any) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", **options)
    return file.getvalue()


def _first(node: sn.Node, count: int = 2) -> list[Any]:
    with node:
        return list(islice(node, count))


def prepare(folder: Path) -> None:
    for name in "audio", "video", "beton":
        (folder / name).mkdir()
        data.WRITERS[name](folder / name)
    (folder / "images" / "a").mkdir(parents=True)
    kinds = [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}]
    for number, options in enumerate([*kinds, {"mode": "L"}, {"mode": "CMYK"}]):
        (folder / f"images/a/{number}.jpg").write_bytes(_jpeg(_noise(150, 200, 3), **options))
    Image.fromarray(_noise(60, 80, 4)).save(folder / "images/a/6.png")


def decoding(folder: Path) -> Work:
    files = [path.read_bytes() for path in sorted(folder.glob("images/a/*"))]

    def decode(content: bytes) -> Any:
        try:
            return sn.io.decode_image(content, exif=True)
        except sn.FormatError as error:
            return str(error)

    damaged = [files[0][:2000], files[1][:2000], files[0][:100]]
    return lambda: [
        [decode(content) for content in files + damaged],
        _native_image.jpeg_orientation(memoryview(files[0])),  # For decoders other than ours.
    ]


def augmentation(folder: Path) -> Work:
    """Workers write into one batch, too."""
    colour = [V.ColorJitter(0.4, 0.4, 0.4, 0.1), V.RandomGrayscale(0.5), V.GaussianBlur(5)]
    levels = [V.RandomEqualize(), V.RandomAutocontrast(), V.RandomAdjustSharpness(2)]
    floats = [V.Normalize([0.5] * 3, [0.2] * 3), V.RandomErasing(value="random")]
    lists = [
        [V.RandomResizedCrop(48), V.RandomHorizontalFlip(), *floats, V.ToDtype(torch.bfloat16)],
        [V.Resize(40, "bicubic"), V.CenterCrop(48), *colour, *levels, V.RandomSolarize(128)],
        [V.RandomCrop(48, 4, padding_mode="reflect"), V.RandAugment(4), V.TrivialAugmentWide()],
        [V.Resize((32, 32), "nearest"), V.RandomAffine(30, interpolation="bilinear"), V.Pad(2)],
        [V.Views([V.RandomResizedCrop(48), *colour], [V.RandomResizedCrop(16)])],
    ]
    batches = sn.image_folder(folder / "images").batch(7)
    return lambda: [_first(batches.fields(image=steps, workers=2)) for steps in lists]


def masks_and_boxes(folder: Path) -> Work:
    extras = {"mask": _noise(150, 200), "boxes": torch.tensor([[10.0, 20, 90, 120]])}
    samples = sn.image_folder(folder / "images").take(4).map(lambda sample: sample | extras)
    image = [V.RandomResizedCrop(48), V.RandomRotation(20)]
    followers = {"mask": [V.Mask(like="image")], "boxes": [V.Boxes(like="image")]}
    return lambda: _first(samples.batch(4).fields(image=image, **followers, workers=2))


def drop_in(folder: Path) -> Work:
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    steps = [transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor()]
    dataset = ImageFolder(folder / "images", transforms.Compose(steps))
    return lambda: list(sn.DataLoader(dataset, 2, num_workers=2, worker_method="thread"))


def beton(folder: Path) -> Work:
    batches = sn.read_beton(folder / "beton/pictures.beton").shuffle().batch(12)
    return lambda: _first(batches.fields(image=[V.RandomResizedCrop(24)], workers=2))


def video(folder: Path) -> Work:
    paths = [folder / "video" / name for name in ("1.mp4", "2.mp4", "3.mkv")]
    batches = sn.source([{"video": sn.File(path)} for path in paths]).batch(3)
    steps = [media.RandomClip(4, 2), V.RandomResizedCrop(16)]
    return lambda: [
        [media.load_video(path, [0, 7], size).data for path in paths for size in (None, (20, 30))],
        _first(batches.fields(video=steps, workers=2)),
        _native_image.trace(ImagePipeline(), (48, 64), 0),  # Otherwise only a GPU's clips call it.
    ]


def nv12(folder: Path) -> Work:
    frames = torch.from_numpy(_noise(2, 72, 64))
    return lambda: [sn.io.nv12_to_rgb(frames, size=size) for size in (None, (20, 30))]


def audio(folder: Path) -> Work:
    samples = _noise(LARGE // 4, 2) / 256
    soundfile.write(wide := folder / "wide.wav", samples, 8000, "PCM_24")
    # Pages are released only from a long recording.
    soundfile.write(long := folder / "long.wav", np.zeros((1 << 22, 2), np.int16), 8000)
    soundfile.write(folder / "audio" / "a.mp3", samples[:20_000], 44_100)
    paths = [folder / "audio" / name for name in ("0.wav", "1.flac", "a.mp3")]
    return lambda: [
        [media.load_audio(path, sample_rate=11_025, channels=1).data for path in paths],
        [sn.io.parse_wav(content := wide.read_bytes()), sn.io.load_wav(content)],
        sum(chunk.data.shape[1] for chunk in media.stream_audio(long, 1 << 20)),
    ]


def archives(folder: Path) -> Work:
    members = [(f"{number:0200}.bin", b"%d" % number) for number in range(1200)]
    # A tf.train.Example with the feature a=[b"b"].
    example = bytes.fromhex("0a0c0a0a0a016112050a030a0162")
    records = writers.tfrecord([example, bytes(LARGE), example])
    files = {"a.tar": writers.tar(members), "a.zip": writers.zip_of(members), "a.tfrecord": records}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    array, packed = writers.npy(_noise(9)), gzip.compress(records)
    start = threading.Barrier(THREADS)

    def read(reader: Callable[..., sn.Node], name: str, **options: Any) -> list[Any]:
        """With a shared cache, only one thread would build the index."""
        node = reader(folder / name, cache_dir=tempfile.mkdtemp(dir=folder), **options)
        if threading.current_thread() is not threading.main_thread():
            start.wait(60)
        return _first(node)

    return lambda: [
        [bytes(content) for _, content in islice(sn.io.iter_tar(files["a.tar"]), 9)],
        [len(record) for each in (records, packed) for record in sn.io.iter_tfrecord(each)],
        [sn.io.parse_example(example), sn.io.load_npy(array)],
        [read(sn.read_tar, "a.tar", indexed=indexed) for indexed in (True, False)],
        read(sn.read_zip, "a.zip"),
        read(sn.read_tfrecord, "a.tfrecord", parse=False),
    ]


def text(folder: Path) -> Work:
    path = folder / "a.csv"
    path.write_text("a,b\n" + "".join(f'{number},"x, {number}"\n' for number in range(30_000)))
    return lambda: [
        _first(sn.read_lines(path).shuffle()),
        _first(sn.read_csv(path, types={"a": int}, indexed=False)),
        _first(sn.read_csv(path, batch_size=100)),
        Tokenizer("whitespace", vocab=["a", "b"])("a b a"),
    ]


def tables(folder: Path) -> Work:
    numbers = pyarrow.array(np.arange(40_000), mask=_noise(40_000) < 30)
    lists = pyarrow.ListArray.from_arrays(np.arange(0, 160_001, 4), np.arange(160_000))
    table = pyarrow.table({"a": numbers, "b": numbers.cast("string"), "c": lists})
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    steps = T.Compose(T.FillNull("a", 0), T.FirstN("c", 2), T.Hash(["b", "c"], 1000))
    batches = sn.read_parquet(folder / "a.parquet", batch_size=40_000).shuffle()
    return lambda: [batch[:50] for batch in _first(batches.map(steps))]


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        *(decoding, augmentation, masks_and_boxes, drop_in, beton, video, nv12),
        *(audio, archives, text, tables),
    )
}
