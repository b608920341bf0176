"""An image on its way into a file."""

import os
import struct
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes import vision as V
from spdl_nodes.io import File
from spdl_nodes.io._buffers import as_bytes
from spdl_nodes.io._file import unwrapped
from spdl_nodes.io._image_codecs import encode_image
from spdl_nodes.io._image_inputs import is_pil_image

#: Precision, height, width and the number of components.
_FRAME = struct.Struct(">BHHB")
_START_OF_FRAME = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
#: Baseline, extended and progressive, with Huffman codes: what every libjpeg decodes.
_COMMON_FRAMES = (0xC0, 0xC1, 0xC2)


def _decoded(value: Any, *operations: Any) -> NDArray[np.uint8]:
    return V.Decode._fuse([V.Decode(reduced_scale=False), *operations]).decode(value, 0)


class IncomingImage:
    """A JPEG that may be kept is not decoded until its pixels are asked for."""

    def __init__(self, value: Any) -> None:
        data = _encoded(value := unwrapped(value))
        self.is_jpeg = data is not None and data.startswith(b"\xff\xd8")
        #: What it was given, or that file's bytes.
        self.source: Any = value if data is None else data
        self._value: Any = self.source
        size = _plain_jpeg_size(data) if data is not None and self.is_jpeg else None
        self._keepable = size is not None
        if size is None:
            self._value = _decoded(self._value)
        #: Height and width.
        self.size: tuple[int, int] = size or self._value.shape[:2]

    def pixels(self, size: tuple[int, int]) -> NDArray[np.uint8]:
        if size != self.size:
            return _decoded(self._value, V.Resize(size))
        return _decoded(self._value) if self._keepable else np.asarray(self._value)

    def as_jpeg(self, size: tuple[int, int], quality: int) -> bytes:
        if self._keepable and size == self.size:
            _decoded(self._value, V.CenterCrop(1))  # A cut-off file fails now, not in training.
            return bytes(self._value)
        pixels = torch.from_numpy(self.pixels(size)).permute(2, 0, 1)
        return encode_image(pixels, "JPEG", quality)


def _encoded(value: Any) -> bytes | None:
    if isinstance(value, str | os.PathLike):
        return (value if isinstance(value, File) else File(value)).read()
    if isinstance(value, bytes):
        return value
    if is_pil_image(value) or getattr(value, "ndim", 1) != 1:
        return None
    return bytes(as_bytes(value))


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Return the height and width of a JPEG that FFCV can decode: so 8 bits, and no CMYK."""
    at = 2
    while at + 4 + _FRAME.size <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker in _START_OF_FRAME:
            precision, height, width, components = _FRAME.unpack_from(data, at + 4)
            is_plain = marker in _COMMON_FRAMES and precision == 8 and components in (1, 3)
            return (height, width) if is_plain and height and width else None
        at += 1 if marker == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4])
    return None
