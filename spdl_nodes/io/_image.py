"""Decoding whole images."""

import os
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import _native_image
from spdl_nodes.io._file import File
from spdl_nodes.io._image_formats import EXTENSIONS, HEADER_BYTES, detect_format
from spdl_nodes.io._image_inputs import is_pil_image
from spdl_nodes.io._image_pipeline import MAX_PIXELS, ImagePipeline

if TYPE_CHECKING:
    import torch


@overload
def decode_image(  # type: ignore[overload-overlap]
    buf: list[Any],
    mode: Literal["RGB", "L", "RGBA"] = "RGB",
    exif: bool = False,
    *,
    allow_truncated: bool = False,
    max_pixels: int = MAX_PIXELS,
    device: "torch.device | str | int" = "cpu",
) -> "list[torch.Tensor]": ...


@overload
def decode_image(
    buf: object,
    mode: Literal["RGB", "L", "RGBA"] = "RGB",
    exif: bool = False,
    *,
    allow_truncated: bool = False,
    max_pixels: int = MAX_PIXELS,
    device: "torch.device | str | int" = "cpu",
) -> "torch.Tensor": ...


def decode_image(
    buf: Any,
    mode: Literal["RGB", "L", "RGBA"] = "RGB",
    exif: bool = False,
    *,
    allow_truncated: bool = False,
    max_pixels: int = MAX_PIXELS,
    device: "torch.device | str | int" = "cpu",
) -> "torch.Tensor | list[torch.Tensor]":
    """Decode an image to a uint8 `(C, H, W)` tensor, in channels-last memory.

    The format is told by content. The pixels are those of Pillow's `convert(mode)`, except that
    16-bit samples are scaled down rather than clipped. An animation gives its first frame.

        >>> decode_image(b"P5 2 1 255 \\x00\\xff", mode="L")
        tensor([[[  0, 255]]], dtype=torch.uint8)

    Args:
        buf: The encoded image in any buffer or 1-D uint8 tensor, or a path or `File`. A list
            of them gives a list of images, which a GPU decodes together.
        mode: `"RGB"`, `"L"` (grey) or `"RGBA"`.
        exif: Turn the image upright by its EXIF orientation.
        allow_truncated: Decode as much of a cut-off JPEG as there is.
        max_pixels: Refuse a larger image before decoding it.
        device: On a CUDA GPU, nvJPEG decodes ordinary JPEGs, to slightly different pixels and in
            its own memory layout. Any other image is decoded on the CPU and copied there.

    Raises:
        FormatError: The image is damaged, cut off, too large or in an unknown format.
        OSError: The file cannot be read.
    """
    import torch

    pipeline = ImagePipeline.decoding(
        mode, exif=exif, allow_truncated=allow_truncated, max_pixels=max_pixels
    )
    values = buf if isinstance(buf, list) else [buf]
    if str(device).partition(":")[0] == "cpu":
        images = [torch.from_numpy(pipeline.decode(value)).permute(2, 0, 1) for value in values]
    else:
        from spdl_nodes.io._gpu import find_gpu
        from spdl_nodes.io._image_gpu import decode_on_gpu

        images = decode_on_gpu(values, pipeline, find_gpu(device, "decode_image on a GPU"))
    return images if isinstance(buf, list) else images[0]


def decode_pixels(value: Any) -> NDArray[np.uint8]:
    """Return new uint8 `(H, W, 3)` pixels for anything that an image field may hold."""
    return ImagePipeline().decode(value)


def is_image(value: object) -> bool:
    """Tell whether this is a PIL image, or a `File` with an image's extension or content."""
    if not isinstance(value, File):
        return is_pil_image(value)
    if os.path.splitext(value.path)[1].lower() in EXTENSIONS:
        return True
    if not os.path.isfile(value.path):
        return False
    try:
        with open(value.path, "rb") as file:
            return detect_format(file.read(HEADER_BYTES)) is not None
    except OSError:
        return False


def native_info() -> dict[str, Any]:
    """Return the `libjpeg` version (None if built without), the `simd` path and `max_pixels`."""
    return {
        "libjpeg": _native_image.LIBJPEG_VERSION,
        "simd": _native_image.SIMD,
        "max_pixels": MAX_PIXELS,
    }
