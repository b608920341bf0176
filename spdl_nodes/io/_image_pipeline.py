"""Runs the native image pipeline, and steps in for the formats that it does not decode."""

import errno
import operator
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import _native_image
from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._image_codecs import decode_foreign
from spdl_nodes.io._image_formats import PNG_SIZE_BYTES, png_size
from spdl_nodes.io._image_inputs import NativeInput, sample_name, to_native_input

#: Where Pillow, too, refuses an image.
MAX_PIXELS = 178_956_970

_CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4}


class _NativeArray:
    """Shows NumPy the pixels that the native module allocated, and keeps them alive."""

    def __init__(
        self, owner: object, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "typestr": dtype.str,
        }


class ImagePipeline(NamedTuple):
    """Decoding options and operations, in the form that `csrc/image/parse.cpp` parses."""

    #: Of the decoded image.
    channels: int = 3
    exif: bool = False
    reduced_scale: bool = True
    allow_truncated: bool = False
    max_pixels: int = MAX_PIXELS
    operations: tuple[tuple[Any, ...], ...] = ()
    result_channels: int = 3
    #: `(result_channels, 256)`: what each byte of the result becomes.
    table: NDArray[Any] | None = None
    #: Each `(result_channels, 2**n)`, of the table's type: what an erased pixel may become.
    paints: tuple[NDArray[Any], ...] = ()

    @classmethod
    def decoding(
        cls,
        mode: str,
        *,
        exif: bool,
        allow_truncated: bool,
        max_pixels: int,
        reduced_scale: bool = True,
    ) -> "ImagePipeline":
        """Check a user's options and return the pipeline that only decodes."""
        if not isinstance(mode, str) or mode not in _CHANNELS:
            raise ValueError(f"mode must be 'RGB', 'L' or 'RGBA', got {mode!r}")
        if not hasattr(max_pixels, "__index__"):
            raise TypeError(f"max_pixels must be an integer, got {max_pixels!r}")
        if max_pixels < 1:
            raise ValueError(f"max_pixels must be at least 1, got {max_pixels}")
        max_pixels = min(operator.index(max_pixels), _native_image.MAX_SIDE**2)
        channels = _CHANNELS[mode]
        return cls(channels, exif, reduced_scale, allow_truncated, max_pixels, (), channels)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8) if self.table is None else self.table.dtype

    def decode(self, value: Any, seed: int = 0) -> NDArray[Any]:
        """Return one `(H, W, C)` result."""
        result = _native_image.decode(self, source := self._prepare(value), seed)
        if result is None:
            result = _native_image.decode(self, self._decode_foreign(value, source), seed)
        return _take(value, result, self.result_channels, self.dtype)

    def measure(self, value: Any) -> tuple[int, int]:
        """Return the (height, width) of the image that the operations start from."""
        result = _native_image.measure(self, source := self._prepare(value))
        if result is None:
            size = None if self.exif else png_size(_read(source, PNG_SIZE_BYTES))
            height, width = size or self._decode_foreign(value, source).shape[:2]
            return height, width
        if not isinstance(result, tuple):
            raise _error(value, result)
        return result

    def follow_mask(self, ids: NDArray[Any], fill: int, seed: int) -> NDArray[Any]:
        """Take `(H, W)` ids of up to 4 bytes through the geometry of an image of that size."""
        pixels = np.ascontiguousarray(ids)[:, :, None].view(np.uint8)
        result = _native_image.follow_mask(self, pixels, seed, ids.dtype.type(fill).tobytes())
        return _take(ids, result, 1, ids.dtype)[:, :, 0]

    def follow_boxes(self, corners: NDArray[np.float64], size: tuple[int, int], seed: int) -> None:
        """Take `(K, 4)` corners, in place, through the geometry of an image of this size."""
        result = _native_image.follow_boxes(self, corners, size, seed)
        if not isinstance(result, tuple):
            raise _error(corners, result)

    def decode_into(
        self, values: Sequence[Any], seeds: NDArray[np.uint64], out: NDArray[Any]
    ) -> dict[int, Exception]:
        """Write `values[i]` to `out[i]` and return the errors by `i`."""
        seeds = np.ascontiguousarray(seeds, dtype=np.uint64)
        errors: dict[int, Exception] = {}
        inputs: list[NativeInput | None] = []
        for i, value in enumerate(values):
            try:
                inputs.append(self._prepare(value))
            except Exception as error:
                errors[i] = error
                inputs.append(None)

        for i, failure in _native_image.decode_into(self, tuple(inputs), seeds, out).items():
            if failure is not None:
                errors[i] = _error(values[i], failure)
                continue
            # One by one, so that only one image is held at full size.
            try:
                pixels = self._decode_foreign(values[i], inputs[i])
            except Exception as error:
                errors[i] = error
                continue
            row = slice(i, i + 1)
            if failures := _native_image.decode_into(self, (pixels,), seeds[row], out[row]):
                errors[i] = _error(values[i], failures[0])
        return dict(sorted(errors.items()))

    def _prepare(self, value: Any) -> NativeInput:
        try:
            return to_native_input(value, self.channels, self.exif, self.max_pixels)
        except FormatError as error:
            raise _error(value, str(error)) from error.__cause__

    def _decode_foreign(self, value: Any, source: Any) -> NDArray[np.uint8]:
        try:
            return decode_foreign(_read(source), self.channels, self.exif, self.max_pixels)
        except FormatError as error:
            raise _error(value, str(error)) from error.__cause__


def _read(source: Any, count: int | None = None) -> memoryview:
    if not isinstance(source, str):
        return memoryview(source)[:count]
    with open(source, "rb") as file:
        return memoryview(file.read(count))


def _take(value: Any, result: Any, channels: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the pixels that the native module allocated for `value`, or raise its failure."""
    if not isinstance(result, tuple):
        raise _error(value, result)
    owner, address, height, width = result
    return np.asarray(_NativeArray(owner, address, (height, width, channels), dtype))


def _error(value: Any, failure: str | int | None) -> Exception:
    if failure == errno.ENOMEM:
        return MemoryError(f"Out of memory while decoding {sample_name(value)}")
    if isinstance(failure, int):
        return OSError(failure, os.strerror(failure), os.fspath(value))
    return FormatError(f"Cannot decode {sample_name(value)}: {failure}")
