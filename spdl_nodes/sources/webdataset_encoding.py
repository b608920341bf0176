"""Turns a sample into the members of a WebDataset shard."""

import gzip
import io
import json
import os
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from spdl_nodes.engine.errors import describe
from spdl_nodes.io import File
from spdl_nodes.io._compression import HEAD_BYTES, detect_compression
from spdl_nodes.io._extras import require_pillow
from spdl_nodes.io._image_formats import EXTENSIONS
from spdl_nodes.io._image_inputs import is_pil_image
from spdl_nodes.storage.saving import is_confined

MAX_NAME_BYTES = 4096
_RESERVED = re.compile(r"__[^/]*__(/|$)")
_JPEG_QUALITY = 95
_CHANNELS = ((), (1,), (2,), (3,), (4,))
#: Extensions that never hold text, so that a string under one is most likely a path.
_BINARY = {
    *(name[1:] for name in EXTENSIONS),
    *("wav", "flac", "mp3", "ogg", "opus", "m4a", "aac", "aiff", "sph", "wma"),
    *("mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "wmv"),
    *("npy", "npz", "pt", "pth", "safetensors", "pkl", "pickle", "pyd", "h5", "parquet"),
    *("msgpack", "mp", "cbor", "ten", "pdf", "dcm", "nii", "exr", "glb"),
    *("tar", "tgz", "zip", "bz2", "xz", "zst"),
}


def key_of(sample: Any, number: int) -> str:
    if not isinstance(sample, Mapping):
        raise TypeError(
            f"a sample must be a dict by extension, like {{'jpg': file, 'cls': 3}}, got "
            f"{type(sample).__name__}; make one with .map()"
        )
    key = sample.get("__key__", f"{number:09d}")
    key = str(key) if isinstance(key, int | np.integer) else key
    if not isinstance(key, str):
        raise TypeError(f"__key__ must be a str, got {describe(key)}")
    if not is_confined(key) or "." in key.rpartition("/")[2] or _RESERVED.match(key):
        raise ValueError(
            f"__key__ {describe(key)} would not be read back; it must be a relative path without "
            "'..', with no dot in its last part, and not like '__name__'"
        )
    return key


def members_of(sample: Mapping[Any, Any], key: str) -> list[tuple[str, bytes | memoryview]]:
    members: dict[str, tuple[str, bytes | memoryview]] = {}
    for field, value in sample.items():
        if not isinstance(field, str) or not field or "/" in field or "\0" in field:
            raise ValueError(f"a field's name must be an extension, like 'jpg', got {field!r}")
        if _RESERVED.match(field):
            continue
        if field.lower() in members:
            raise ValueError(f"readers ignore letter case, so {field!r} comes twice; rename one")
        if len(os.fsencode(name := f"{key}.{field}")) > MAX_NAME_BYTES:
            raise ValueError(f"{describe(name)} is over the limit of {MAX_NAME_BYTES} bytes")
        members[field.lower()] = name, _encoded(field, value)
    if not members:
        raise ValueError("the sample has no field to write, so readers would not find it")
    return list(members.values())


def _encoded(field: str, value: Any) -> bytes | memoryview:
    inner, _, kind = field.lower().rpartition(".")
    if kind == "gz":
        data = _encoded(inner, value)
        is_packed = detect_compression(data[:HEAD_BYTES]) == "gzip"
        return data if is_packed else gzip.compress(data, 6, mtime=0)
    if isinstance(value, bytes | bytearray | memoryview):
        return value if isinstance(value, bytes) else bytes(value)
    if isinstance(value, File):
        return value.read()
    if isinstance(value, os.PathLike):
        return File(value).read()
    if kind == "json":
        return _json(value).encode()
    if kind in ("npy", "npz") and not isinstance(value, str):
        return _arrays(kind, value)
    if kind in ("jpg", "jpeg", "png", "webp"):
        return _image(kind, value)
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, str | int | float):
        if kind in _BINARY:
            raise TypeError(
                f"a {kind} field holds no text, so it cannot take {describe(value)}; give encoded "
                "bytes, or for a path, sn.File(path)"
            )
        return str(int(value) if isinstance(value, int) else value).encode()
    raise TypeError(
        f"cannot write a {type(value).__name__} as {field!r}; give bytes, or end the field's name "
        "with .json, .npy, .npz, .jpg or .png"
    )


def _json(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False, default=_plain)
    try:
        json.loads(value)
    except ValueError as error:
        raise ValueError(
            f"a string in a json field is stored as it is, but {describe(value)} is not JSON "
            f"({error}); pass json.dumps(text), or for a path, sn.File(path)"
        ) from None
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}; convert it")


def _array(value: Any) -> Any:
    array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError(f"{describe(value)} is no array of numbers, and nothing is pickled")
    return array


def _arrays(kind: str, value: Any) -> memoryview:
    output = io.BytesIO()
    if kind == "npy":
        np.save(output, _array(value))
    elif isinstance(value, Mapping):
        with zipfile.ZipFile(output, "w") as archive:  # np.savez reserves some names.
            for name, each in value.items():
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _arrays("npy", each))
    else:
        raise TypeError(f"an npz field takes a dict of arrays, got {type(value).__name__}")
    return output.getbuffer()


def _image(kind: str, value: Any) -> memoryview:
    if not is_pil_image(value):
        if not isinstance(value, np.ndarray | torch.Tensor):
            raise TypeError(
                f"a {kind} field takes encoded bytes, a PIL image, an array or a tensor, got "
                f"{type(value).__name__}; for a path, pass sn.File(path)"
            )
        pixels = _array(value)
        if pixels.ndim == 1 and pixels.dtype == np.uint8:  # Encoded already.
            return memoryview(pixels.tobytes())
        if isinstance(value, torch.Tensor) and pixels.ndim == 3:
            pixels = pixels.transpose(1, 2, 0)
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in _CHANNELS:
            raise TypeError(
                "pixels must be uint8, in an (H, W) or (H, W, C) array or a (C, H, W) tensor with "
                f"1 to 4 channels, got {describe(value)}"
            )
        pillow = require_pillow("encoding pixels")
        value = pillow.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels)
    if kind in ("jpg", "jpeg") and value.mode in ("1", "P", "LA", "RGBA"):
        value = value.convert("RGB")
    value.save(output := io.BytesIO(), "jpeg" if kind == "jpg" else kind, quality=_JPEG_QUALITY)
    return output.getbuffer()
