"""Chooses a file's fields from its first sample."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from spdl_nodes.beton._array_fields import NDArrayField, TorchTensorField
from spdl_nodes.beton._fields import BytesField, Field, FloatField, IntField, JSONField
from spdl_nodes.beton._image_field import RGBImageField
from spdl_nodes.beton._lossless import DEPTH, INDICES, lost_as_rgb
from spdl_nodes.engine.errors import describe
from spdl_nodes.io import File
from spdl_nodes.io._image import is_image
from spdl_nodes.io._image_formats import EXTENSIONS
from spdl_nodes.io._marked import is_marked_image

_PICTURE_NAMES = ("image", "img")
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")


def infer_fields(sample: Any) -> dict[str, Field]:
    if isinstance(sample, Mapping):
        named = {name: value for name, value in sample.items() if not is_reserved(name)}
    elif isinstance(sample, tuple | list):
        is_labelled = len(sample) == 2 and isinstance(_field_for("0", sample[0]), RGBImageField)
        usual = ("image", "label") if is_labelled else (f"field{n}" for n in range(len(sample)))
        named = dict(zip(getattr(sample, "_fields", usual), sample, strict=True))
    else:
        raise not_a_sample(sample)
    fields = {name: _field_for(str(name), value) for name, value in named.items()}
    images = {name: each for name, each in fields.items() if isinstance(each, RGBImageField)}
    for name, field in images.items():
        # A picture's palette only stands for its colours. Any other may hold a mask's ids.
        is_picture = name in _PICTURE_NAMES or (len(images) == 1 and f".{name}" in EXTENSIONS)
        field._keeps = (DEPTH,) if is_picture else (DEPTH, INDICES)
        if lost_as_rgb(named[name]) in field._keeps:
            fields[name] = BytesField()
    return fields


def not_a_sample(sample: Any) -> TypeError:
    return TypeError(
        f"a sample must be a dict or a tuple, got {describe(sample)}; name its parts, like "
        ".map(lambda x: {'image': x})"
    )


def is_reserved(name: Any) -> bool:
    """Such as a WebDataset's `"__key__"`."""
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _field_for(name: str, value: Any) -> Field:
    if isinstance(value, os.PathLike) and not isinstance(value, File):
        value = File(value)
    if is_image(value) or is_marked_image(value):
        return RGBImageField()
    if isinstance(value, bytes | bytearray | memoryview):
        return _field_for_bytes(name.rpartition(".")[2].lower(), bytes(value[:8]))
    if isinstance(value, File):
        return BytesField()
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
        return _field_for_array(value)
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        value = value.item()
    if isinstance(value, int):
        return IntField()
    if isinstance(value, float):
        return FloatField()
    if value is None or isinstance(value, str | dict | list | tuple):
        return JSONField()
    raise TypeError(
        f"no field holds a {type(value).__name__}, as in {name!r}, and nothing is pickled; convert "
        "it, or pass fields= with a Field of your own"
    )


def _field_for_bytes(extension: str, start: bytes) -> Field:
    if f".{extension}" in EXTENSIONS or start.startswith(_IMAGE_STARTS):
        return RGBImageField()
    if extension == "cls":
        return IntField()
    return JSONField() if extension == "json" else BytesField()


def _field_for_array(value: Any) -> Field:
    is_tensor = isinstance(value, torch.Tensor)
    is_bytes = value.dtype == (torch.uint8 if is_tensor else np.uint8)
    if is_bytes and value.ndim == 3 and value.shape[0 if is_tensor else 2] == 3:
        return RGBImageField()
    return (TorchTensorField if is_tensor else NDArrayField)(value.dtype, value.shape)
