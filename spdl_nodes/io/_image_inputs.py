"""Turns what an image field may hold into what the native module takes."""

import os
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._file import File, unwrapped
from spdl_nodes.io._loaded import is_instance
from spdl_nodes.io._native_image import MAX_FILE_BYTES, MAX_SIDE
from spdl_nodes.io._picture import Picture

_TIFF_BITS, _TIFF_PLANAR = 258, 284

#: A path, an encoded image, contiguous `(H, W, C)` pixels, or a video's frame.
NativeInput: TypeAlias = str | memoryview | NDArray[np.uint8] | Picture


def is_pil_image(value: object) -> bool:
    return is_instance(value, "PIL.Image", "Image")


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def sample_name(value: Any, noun: str = "image") -> str:
    """Name a sample in an error message."""
    if isinstance(value, File):
        return repr(value.path)
    if isinstance(value, str | os.PathLike):
        return repr(os.fspath(value))
    if is_pil_image(value) and getattr(value, "filename", None):
        return repr(value.filename)
    return f"the {noun} held in this {type(value).__name__} object"


def check_size(width: int, height: int, max_pixels: int) -> None:
    subject = f"the image is {width}x{height}"
    if min(width, height) < 1:
        raise FormatError(f"{subject}, with no pixels; replace or remove it")
    if max(width, height) > MAX_SIDE:
        raise FormatError(f"{subject}, over the limit of {MAX_SIDE} pixels a side")
    if width * height > max_pixels:
        raise FormatError(
            f"{subject}, over the limit of {max_pixels} pixels; "
            "if that is intended, raise max_pixels"
        )


def to_native_input(value: Any, channels: int, exif: bool, max_pixels: int) -> NativeInput:
    if isinstance(value, Picture):
        return value
    if not isinstance(value, File):
        value = unwrapped(value)
    elif not value.is_local:
        return encoded_bytes(value.read())
    if isinstance(value, str | os.PathLike):
        path = os.fsdecode(value)
        if b"\0" in os.fsencode(path):
            raise ValueError(f"a path cannot hold a null character: {path[:200]!r}")
        return path
    if is_pil_image(value):
        return pil_pixels(value, channels, exif, max_pixels)
    if is_tensor(value):
        array = value.numpy(force=True)
        if array.ndim == 3 and not 1 <= len(array) <= 4:
            raise ValueError(
                f"an image tensor must be (C, H, W) with 1 to 4 channels, got {array.shape}; "
                "permute it, or pass an (H, W, C) NumPy array"
            )
        value = array.transpose(1, 2, 0) if array.ndim == 3 else array
    if isinstance(value, np.ndarray) and (value.ndim != 1 or value.dtype.kind not in "uiSV"):
        return array_pixels(value, max_pixels)
    return encoded_bytes(value)


def encoded_bytes(value: Any) -> memoryview:
    try:
        view = memoryview(value)
    except TypeError:
        raise TypeError(
            "an image must be a File, a path, encoded bytes, a PIL image, an array or a tensor, "
            f"got {type(value).__name__}"
        ) from None
    if view.nbytes == 0:
        raise FormatError("it is empty; replace or remove it")
    if view.nbytes > MAX_FILE_BYTES:
        raise FormatError(f"it has {view.nbytes} bytes, over the limit of {MAX_FILE_BYTES}")
    return view.cast("B") if view.c_contiguous else memoryview(view.tobytes())


def array_pixels(array: NDArray[Any], max_pixels: int) -> NDArray[np.uint8]:
    """Return `(H, W)` or `(H, W, C)` pixels as contiguous uint8 `(H, W, C)`."""
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4:
        raise ValueError(
            f"an image array must be (H, W) or (H, W, C) with 1 to 4 channels, got {array.shape}"
        )
    check_size(array.shape[1], array.shape[0], max_pixels)
    if array.dtype == np.bool_:
        array = array.astype(np.uint8) * 255
    elif array.dtype.kind == "u" and array.itemsize == 2:
        array = array >> 8
    elif array.dtype != np.uint8:
        raise TypeError(
            f"pixels must be uint8, uint16 or bool, got {array.dtype}; "
            "scale them to 0..255 and convert them to uint8"
        )
    return np.ascontiguousarray(array, dtype=np.uint8)


def _is_deep_and_planar(image: Any) -> bool:
    """Pillow takes the planes of such a TIFF for 8-bit ones."""
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(_TIFF_PLANAR) == 2 and len(image.getbands()) > 1
    return is_planar and max(tags.get(_TIFF_BITS, (1,))) > 8


def pil_pixels(image: Any, channels: int, exif: bool, max_pixels: int) -> NDArray[np.uint8]:
    """Return a PIL image's pixels, in a layout that converts natively to `channels`."""
    from PIL import ImageOps

    check_size(image.width, image.height, max_pixels)
    if _is_deep_and_planar(image):
        raise FormatError(
            "it is a TIFF with 16-bit colours in separate planes, which Pillow misreads; read it "
            "with tifffile in a .map(), or save it with planarconfig='contig'"
        )
    # Pillow widens a 16-bit PGM, and in older releases a 16-bit PNG, to mode I.
    is_16_bit = image.mode.startswith("I;16") or (
        image.mode == "I" and image.format in ("PPM", "PNG")
    )
    try:
        image.load()
        if exif:
            image = ImageOps.exif_transpose(image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's plugins raise many types.
        raise FormatError(f"it is damaged or cut off ({error}); replace or remove it") from error
    if is_16_bit:
        grey = np.asarray(image).astype(np.uint16)
        if channels == 4 and "transparency" in image.info:
            opaque = (grey != image.info["transparency"]) * np.uint16(0xFFFF)
            grey = np.dstack([grey, opaque])
        return array_pixels(grey, max_pixels)
    if image.mode in ("I", "F") and not np.array_equal(image, image.convert("L")):
        raise FormatError(
            "its samples are floats or signed integers, and not all whole numbers from 0 to 255; "
            "scale them to uint8 in a .map() first"
        )
    if "transparency" in image.info:
        image = image.convert("RGBA")
    elif image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])
    return array_pixels(np.asarray(image), max_pixels)
