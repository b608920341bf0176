"""Samples of every kind of field, and a parser that shares no code with the package."""

import io
import struct
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import spdl_nodes as sn

PAGE = 1 << 21


def pixels(number, height=None, width=None):
    """A smooth picture that differs by row, column, channel and `number`."""
    height, width = height or 24 + 3 * number % 17, width or 20 + 5 * number % 19
    y, x = np.mgrid[:height, :width]
    planes = [20 + 200 * y / height, 20 + 200 * x / width, np.full_like(y, 37 * number % 256)]
    return np.stack(planes, axis=2).astype(np.uint8)


def encoded(array, kind="jpeg", mode="RGB", **options):
    Image.fromarray(array).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def sample(number):
    return {
        "raw": pixels(number),
        "label": number - 3,
        "bytes": bytes(range(number % 5 * 3)),
        "jpeg": encoded(pixels(number)),
        "score": number / 4,
        "notes": {"text": "é" * number, "boxes": [[number]] * (number % 3)},
        "array": np.arange(6, dtype=np.float32).reshape(2, 3) + number,
        "sixteen_letters_": torch.tensor([number, -number], dtype=torch.int16),
    }


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert isinstance(found[name], type(value)), name
        if hasattr(value, "dtype"):
            assert found[name].dtype == value.dtype and found[name].shape == value.shape, name
        assert np.all(np.asarray(found[name] == value)), name


def write(path, samples, fields=None, **options):
    usual = {"overwrite": True, "progress": False, "workers": 0}
    sn.write_beton(path, samples, fields, **{**usual, **options})
    return str(path)


class Parsed:
    """A file, read by the description in docs/beton.md."""

    def __init__(self, path):
        self.data = data = Path(path).read_bytes()
        self.version, fields, self.page, self.count, self.table_at = struct.unpack_from(
            "<HHIQQ", data
        )
        self.types = [data[24 + 1041 * number] for number in range(fields)]
        self.rows_at = 24 + 1041 * fields
        self.table = list(struct.iter_unpack("<QQQ", data[self.table_at :]))
        self.pages = [set() for _ in range(self.count)]
        for number, pointer, size in self.table:
            self.pages[number] |= {pointer // self.page, (pointer + max(size, 1) - 1) // self.page}

    def rows(self, layout):
        end = self.rows_at + self.count * struct.calcsize(layout)
        return list(struct.iter_unpack(layout, self.data[self.rows_at : end]))


class Words(sn.beton.Field):
    """A custom field with an argument, and any number of blobs."""

    def __init__(self, encoding):
        self.encoding = encoding

    metadata_type = np.dtype([("count", "<u1"), ("pointers", "<u8", 3)])

    def to_binary(self):
        return self.encoding.encode()

    @staticmethod
    def from_binary(binary):
        return Words(binary.tobytes().rstrip(b"\0").decode())

    def encode(self, destination, value, malloc):
        destination["count"] = len(value)
        for number, word in enumerate(value):
            data = word.encode(self.encoding)
            destination["pointers"][0, number], room = malloc(len(data))
            room[:] = np.frombuffer(data, np.uint8)

    def decode(self, entry, read):
        pointers = entry["pointers"][: entry["count"]]
        return [read(pointer).decode(self.encoding) for pointer in pointers]
