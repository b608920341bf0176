"""Tiny files under the names that the snippets use. Add a name here when a new snippet needs it."""

import gzip
import io
import json
import re
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import spdl_nodes as sn
from fuzz import writers
from spdl_nodes import media

RECORDS = [{"text": "the loader packs a row " * (1 + i % 9), "label": i % 2} for i in range(800)]


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


@cache
def jpeg(side=32):
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    return saved(Image.fromarray(pixels).save, "jpeg")


def tone(seconds, rate=8000):
    return torch.sin(torch.arange(int(seconds * rate)) / 5)[None] / 2


@cache
def recording(kind, seconds=1):
    return saved(media.save_audio, tone(seconds), 8000, format=kind)


@cache
def film(kind="mp4", has_sound=True):
    frames = torch.arange(72, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    sound = media.Audio(tone(2), 8000) if has_sound else None
    return saved(media.save_video, frames.contiguous(), fps=1, audio=sound, format=kind)


def tar(count=32, **members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number in range(count):
            for extension, data in members.items():
                info = tarfile.TarInfo(f"{number}.{extension}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def jsonl():
    return "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def reviews():
    return b"text,stars\ngood,5\npoor,1\n"


def table(kind="parquet"):
    import pyarrow as pa
    from pyarrow import feather, parquet

    row = {"day": 1, "label": 0, "clicks": 2, "visits": None, "site": "a", "history": ["b", "c"]}
    row["input_ids"] = [1, 2]
    rows = pa.Table.from_pylist([row, row | {"visits": 3, "day": 2}])
    write = parquet.write_table if kind == "parquet" else feather.write_feather
    return saved(lambda file: write(rows, file))


def people():
    import pyarrow as pa
    from pyarrow import parquet

    return saved(lambda file: parquet.write_table(pa.table({"age": [3], "city": ["Oslo"]}), file))


def tfrecord():
    def field(number, data):
        size = bytes([len(data)] if len(data) < 128 else [len(data) % 128 + 128, len(data) // 128])
        return bytes([number << 3 | 2]) + size + data

    def feature(name, kind, data):
        return field(1, field(1, name) + field(2, field(kind, field(1, data))))

    example = field(1, feature(b"image", 1, jpeg()) + feature(b"label", 3, b"\1"))
    return writers.tfrecord([example])


@cache
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<|endoftext|>", *RECORDS[0]["text"].split()]
    made = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    return made.to_str().encode()


def beton():
    samples = [{"image": jpeg(), "label": 1}] * 256
    sn.write_beton(
        "train.beton", samples, page_size=1 << 21, overwrite=True, progress=False, workers=0
    )
    return {}


def classes(folder, extension, data, count):
    return {f"{folder}/{i % 2}/{i}.{extension}": data for i in range(count)}


def shards(name, data):
    return {re.sub(r"\{(0*)0\.\.\d+\}", rf"\g<1>{number}", name): data for number in (0, 1)}


def one(make, *arguments):
    """The file itself, or one that the glob matches."""
    return lambda name: {name.replace("*", "0"): make(*arguments)}


#: For a string in a snippet, the files' names and contents.
RECIPES = {
    "train|val": lambda name: classes(name, "jpg", jpeg(), 64),
    "videos|talks": lambda name: classes(name, "mp4", film(), 16),
    r"train-\{.*\}\.tar": lambda name: shards(name, tar(jpg=jpeg(), cls=b"1")),
    r"speech-\{.*\}\.tar": lambda name: shards(name, tar(16, flac=recording("flac"))),
    r"photos-\*\.tar": one(lambda: tar(2, jpg=jpeg())),
    r"photos\.zip": one(lambda: writers.zip_of([("a.jpg", jpeg())])),
    r"speech\.tar": one(lambda: tar(2, wav=recording("wav"))),
    r"train-\*": one(tfrecord),
    r"train\.beton": lambda name: beton(),
    r"train(-\*)?\.bin": one(np.arange(9000, dtype=np.uint16).tobytes),
    r".*\.jsonl": one(jsonl),
    r"c4/\*\.json\.gz": one(lambda: gzip.compress(jsonl())),
    r"instructions\.json": one(json.dumps(RECORDS[:3]).encode),
    r"squad\.json": one(json.dumps({"data": RECORDS[:3]}).encode),
    r"corpus/\*\.txt": one(lambda: b"one\n\ntwo\n"),
    r"reviews-\*\.csv": one(reviews),
    r".*\.csv\.gz": one(lambda: gzip.compress(reviews(), mtime=0)),
    r"sales\.csv": one(lambda: b"item,price\n" + b"tea,2\n" * 5 + b'milk,"1,5"\n'),
    r"manifest\.csv": one(lambda: b"path,seconds\na.flac,1.5\nb.flac,2\n"),
    "logs/|clicks/": lambda name: {f"{name}0.parquet": table()},
    "people/": lambda name: {f"{name}0.parquet": people()},
    r"data-\*\.arrow": one(table, "arrow"),
    "gpt2": lambda name: {
        "gpt2/tokenizer.json": tokenizer(),
        "gpt2/tokenizer_config.json": b'{"eos_token": "<|endoftext|>"}',
    },
    r"talk\.mp3": one(recording, "mp3", 91),
    r"(hour|voice)\.opus": one(recording, "opus"),
    r"hour\.flac": one(recording, "flac"),
    r"call\.pcm": one(bytes, 1600),
    r"(a|dive|film)\.mp4": one(film),
    r"(film|lecture)\.mkv": one(film, "mkv"),
    r"silent\.mp4": one(film, "mp4", False),
    r"tape\.avi": one(film, "avi", False),
}


def write_files(files):
    for name, data in files.items():
        if not (path := Path(name)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


def make_files(name):
    for pattern, recipe in RECIPES.items():
        if re.fullmatch(pattern, name):
            write_files(recipe(name))
