"""One item of a disk cache, as bytes. Nothing in it is pickled. See docs/stored_formats.md."""

import json
import struct
import zlib
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from spdl_nodes.engine.tensor_bytes import put_together, take_apart
from spdl_nodes.io import File
from spdl_nodes.io._arrow import deserialized, is_table, serialized
from spdl_nodes.io._marked import EncodedImage, JsonArray, JsonObject, RawImage

VERSION = 1

_HEADER = struct.Struct("<IQ")  # The CRC-32 of the rest, and the length of the JSON.
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray, "memoryview": bytes}
#: By tag, the types that `.fields` tells from their bases: how to take the mark off, and put it on.
_MARKED: dict[str, tuple[type, Any, Any]] = {
    "encoded image": (EncodedImage, bytes, EncodedImage),
    "raw image": (RawImage, np.asarray, lambda array: array.view(RawImage)),
    "json object": (JsonObject, dict, JsonObject),
    "json array": (JsonArray, list, JsonArray),
}


class Damaged(Exception):
    pass


def encode(item: Any) -> bytes:
    blobs = bytearray()
    tree = json.dumps(_to_tree(item, blobs), separators=(",", ":")).encode()
    return _HEADER.pack(zlib.crc32(blobs, zlib.crc32(tree)), len(tree)) + tree + blobs


def decode(data: bytes) -> Any:
    try:
        checksum, length = _HEADER.unpack_from(data)
        body = memoryview(data)[_HEADER.size :]
        if zlib.crc32(body) != checksum:
            raise ValueError("wrong checksum")
        return _from_tree(json.loads(bytes(body[:length])), body[length:])
    except (ValueError, TypeError, KeyError, RuntimeError, struct.error) as error:
        raise Damaged(str(error)) from error


def _to_tree(value: Any, blobs: bytearray) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple):
        return [kind.__name__, [_to_tree(member, blobs) for member in value]]
    if kind is dict:
        return ["dict", [[_to_tree(k, blobs), _to_tree(v, blobs)] for k, v in value.items()]]
    if kind is File:
        return ["file", value.path]
    if kind in (bytes, bytearray, memoryview):
        return [kind.__name__, _add_blob(bytes(value), blobs)]
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        tag = "array" if kind is np.ndarray else "scalar"
        layout = [_to_tree(dtype_to_descr(value.dtype), blobs), list(value.shape)]
        return [tag, _add_blob(value.tobytes(), blobs), *layout]
    if kind is torch.Tensor and value.is_cpu and value.layout == torch.strided:
        memory, shape, order = take_apart(value)
        dtype = str(value.dtype).removeprefix("torch.")
        return ["tensor", _add_blob(memory.tobytes(), blobs), dtype, shape, order]
    if is_table(value):
        return [kind.__name__, _add_blob(serialized(value).to_pybytes(), blobs)]
    for tag, (marked, unmark, _) in _MARKED.items():
        if kind is marked:
            return [tag, _to_tree(unmark(value), blobs)]
    raise TypeError(
        f"a disk cache cannot hold a {kind.__name__}. It holds numbers, text, bytes, arrays, CPU "
        "tensors, Arrow record batches and sn.File, in lists, tuples and dicts; convert the item, "
        "or cache in memory."
    )


def _add_blob(data: bytes, blobs: bytearray) -> list[int]:
    blobs += data
    return [len(blobs) - len(data), len(blobs)]


def _from_tree(tree: Any, blobs: memoryview) -> Any:
    if not isinstance(tree, list):
        return tree
    tag, content, *layout = tree
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_from_tree(member, blobs) for member in content)
    if tag == "dict":
        return {_from_tree(key, blobs): _from_tree(value, blobs) for key, value in content}
    if tag == "file":
        return File(content)
    if tag in _MARKED:
        return _MARKED[tag][2](_from_tree(content, blobs))
    data = blobs[content[0] : content[1]]
    if tag in _BYTES:
        return _BYTES[tag](data)
    if tag in ("RecordBatch", "Table"):
        return deserialized(bytes(data), tag == "RecordBatch")
    if tag == "tensor":
        return put_together(bytearray(data), vars(torch)[layout[0]], *layout[1:])
    dtype = descr_to_dtype(_from_tree(layout[0], blobs))
    if dtype.hasobject:
        raise ValueError("it holds an array of objects")
    array = np.ndarray(layout[1], dtype, bytearray(data))
    return {"array": array, "scalar": array[()]}[tag]
