"""Reads a mask's ids as they are stored: palette indices, not colours, and all 16 bits."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._extras import require_pillow
from spdl_nodes.io._file import File, unwrapped
from spdl_nodes.io._image_formats import detect_format
from spdl_nodes.io._image_inputs import check_size, encoded_bytes, is_pil_image, is_tensor

_FORMATS = ("PNG", "TIFF", "BMP", "GIF", "PPM")


def read_mask(value: Any, exif: bool, max_pixels: int) -> NDArray[Any]:
    """Return the ids as integers. An array or a tensor keeps its shape."""
    if is_pil_image(value := unwrapped(value)):
        return _pil_ids(value, exif, max_pixels)
    array = value.numpy(force=True) if is_tensor(value) else value
    if isinstance(array, list):
        array = np.atleast_2d(array)
    if not isinstance(array, np.ndarray) or array.ndim == 1:
        return _decode(_stored_bytes(array), exif, max_pixels)
    if array.dtype.kind not in "biu":
        raise TypeError(f"a mask must hold integers or bools, got {array.dtype}; convert it first")
    return _as_integers(array)


def _as_integers(array: NDArray[Any]) -> NDArray[Any]:
    dtype = np.dtype(np.uint8) if array.dtype == np.bool_ else array.dtype.newbyteorder("=")
    return array.astype(dtype, copy=False)


def _stored_bytes(value: Any) -> memoryview:
    if isinstance(value, File):
        value = value.read()
    elif isinstance(value, str | os.PathLike):
        value = Path(value).read_bytes()
    return encoded_bytes(value)


def _decode(data: memoryview, exif: bool, max_pixels: int) -> NDArray[Any]:
    pillow = require_pillow("decoding masks")

    name = detect_format(data)
    if name not in _FORMATS:
        raise FormatError(
            f"it is {name or 'of an unknown format'}, and a mask must be in one that keeps ids "
            f"exactly ({', '.join(_FORMATS)}); convert it, or read it to an array in a .map()"
        )
    try:
        image = pillow.open(io.BytesIO(data), formats=[name])
    except Exception as error:  # Pillow's plugins raise many types.
        raise FormatError(f"Pillow cannot open it ({error}); replace or remove it") from error
    with image:
        return _pil_ids(image, exif, max_pixels)


def _pil_ids(image: Any, exif: bool, max_pixels: int) -> NDArray[Any]:
    from PIL import ImageOps

    check_size(image.width, image.height, max_pixels)
    try:
        image.load()
        ids = np.asarray(ImageOps.exif_transpose(image) if exif else image)
    except MemoryError:
        raise
    except Exception as error:
        raise FormatError(f"it is damaged or cut off ({error}); replace or remove it") from error
    if image.mode in ("RGB", "RGBA", "LA", "PA"):  # Grey is often saved in colour.
        colors = ids[:, :, : 3 if image.mode.startswith("RGB") else 1]
        if (colors == colors[:, :, :1]).all():
            ids = ids[:, :, 0]
    if ids.ndim != 2 or ids.dtype.kind == "f":
        raise FormatError(
            f"its pixels are {image.mode} values, not ids; save it with a palette or in grey, or "
            "turn its colours into ids in a .map()"
        )
    return _as_integers(ids)
