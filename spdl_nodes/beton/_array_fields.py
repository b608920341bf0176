"""Fields of arrays with one shape and type. It imports torch only for tensors."""

import json
import math
import operator
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from spdl_nodes.beton._fields import ARG_TYPE, BuiltInField, Field, Prepared, ReadBlob
from spdl_nodes.engine.errors import describe
from spdl_nodes.io import FormatError

_MAX_DIMENSIONS = 32
_MAX_BYTES = 1 << 31
#: The sides, and the length of the description of the type that follows.
_SHAPE = struct.Struct(f"<{_MAX_DIMENSIONS}QQ")
# Only these reach NumPy. They hold no Python object, and none crashes its parser.
_PLAIN_TYPE = re.compile(r"[<>|]([biufcSU][1-9]\d{0,7}|[mM]8\[[A-Za-z]{1,2}\])")


class NDArrayField(BuiltInField):
    """A NumPy array of this type and shape."""

    _type_id = 4

    def __init__(self, dtype: DTypeLike, shape: Sequence[int]) -> None:
        self.dtype = np.dtype(dtype)
        self.shape = tuple(map(operator.index, shape))
        if not _PLAIN_TYPE.fullmatch(self.dtype.str):
            raise TypeError(
                f"an array field holds numbers, text or times, not {self.dtype}; nothing is "
                "pickled, so store records as separate fields and objects in a JSONField"
            )
        if not 1 <= len(self.shape) <= _MAX_DIMENSIONS or min(self.shape) < 1:
            raise ValueError(
                f"shape needs 1 to {_MAX_DIMENSIONS} sides of at least 1, got {self.shape}; "
                "for one number, pass (1,)"
            )
        self.element_size = self.dtype.itemsize * math.prod(self.shape)
        if self.element_size > _MAX_BYTES:
            raise ValueError(f"an array of {self.element_size} bytes is over the limit of 2 GiB")

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return np.dtype("<u8")

    @classmethod
    def from_binary(cls, binary: NDArray[np.uint8]) -> Field:
        data = binary.tobytes()
        *shape, length = _SHAPE.unpack_from(data)
        while len(shape) > 1 and not shape[-1]:
            shape.pop()
        # A subclass's own arguments are not in the file, so its constructor cannot be called.
        field = cls.__new__(cls)
        try:
            ((_, name),) = json.loads(data[_SHAPE.size :][:length])
            if not _PLAIN_TYPE.fullmatch(name):
                raise ValueError(f"the type is {describe(name)}")
            NDArrayField.__init__(field, name, shape)
        except (ValueError, TypeError, RecursionError) as error:
            raise FormatError(f"it does not describe a plain array ({error})") from None
        return field

    def to_binary(self) -> Any:
        name = json.dumps([["", self.dtype.str]]).encode()
        sides = (*self.shape, *[0] * _MAX_DIMENSIONS)[:_MAX_DIMENSIONS]
        data = _SHAPE.pack(*sides, len(name)) + name
        return np.frombuffer(bytearray(data.ljust(ARG_TYPE.itemsize, b"\0")), ARG_TYPE)[0]

    def _prepare(self, value: Any, number: int) -> Prepared:
        array = np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)
        if _without_ones(array.shape) != _without_ones(self.shape):
            raise ValueError(
                f"expected the shape {self.shape}, got {array.shape}; arrays of a field have one "
                "shape, so pad them, or store them in a BytesField or an RGBImageField"
            )
        return None, (array if array.dtype == self.dtype else self._cast(array)).tobytes()

    def _cast(self, array: NDArray[Any]) -> NDArray[Any]:
        """Floats may be rounded, and nothing else may change."""
        kinds = {array.dtype.kind, self.dtype.kind}
        if len(kinds) == 1 or kinds <= set("biuf"):
            with np.errstate(all="ignore"):
                cast = array.astype(self.dtype)
            is_float = self.dtype.kind in "fc"
            if (np.isfinite(cast) == np.isfinite(array) if is_float else cast == array).all():
                return cast
        raise ValueError(f"these values of {array.dtype} do not fit in {self.dtype}; convert them")

    def _entry(self, rest: Any, pointer: int) -> Any:
        return pointer

    def _pointers(self, entries: NDArray[Any]) -> NDArray[np.uint64] | None:
        return entries

    def _sizes(self, entries: NDArray[Any]) -> NDArray[np.int64]:
        return np.full(len(entries), self.element_size)

    def decode(self, entry: Any, read: ReadBlob) -> Any:
        data = read(int(entry))
        if len(data) != self.element_size:
            raise FormatError(f"it has {len(data)} bytes where {self.element_size} belong")
        array = np.frombuffer(data, self.dtype).reshape(self.shape)
        return array.astype(self.dtype.newbyteorder("="))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, {self.shape})"


class TorchTensorField(NDArrayField):
    """A tensor of this type and shape."""

    _type_id = 6

    def __init__(self, dtype: Any, shape: Sequence[int]) -> None:
        import torch

        if isinstance(dtype, torch.dtype):
            try:
                dtype = torch.empty(0, dtype=dtype).numpy().dtype
            except TypeError:
                raise TypeError(
                    f"the format has only NumPy's types, so no {dtype}; store float32, or the "
                    "same bits as tensor.view(torch.int16)"
                ) from None
        super().__init__(dtype, shape)

    def decode(self, entry: Any, read: ReadBlob) -> Any:
        import torch

        try:
            return torch.from_numpy(super().decode(entry, read))
        except TypeError:
            raise FormatError(f"no tensor holds {self.dtype}") from None


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [side for side in shape if side != 1]
