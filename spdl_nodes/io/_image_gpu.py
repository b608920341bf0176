"""Decoding onto a GPU: plain JPEGs by nvJPEG, and each other image by the CPU."""

import struct
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import torch

from spdl_nodes.io import _native_image
from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._gpu import Gpu, hand_over
from spdl_nodes.io._image_formats import strip_jpeg_exif
from spdl_nodes.io._image_inputs import encoded_bytes, to_native_input
from spdl_nodes.io._image_pipeline import ImagePipeline
from spdl_nodes.io._upload import Upload

_MODES: dict[int, Literal["GRAY", "RGB"]] = {1: "GRAY", 3: "RGB"}
_SEQUENTIAL, _ADOBE, _SCAN = (0xC0, 0xC1), 0xEE, 0xDA
#: Of the components, for grey, 4:4:4, 4:2:2 and 4:2:0.
_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")


def decode_on_gpu(values: Sequence[Any], pipeline: ImagePipeline, gpu: Gpu) -> list[torch.Tensor]:
    jpegs = {i: jpeg for i, value in enumerate(values) if (jpeg := _for_nvjpeg(value, pipeline))}
    results = _by_nvjpeg(list(jpegs.values()), pipeline.channels, gpu) if jpegs else []
    decoded, images = dict(zip(jpegs, results, strict=True)), []
    with Upload(gpu) as upload:
        for i, value in enumerate(values):
            image = decoded.get(i)
            if isinstance(image, torch.Tensor):
                images.append(image)
                continue
            images.append(upload.move(torch.from_numpy(pipeline.decode(value)).permute(2, 0, 1)))
            if image is not None:
                message = f"nvJPEG refused a JPEG that the CPU then decoded: {image}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
    return images


def _by_nvjpeg(jpegs: list[bytearray], channels: int, gpu: Gpu) -> list[torch.Tensor | str]:
    """Return each image, or why there is none."""
    from torchcodec.decoders import decode_jpeg

    encoded = [torch.frombuffer(jpeg, dtype=torch.uint8) for jpeg in jpegs]
    stream = gpu.side_stream()
    try:
        with gpu.on(stream):
            images = decode_jpeg(encoded, mode=_MODES[channels], device=gpu.device)
    except (RuntimeError, ValueError) as error:
        if len(jpegs) == 1:
            return [str(error).strip().partition("\n")[0]]
        return [_by_nvjpeg([jpeg], channels, gpu)[0] for jpeg in jpegs]
    finally:
        stream.synchronize()
    hand_over(gpu, images)
    return list(images)


def _for_nvjpeg(value: Any, pipeline: ImagePipeline) -> bytearray | None:
    """Return the file if nvJPEG would decode it as the CPU does. The CPU words all errors."""
    if pipeline.channels not in _MODES:
        return None
    try:
        source = to_native_input(value, pipeline.channels, pipeline.exif, pipeline.max_pixels)
        if isinstance(source, str):
            with open(source, "rb") as file:
                source = encoded_bytes(file.read(_native_image.MAX_FILE_BYTES + 1))
    except FormatError:
        return None
    if not isinstance(source, memoryview) or bytes(source[:3]) != b"\xff\xd8\xff":
        return None
    # Without EXIF, because torchcodec would apply its orientation unasked.
    jpeg = strip_jpeg_exif(source)[: len(source)]
    if not _is_plain(jpeg, pipeline.max_pixels):
        return None
    return None if pipeline.exif and _native_image.jpeg_orientation(source) != 1 else jpeg


def _is_plain(jpeg: bytearray, max_pixels: int) -> bool:
    """Whether it is whole, sequential, of 8 bits, and grey or YCbCr in a common sampling."""
    at, has_frame = 2, False
    while at + 4 <= len(jpeg) and jpeg[at] == 0xFF:
        marker, length = struct.unpack_from(">BH", jpeg, at + 1)
        body, at = jpeg[at + 4 : at + 2 + length], at + 2 + length
        if marker == _SCAN:  # nvJPEG would fill in the rest of a cut-off file without a word.
            return has_frame and jpeg.find(b"\xff\xd9", at) >= 0
        if marker == _ADOBE and body[11:12] != b"\1":
            return False
        if marker in _SEQUENTIAL:
            if len(body) < 6 or body[6::3] == b"RGB" or body[7::3] not in _SAMPLINGS:
                return False
            bits, height, width = struct.unpack_from(">BHH", body)
            has_frame = bits == 8 and 0 < height * width <= max_pixels
    return False
