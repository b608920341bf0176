"""What a field is, and the fields of numbers, bytes and JSON. It does not import torch."""

import json
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.beton._lossless import as_file
from spdl_nodes.engine.errors import describe
from spdl_nodes.io import File, FormatError
from spdl_nodes.io._buffers import as_bytes
from spdl_nodes.io._image_inputs import is_pil_image
from spdl_nodes.io._marked import JsonArray, JsonObject

#: The 1,024 bytes of a file's header that describe one field.
ARG_TYPE = np.dtype([("", "<u1", 1024)])
CUSTOM = 255

Malloc: TypeAlias = Callable[[int], tuple[int, NDArray[np.uint8]]]
#: Takes a pointer that `Malloc` gave.
ReadBlob: TypeAlias = Callable[[int], bytes]
#: What goes in the row apart from the pointer, and the blob if there is one.
Prepared: TypeAlias = tuple[Any, bytes | None]


class Field(ABC):
    """How one column is stored: a fixed-size entry in each row, which may point to blobs.

    Subclass it, or one of the built-in fields, for a custom field. The file does not describe
    such a field, so a reader needs its class in `custom_fields`.
    """

    @property
    @abstractmethod
    def metadata_type(self) -> np.dtype[Any]:
        """The type of the entry."""

    @classmethod
    def from_binary(cls, binary: NDArray[np.uint8]) -> "Field":
        """Make the field from the 1,024 bytes that `to_binary` gave."""
        return cls()

    def to_binary(self) -> Any:
        """Return the field's arguments, as at most 1,024 bytes or one item of `ARG_TYPE`."""
        return np.zeros(1, ARG_TYPE)[0]

    @abstractmethod
    def encode(self, destination: NDArray[Any], value: Any, malloc: Malloc) -> None:
        """Set the entry `destination[0]`. `malloc(size)` gives a pointer and a blob to fill.

        It runs again for a sample that turns out not to fit in its page.
        """

    def decode(self, entry: Any, read: ReadBlob) -> Any:
        """Return the value for `sn.read_beton`. `read(pointer)` gives a blob's bytes."""
        raise TypeError(f"to be read, {type(self).__name__} must define decode(entry, read)")


def type_id(field: Field) -> int:
    """A subclass may store anything, so it does not inherit its base's number."""
    return int(vars(type(field)).get("_type_id", CUSTOM))


class BuiltInField(Field):
    """Its encoding has two steps, so that workers can do the slow one before there is a pointer."""

    _type_id: ClassVar[int]

    @abstractmethod
    def _prepare(self, value: Any, number: int) -> Prepared:
        """Check and convert the value of the sample with this number."""

    def _entry(self, rest: Any, pointer: int) -> Any:
        return rest

    def _pointers(self, entries: NDArray[Any]) -> NDArray[np.uint64] | None:
        """Return a view of the pointers in a column, if it has any."""
        return None

    def _sizes(self, entries: NDArray[Any]) -> NDArray[np.int64]:
        """Return the blobs' sizes: -1 where any will do, and less where the entry is invalid."""
        raise NotImplementedError

    def encode(self, destination: NDArray[Any], value: Any, malloc: Malloc) -> None:
        rest, blob = self._prepare(value, int.from_bytes(os.urandom(7)))
        pointer = 0
        if blob is not None:
            pointer, room = malloc(len(blob))
            room[:] = np.frombuffer(blob, np.uint8)
        destination[0] = self._entry(rest, pointer)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _number(value: Any, parse: type) -> Any:
    if isinstance(value, bytes):  # As in a WebDataset's .cls.
        return parse(value)
    if hasattr(value, "item") and all(side == 1 for side in value.shape):
        value = value.item()
    if not isinstance(value, int | float) and not hasattr(type(value), "__index__"):
        raise TypeError(f"expected one number, got {describe(value)}")
    return value


class IntField(BuiltInField):
    """A signed 64-bit integer."""

    _type_id = 1

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return np.dtype("<i8")

    def _prepare(self, value: Any, number: int) -> Prepared:
        value = value if type(value) is int else _number(value, int)
        if isinstance(value, float) and not value.is_integer():
            raise ValueError(f"{value} is not a whole number; store it in a FloatField")
        if not -(2**63) <= (whole := int(value)) < 2**63:
            raise ValueError(f"{describe(whole)} does not fit in 64 bits; store it in a JSONField")
        return whole, None

    def decode(self, entry: Any, read: ReadBlob) -> Any:
        return operator.index(entry)


class FloatField(BuiltInField):
    """A 64-bit float."""

    _type_id = 0

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return np.dtype("<f8")

    def _prepare(self, value: Any, number: int) -> Prepared:
        return float(_number(value, float)), None

    def decode(self, entry: Any, read: ReadBlob) -> Any:
        return float(entry)


class BytesField(BuiltInField):
    """Bytes of any length, from a buffer, a uint8 array, a `File` or a PIL image, losslessly."""

    _type_id = 3

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return np.dtype([("ptr", "<u8"), ("size", "<u8")])

    def _prepare(self, value: Any, number: int) -> Prepared:
        if isinstance(value, os.PathLike) and not isinstance(value, File):
            value = File(value)
        elif is_pil_image(value):
            value = as_file(value)
        if not str(getattr(value, "dtype", "uint8")).endswith("uint8"):
            raise TypeError(f"expected bytes or a uint8 array, got one of {value.dtype}")
        blob = value if type(value) is bytes else bytes(as_bytes(value))
        return len(blob), blob

    def _entry(self, rest: Any, pointer: int) -> Any:
        return pointer, rest

    def _pointers(self, entries: NDArray[Any]) -> NDArray[np.uint64] | None:
        return entries["ptr"]

    def _sizes(self, entries: NDArray[Any]) -> NDArray[np.int64]:
        return np.asarray(np.minimum(entries["size"], 2**62), np.int64)

    def decode(self, entry: Any, read: ReadBlob) -> Any:
        pointer, size = entry.item()
        return read(pointer) if size else b""


class JSONField(BytesField):
    """Anything that JSON holds. Bytes are taken to be JSON text already."""

    _type_id = 5

    def _prepare(self, value: Any, number: int) -> Prepared:
        if isinstance(value, bytes | bytearray):
            value = json.loads(value)
        return super()._prepare(json.dumps(value, default=_plain).encode() + b"\0", number)

    def decode(self, entry: Any, read: ReadBlob) -> Any:
        try:
            value = json.loads(super().decode(entry, read).removesuffix(b"\0"))
        except (ValueError, RecursionError) as error:
            raise FormatError(f"it is not JSON ({error})") from None
        if isinstance(value, dict):
            return JsonObject(value)
        return JsonArray(value) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}; convert it")
