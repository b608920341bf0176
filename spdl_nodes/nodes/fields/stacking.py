"""Between one sample's value and a batch, for the fields that no decoder writes into its memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from spdl_nodes.io._image_formats import HEADER_BYTES, detect_format
from spdl_nodes.io._image_inputs import is_pil_image
from spdl_nodes.io._image_pipeline import MAX_PIXELS, ImagePipeline
from spdl_nodes.nodes.fields.defaults import Wrapped, collate_default, decode_default
from spdl_nodes.nodes.fields.operation import SampleSpec

_NUMBERS = (int, float, np.number, np.bool_)


def decode_sample(name: Any, value: Any) -> Any:
    """Return what a per-sample function gets. An image is a uint8 `(C, H, W)` tensor."""
    decoded = decode_default(name, value)
    if isinstance(decoded, Wrapped):
        return collate_default(name, [decoded])[0]
    is_buffer = isinstance(decoded, bytes | bytearray | memoryview)
    if is_buffer and detect_format(bytes(decoded[:HEADER_BYTES])) is not None:
        return _decoded(decoded, "RGB")
    if isinstance(decoded, np.ndarray) and decoded.dtype == np.uint8 and decoded.shape[2:] == (3,):
        return _decoded(decoded, "RGB")
    return decoded


def from_pil(value: Any) -> Any:
    if not is_pil_image(value):
        return value
    return _decoded(value, value.mode if value.mode in ("L", "RGBA") else "RGB")


def _decoded(image: Any, mode: str) -> torch.Tensor:
    decoding = ImagePipeline.decoding(
        mode, exif=False, allow_truncated=False, max_pixels=MAX_PIXELS
    )
    return torch.from_numpy(decoding.decode(image)).permute(2, 0, 1)


def stack(
    name: Any, values: list[Any], allocate: Callable[[bool, SampleSpec, int], torch.Tensor]
) -> Any:
    """Stack what per-sample code gave. Images go into channels-last memory."""
    first = values[0]
    if not all(isinstance(value, torch.Tensor) and not value.is_sparse for value in values):
        return collate_default(name, values)
    for value in values:
        if (value.shape, value.dtype) != (first.shape, first.dtype):
            raise ValueError(
                f"field {name!r} has {first.dtype} {tuple(first.shape)} and {value.dtype} "
                f"{tuple(value.shape)} in one batch; end its list with an operation that gives one "
                "size, or pass stack=False"
            )
    is_image = first.ndim == 3 and len(first) <= 4
    batch = allocate(is_image, SampleSpec(first.shape, first.dtype, first.device), len(values))
    torch.stack(values, out=batch)
    return batch


def leave_unstacked(name: Any, values: list[Any]) -> Any:
    """Return a list of the samples, with tensors for arrays. Plain numbers still make a tensor."""
    if all(isinstance(value, _NUMBERS) or _is_scalar_tensor(value) for value in values):
        return collate_default(name, values)
    return [collate_default(name, [value])[0] if _is_array(value) else value for value in values]


def _is_scalar_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.ndim


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    # A tensor is copied too: the source's own must not become part of a batch.
    return isinstance(value, Wrapped | torch.Tensor)
