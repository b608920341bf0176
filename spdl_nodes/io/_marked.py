"""Ordinary values whose type tells `.fields` what a file said they are."""

from typing import Any

import numpy as np


class EncodedImage(bytes):
    """The bytes of an image file."""

    __slots__ = ()


class RawImage(np.ndarray[Any, np.dtype[np.uint8]]):
    """uint8 `(H, W, 3)` pixels."""

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return array.view(RawImage) if array.ndim else array[()]  # So that `.sum()` is a number.


class JsonObject(dict[str, Any]):
    """A batch of these is a list, as its members need not have the same keys."""


class JsonArray(list[Any]):
    """A batch of these is a list, as its members need not have the same length."""


def is_marked_image(value: object) -> bool:
    if isinstance(value, RawImage):  # NumPy passes the type on to whatever is computed from it.
        return value.dtype == np.uint8 and value.shape[2:] == (3,)
    return isinstance(value, EncodedImage)
