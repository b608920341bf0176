"""How `fields` decodes and stacks a field that has no per-sample operations."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from spdl_nodes import io
from spdl_nodes.engine.buffers import BufferPool
from spdl_nodes.engine.errors import describe
from spdl_nodes.io._image import decode_pixels, is_image
from spdl_nodes.io._image_formats import EXTENSIONS
from spdl_nodes.io._marked import JsonArray, JsonObject, is_marked_image


@dataclass
class _Pixels:
    """An image: (H, W, C)."""

    array: NDArray[np.uint8]


@dataclass
class _Stored:
    """An array in the byte order of its file, and perhaps a read-only view of it."""

    array: NDArray[Any]
    #: For a recording.
    sample_rate: int | None = None


@dataclass
class _Document:
    """Parsed JSON. Stacking would turn its lists inside out, so a batch of them is a list."""

    value: Any


#: What only `collate_default` turns into a value for the user.
Wrapped = _Pixels | _Stored | _Document


def _whole_number(data: Any) -> int:
    try:
        return int(data if type(data) is bytes and data.isdigit() else _text(data))
    except ValueError:
        raise ValueError(f"{describe(bytes(data))} is not a whole number") from None


def _text(data: Any) -> str:
    # Windows editors put a byte order mark first.
    return str(data, "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


_BY_EXTENSION: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((name[1:] for name in EXTENSIONS), lambda data: _Pixels(decode_pixels(data))),
    "cls": _whole_number,
    "txt": _text,
    "json": lambda data: _Document(json.loads(_text(data))),
    "npy": lambda data: _Stored(io.load_npy(data)),
    "wav": lambda data: _Stored(io.load_wav(data), io.parse_wav(data).sample_rate),
}


def _as_audio(name: Any, arguments: str = "", then: str = "") -> str:
    return f"{name}=[media.DecodeAudio({arguments}){then}]"


def decode_default(name: Any, value: Any) -> Any:
    """Decode bytes by the extension that their field is named after, and any image or file."""
    if is_marked_image(value):
        return _Pixels(decode_pixels(value))
    if isinstance(value, JsonObject | JsonArray):
        return _Document(value)
    if isinstance(value, bytes | bytearray | memoryview):
        extension = name.rpartition(".")[2].lower() if isinstance(name, str) else ""
        if extension not in _BY_EXTENSION:
            return value
        try:
            return _BY_EXTENSION[extension](value)
        except (ValueError, RecursionError) as error:
            other = f"For any audio format, pass {_as_audio(name)}. " if extension == "wav" else ""
            raise io.FormatError(
                f"field {name!r} cannot be decoded as .{extension}: {error}. {other}To decode it "
                f"yourself, use .map(fn, key={name!r}) before .batch()."
            ) from error
    if is_image(value):
        return _Pixels(decode_pixels(value))
    return value.read() if isinstance(value, io.File) else value


def collate_default(name: Any, values: list[Any]) -> Any:
    """Make a batch of what `decode_default` gave."""
    kinds = set(map(type, values))
    if kinds == {_Pixels}:
        pixels = stack_sized(name, [value.array for value in values])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)
    try:
        return _collate(name, kinds, values)
    except (TypeError, RuntimeError, ValueError) as error:
        error.add_note(f"Field {name!r} cannot be stacked. To drop it, pass {name}=None.")
        raise


def _collate(name: Any, kinds: set[type], values: list[Any]) -> Any:
    if kinds == {_Stored}:
        if len(rates := {value.sample_rate for value in values}) > 1:
            raise ValueError(
                f"one batch has recordings at {min(rates)} and {max(rates)} Hz; to resample them, "
                f"pass {_as_audio(name, str(min(rates)))}"
            )
        fix = (
            "before .batch(), decode them with .map(fn, key=...) and sn.io.load_npy, and bring "
            "them to one type and size"
            if rates == {None}
            else f"for one type and size, pass "
            f"{_as_audio(name, 'channels=1', ', media.PadAudio()')}"
        )
        return _stack_stored([value.array for value in values], fix)
    if _Document in kinds and kinds <= {_Document, type(None), bool, int, float, str}:
        return [value.value if isinstance(value, _Document) else value for value in values]
    if _Pixels in kinds:
        raise TypeError("some of its values are images and some are not")
    if kinds & {_Stored, _Document}:
        raise TypeError("some of its values are encoded and some are not")
    # None is ordinary data, which no tensor can hold; and torch would take a buffer apart.
    if kinds & {type(None), bytearray, memoryview}:
        return values
    return default_collate([float(v) for v in values] if kinds == {int, float} else values)


def _stack_stored(arrays: list[NDArray[Any]], fix: str) -> Any:
    first = arrays[0]
    is_numeric = first.dtype.kind in "biufc"
    dtype = first.dtype.newbyteorder("=")
    for array in arrays:
        # NumPy would widen 16-bit audio beside 32-bit without scaling it.
        if array.shape != first.shape or (is_numeric and array.dtype.newbyteorder("=") != dtype):
            raise ValueError(
                f"one batch has arrays of {first.dtype} {first.shape} and {array.dtype} "
                f"{array.shape}; {fix}"
            )
    if not is_numeric:  # No tensor holds text, dates or records.
        return np.stack(arrays)
    return torch.from_numpy(np.stack(arrays, out=np.empty((len(arrays), *first.shape), dtype)))


def stack_sized(
    name: str, arrays: list[NDArray[Any]], pool: BufferPool | None = None
) -> NDArray[Any]:
    """Stack decoded images, which must have one size."""
    if odd := next((array.shape for array in arrays if array.shape != arrays[0].shape), None):
        raise ValueError(
            f"field {name!r} has sizes {arrays[0].shape} and {odd} in one batch; end its list with "
            f"an operation that gives one size, like {name}=[V.Resize(256), V.CenterCrop(224)], "
            "or pass stack=False"
        )
    first = arrays[0]
    empty = np.empty if pool is None else pool.empty
    return np.stack(arrays, out=empty((len(arrays), *first.shape), first.dtype))
