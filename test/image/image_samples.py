"""Seeded pictures, and shorthands for running them through the decoder."""

import io
import struct
import zlib

import numpy as np
import PIL
import pytest
from PIL import Image, ImageDraw, ImageFont

from spdl_nodes import vision as V

needs_pillow_13 = pytest.mark.skipif(
    int(PIL.__version__.split(".")[0]) < 13, reason="older releases order their passes otherwise"
)


def noise(width, height, mode="RGB", seed=0):
    data = np.random.default_rng(seed).bytes(width * height * len(mode))
    return Image.frombytes(mode, (width, height), data)


def photo(width, height, grain=6, seed=0):
    """Soft blotches with some grain."""
    blotches = noise(width // 150 + 3, height // 150 + 3, seed=seed)
    smooth = np.asarray(blotches.resize((width, height), Image.BICUBIC))
    speckles = np.random.default_rng(seed).integers(-grain, grain + 1, (height, width, 1))
    return Image.fromarray(np.clip(smooth + speckles, 0, 255).astype(np.uint8))


def checkerboard(width, height, cell, colors=((0, 0, 0), (255, 255, 255))):
    y, x = np.ogrid[:height, :width]
    return Image.fromarray(np.array(colors, np.uint8)[(x // cell + y // cell) % 2])


def text(width, height, color="black"):
    image = Image.new("RGB", (width, height), "white")
    line = Image.new("RGB", (width, 15), "white")
    words = "Sphinx of black quartz, judge my vow. " * 10
    ImageDraw.Draw(line).text((0, 0), words, fill=color, font=ImageFont.load_default(12))
    for y in range(0, height, line.height):
        image.paste(line, (0, y))
    return image


def coordinates(width, height):
    """Each pixel holds its own (x, y), so a crop tells where it came from."""
    y, x = np.mgrid[:height, :width]
    return np.dstack([x, y, x * 0]).astype(np.uint8)


def encode(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def pillow(data, mode="RGB"):
    return Image.open(io.BytesIO(data)).convert("RGBA").convert(mode)


def patch_frame(jpeg, *, kind=None, size=None, sampling=None):
    """Rewrite a JPEG's frame header, to get kinds of file that Pillow does not write."""
    data, at = bytearray(jpeg), 2
    while data[at + 1] not in (0xC0, 0xC2):
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    if kind:
        data[at + 1] = kind
    if size:
        struct.pack_into(">HH", data, at + 5, size[1], size[0])
    if sampling:
        data[at + 11] = sampling[0] << 4 | sampling[1]
    return bytes(data)


def png(width, height, bit_depth, color_type, rows):
    def chunk(kind, body):
        return (
            len(body).to_bytes(4, "big") + kind + body + zlib.crc32(kind + body).to_bytes(4, "big")
        )

    header = struct.pack(">IIBB3x", width, height, bit_depth, color_type)
    body = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")
    )


def fuse(*operations):
    return V.Decode._fuse(operations)


def run(value, *operations, seed=0):
    return fuse(*operations).decode(value, seed)


def run_batch(values, *operations, seeds=None):
    """Return the batch and the errors."""
    decoder = fuse(*operations)
    seeds = np.array(range(len(values)) if seeds is None else seeds, np.uint64)
    out = np.zeros((len(values), *decoder.shape), decoder.dtype)
    return out, decoder.decode_into(values, seeds, out)


def difference(actual, expected):
    actual, expected = np.atleast_3d(actual), np.atleast_3d(np.asarray(expected))
    assert actual.shape == expected.shape
    return np.abs(actual.astype(np.float64) - expected)


def assert_same(actual, expected, context=None):
    assert difference(actual, expected).max() == 0, context
