"""Writes the model's data, bad files included, with other libraries than ours where one can."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

import spdl_nodes as sn
from soak import model


def _spoil(number: int, content: bytes) -> bytes:
    ways = [content[: len(content) // 2], b"", b"This is some other kind of file."]
    return ways[number // 37 % 3] if model.is_bad(number) else content


def _level(step: int) -> int:
    return step * model.SHADE + model.SHADE // 2


def picture(number: int, kind: str = "JPEG") -> bytes:
    """Red and green tell the number. Blue is a slope, so that each crop differs."""
    pixels = np.empty((48 + number % 30, 64 + number % 50, 3), np.uint8)
    pixels[..., :2] = [_level(step) for step in model.shades(number)]
    pixels[..., 2] = 60 + np.arange(pixels.shape[1])
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, quality=95, progressive=number % 4 == 0)
    return file.getvalue()


def images(folder: Path) -> None:
    for number in range(model.PICTURES):
        kind = "PNG" if number % 6 == 0 else "JPEG"
        path = folder / str(number % model.CLASSES) / f"{number}.{kind.lower()}"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(_spoil(number, picture(number, kind)))


def tar(members: dict[str, bytes]) -> bytes:
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def shards(folder: Path) -> None:
    for shard, first in enumerate(range(0, model.PICTURES, model.PICTURES_A_SHARD)):
        members = {}
        for number in range(first, first + model.PICTURES_A_SHARD):
            members[f"{number}.cls"] = b"%d" % (number % model.CLASSES)
            members[f"{number}.jpg"] = _spoil(number, picture(number))
        content = tar(members)
        if (cut := content.find(b"%d.jpg\0" % model.CUT_AT)) >= 0:
            content = content[: cut + 600]
        (folder / f"plain-{shard}.tar").write_bytes(content)
        (folder / f"mixed-{shard}.tar").write_bytes(
            content if shard % 2 else gzip.compress(content)
        )


def beton(folder: Path) -> None:
    samples = [
        {"number": n, "label": n % model.CLASSES, "image": picture(n, "JPEG" if n % 6 else "PNG")}
        for n in range(model.PICTURES)
    ]
    sn.write_beton(folder / "pictures.beton", samples, progress=False)


def text(folder: Path) -> None:
    for part in range(3):
        lines = (
            '{"text": no}' if model.is_bad(number) else json.dumps({"text": model.document(number)})
            for number in range(part, model.DOCUMENTS, 3)
        )
        content = "\n".join(lines).encode()
        (folder / f"{part}.jsonl").write_bytes(content)
        (folder / f"{part}.jsonl.gz").write_bytes(gzip.compress(content))


def tables(folder: Path) -> None:
    import pyarrow
    import pyarrow.csv
    import pyarrow.parquet

    for part in range(3):
        table = pyarrow.Table.from_pylist([model.row(n) for n in range(part, model.ROWS, 3)])
        pyarrow.parquet.write_table(table, folder / f"{part}.parquet", row_group_size=700)
        pyarrow.csv.write_csv(table, folder / f"{part}.csv")
    (folder / "3.parquet").write_bytes((folder / "0.parquet").read_bytes()[:-100])


def audio(folder: Path) -> None:
    import soundfile

    for number in range(model.RECORDINGS):
        kind = "flac" if number % 2 else "wav"
        samples = np.empty((6000 + 100 * number, 2), np.int16)
        samples[:, 0], samples[:, 1] = model.loudness(number), np.arange(len(samples))
        file = io.BytesIO()
        soundfile.write(file, samples, 8000, format=kind)
        (folder / f"{number}.{kind}").write_bytes(_spoil(number, file.getvalue()))


def video(folder: Path) -> None:
    import av

    for number in range(model.VIDEOS):
        # MP4 takes the native path, and Matroska goes through torchcodec.
        path = folder / f"{number}.{'mp4' if number % 3 else 'mkv'}"
        with av.open(path, "w") as file:
            stream = file.add_stream("libx264", 12, {"crf": "8", "g": "5"}, width=64, height=48)
            for frame in range(model.FRAMES):
                pixels = np.full((48, 64, 3), [_level(number), _level(frame), 128], np.uint8)
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            file.mux(stream.encode())
        path.write_bytes(_spoil(number, path.read_bytes()))


#: Each writes into a folder of its name.
WRITERS = {write.__name__: write for write in (images, shards, beton, text, tables, audio, video)}
