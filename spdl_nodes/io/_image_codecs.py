"""Decodes the formats that the native module does not, and encodes, by torchcodec or Pillow."""

import io
import re
import threading
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import _image_formats as formats
from spdl_nodes.io import _native_image
from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._extras import pillow_stands_in, require_pillow, require_torchcodec
from spdl_nodes.io._image_inputs import array_pixels, check_size, pil_pixels

_PILLOW_FORMATS = ("BMP", "PPM", "TIFF")
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')

# Taken by the one thread that warns, and never released.
_slow_jpeg_warning = threading.Lock()


def decode_foreign(
    data: memoryview, channels: int, exif: bool, max_pixels: int
) -> NDArray[np.uint8]:
    """Return contiguous `(H, W, C)` pixels that convert natively to `channels`."""
    if not data:
        raise FormatError("it is empty; replace or remove it")
    name = formats.detect_format(data)
    if name is None:
        raise FormatError(
            f"it starts with {bytes(data[:12])!r}, which is not JPEG, PNG, WebP, GIF, AVIF, HEIC, "
            "BMP, PPM or TIFF; convert or remove it"
        )
    if name in _PILLOW_FORMATS:
        return _decode_with_pillow(data, name, channels, exif, max_pixels)
    if name == "JPEG":
        _warn_if_built_without_libjpeg()
    if name != "HEIC" and pillow_stands_in():
        return _decode_without_torchcodec(data, name, channels, exif, max_pixels)
    alpha = channels == 4
    if name == "GIF":
        pixels = _decode_gif(data, max_pixels)
    elif name == "JPEG":
        pixels = _decode_with_torchcodec(formats.strip_jpeg_exif(data), name, False, max_pixels)
        if exif:
            pixels = _turn_upright(pixels, _native_image.jpeg_orientation(data))
    elif name in ("PNG", "WebP"):
        trimmed = (
            formats.trim_png(data, exif, alpha) if name == "PNG" else formats.trim_webp(data, exif)
        )
        pixels = _decode_with_torchcodec(trimmed, name, alpha, max_pixels)
        if exif:
            pixels = _turn_upright(pixels, _orientation_left_to_apply(trimmed))
    else:
        formats.check_boxes(data)
        # Asked for RGB, torchcodec would multiply the colours by alpha.
        pixels = _decode_with_torchcodec(bytearray(data), name, True, max_pixels)
    return array_pixels(pixels, max_pixels)


def _warn_if_built_without_libjpeg() -> None:
    if _native_image.LIBJPEG_VERSION is None and _slow_jpeg_warning.acquire(blocking=False):
        warnings.warn(
            "spdl_nodes was built without libjpeg-turbo, so JPEGs decode at under half the speed. "
            "Install its headers (apt: libjpeg-dev, dnf: libjpeg-turbo-devel), then reinstall "
            "spdl_nodes.",
            RuntimeWarning,
            stacklevel=1,
        )


def _decode_with_torchcodec(
    data: bytearray, name: str, alpha: bool, max_pixels: int
) -> NDArray[Any]:
    require_torchcodec()
    import torch
    from torchcodec.decoders import decode_image, get_image_metadata

    # Given bytes, torchcodec would change the warning filters, which is not thread-safe.
    encoded = torch.frombuffer(data, dtype=torch.uint8)
    try:
        metadata = get_image_metadata(encoded)
        check_size(metadata.width, metadata.height, max_pixels)
        if metadata.width * metadata.height * metadata.num_frames > max_pixels:
            raise FormatError(
                f"its {metadata.num_frames} frames together are over the limit of {max_pixels} "
                "pixels; if that is intended, raise max_pixels"
            )
        image = decode_image(encoded, mode="RGB_ALPHA" if alpha else "RGB", output_dtype="auto")
    except FormatError:
        raise
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FormatError(
            f"torchcodec cannot read this {name} ({cause}); replace or remove it"
        ) from error
    first_frame: NDArray[Any] = (image[0] if image.ndim == 4 else image).numpy()
    return first_frame.transpose(1, 2, 0)


def _orientation_left_to_apply(data: bytearray) -> int:
    """torchcodec applies EXIF's orientation. Like Pillow, fall back on XMP's."""
    from torchcodec.decoders import get_image_metadata

    match = _XMP_ORIENTATION.search(data)
    return int(match[1]) if match and get_image_metadata(bytes(data)).rotation is None else 1


def _turn_upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def _decode_gif(data: memoryview, max_pixels: int) -> NDArray[np.uint8]:
    """Apply the palette here: torchcodec loses the colour under transparency."""
    frame = formats.first_gif_frame(data)
    check_size(*frame.screen, max_pixels)
    indices = _decode_with_torchcodec(frame.indices, "GIF", False, max_pixels)[:, :, 0]
    screen = np.full(frame.screen[::-1], frame.transparent_index or 0, dtype=np.uint8)
    screen[frame.top :, frame.left :][: indices.shape[0], : indices.shape[1]] = indices

    colors = np.full((256, 4), 255, dtype=np.uint8)
    colors[:, :3] = np.frombuffer(frame.palette.ljust(768, b"\0"), np.uint8).reshape(256, 3)
    if frame.transparent_index is not None:
        colors[frame.transparent_index, 3] = 0
    return colors[screen]


def _decode_without_torchcodec(
    data: memoryview, name: str, channels: int, exif: bool, max_pixels: int
) -> NDArray[np.uint8]:
    """Pillow too accepts some cut-off files, so the same checks come first."""
    if name == "PNG":
        data = memoryview(formats.trim_png(data, exif, channels == 4))
    elif name == "WebP":
        data = memoryview(formats.trim_webp(data, exif))
    elif name == "GIF":
        check_size(*formats.first_gif_frame(data).screen, max_pixels)
    elif name == "JPEG":
        data = memoryview(bytes(data) + b"\xff\xd9")  # For `allow_truncated`.
    else:
        formats.check_boxes(data)
        if ".avif" not in require_pillow("decoding AVIF images").registered_extensions():
            raise ImportError("decoding AVIF images needs a newer Pillow: pip install -U pillow")
    return _decode_with_pillow(data, name, channels, exif or name == "AVIF", max_pixels)


def _decode_with_pillow(
    data: memoryview, name: str, channels: int, exif: bool, max_pixels: int
) -> NDArray[np.uint8]:
    pillow = require_pillow(f"decoding {name} images")

    try:
        image = pillow.open(io.BytesIO(data), formats=[name])
    except pillow.DecompressionBombError as error:
        raise FormatError(
            f"it is over Pillow's limit ({error}); "
            "if that is intended, raise PIL.Image.MAX_IMAGE_PIXELS and max_pixels"
        ) from error
    except Exception as error:  # Pillow's plugins raise many types.
        raise FormatError(
            f"the {name} is damaged, cut off, or of a kind that Pillow cannot read; "
            "replace or remove it"
        ) from error
    with image:
        return pil_pixels(image, channels, exif, max_pixels)


def encode_image(pixels: Any, name: str, quality: int) -> bytes:
    """Return a uint8 grey or RGB `(C, H, W)` tensor as a "JPEG" of that quality, or a "PNG"."""
    if pillow_stands_in():
        rows = pixels.permute(1, 2, 0).squeeze(2).numpy(force=True)
        image = require_pillow(f"encoding {name} images").fromarray(rows)
        image.save(file := io.BytesIO(), name, quality=quality)
        return file.getvalue()
    encoders = require_torchcodec().encoders
    if name == "PNG":
        encoded = encoders.PngEncoder(pixels.cpu()).to_tensor()
    else:
        encoded = encoders.JpegEncoder(pixels).to_tensor(quality=quality)
    return bytes(encoded.numpy(force=True))
