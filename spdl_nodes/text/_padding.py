"""`Pad`: sequences of different lengths into one tensor, with a mask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.engine.errors import describe, one_of, whole_number
from spdl_nodes.nodes.token_fields import IGNORED_LABEL, checked_fills, token_field

if TYPE_CHECKING:
    import torch

_MASK = "attention_mask"


class Pad:
    """For `.collate`: pads a list of sequences, or of dicts that hold them, along the first axis.

    Sequences give "tokens" and a bool "attention_mask", which is False for padding. In dicts, the
    field `key`, by default "tokens" or "input_ids", is padded with `pad` and has that mask. Other
    sequences of numbers are padded with what `fields` gives, or else 0, and "labels" with -100;
    those in `fields` get a mask too, `name_mask`. Numbers are stacked, and the rest stays in lists.

    The width is the longest length, rounded up to `multiple_of`; or `length`, if given. Nothing is
    ever cut. Whole numbers come out as int64.

    >>> batch = Pad(9)([[1, 2], [3]])
    >>> batch["tokens"].tolist(), batch["attention_mask"].tolist()
    ([[1, 2], [3, 9]], [[True, True], [True, False]])
    """

    def __init__(
        self,
        pad: float = 0,
        *,
        multiple_of: int = 1,
        length: int | None = None,
        side: Literal["right", "left"] = "right",
        key: str | None = None,
        fields: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(pad, float | Real):
            advice = "; write .collate(Pad())" if isinstance(pad, list) else ""
            raise TypeError(f"the value to pad with must be a number, got {describe(pad)}{advice}")
        one_of("side", side, ("right", "left"))
        self._pad, self._side, self._key = pad, side, key
        self._multiple_of = whole_number("multiple_of", multiple_of, least=1)
        self._length = None if length is None else whole_number("length", length, least=1)
        self._fills = checked_fills(fields)

    def __call__(self, items: Sequence[Any]) -> dict[str, Any]:
        if not isinstance(items, list | tuple) or not items:
            raise TypeError(
                f"Pad takes a list of items, got {describe(items)}; put .batch() or .bucket() first"
            )
        if not isinstance(items[0], Mapping):
            items = [{self._key or "tokens": item} for item in items]
        key = token_field(items[0], self._key) or "tokens"
        for name in (key, *self._fills):
            if name not in items[0]:
                raise KeyError(
                    f"Pad found no field {name!r} among {list(items[0])}; name the tokens with key="
                )
        for item in items:
            if not isinstance(item, Mapping) or item.keys() != items[0].keys():
                raise ValueError(
                    f"Pad needs the fields {list(items[0])} in all items, got {describe(item)}"
                )
        batch, masks = {}, {}
        for name in items[0]:
            values = [item[name] for item in items]
            if name == key:
                batch[name], masks[_MASK] = self._padded(name, values, self._pad)
            elif name in self._fills:
                batch[name], masks[f"{name}_mask"] = self._padded(name, values, self._fills[name])
            else:
                batch[name] = self._other(name, values)
        for name, mask in masks.items():  # The items' own mask may hide more.
            batch[name] = mask & batch[name].bool() if name in batch else mask
        return batch

    def _other(self, name: Any, values: list[Any]) -> Any:
        arrays = [array for value in values if (array := _numbers(value)) is not None]
        if len(arrays) < len(values) or any(map(_overflows, arrays)):
            return values
        if not any(array.ndim for array in arrays):
            return _tensor(np.array(arrays, _dtype(arrays)))
        return self._padded(name, arrays, IGNORED_LABEL if name == "labels" else 0)[0]

    def _padded(self, name: Any, values: list[Any], fill: Any) -> tuple[torch.Tensor, torch.Tensor]:
        arrays: list[NDArray[Any]] = []
        for value in values:
            array = _numbers(value)
            if (
                array is None
                or not array.ndim
                or (arrays and array.shape[1:] != arrays[0].shape[1:])
            ):
                raise TypeError(
                    f"Pad needs {name!r} as sequences of numbers that differ only in length, "
                    f"got {describe(value)}"
                )
            arrays.append(array)
        lengths = np.array([len(array) for array in arrays])
        width = self._length or -(-lengths.max() // self._multiple_of) * self._multiple_of
        if lengths.max() > width:
            raise ValueError(
                f"{name!r} has length {lengths.max()} in item {lengths.argmax()} of the batch, "
                f"over length={width}; filter such items, or cut them with Tokenizer(max_length=)"
            )
        padded = np.full((len(arrays), width, *arrays[0].shape[1:]), fill, _dtype(arrays, fill))
        starts = width - lengths if self._side == "left" else np.zeros_like(lengths)
        for row, array, start in zip(padded, arrays, starts.tolist(), strict=True):
            row[start : start + len(array)] = array
        places = np.arange(width) - starts[:, None]
        return _tensor(padded), _tensor((places >= 0) & (places < lengths[:, None]))


def _numbers(value: Any) -> NDArray[Any] | None:
    if hasattr(value, "detach"):
        value = value.numpy(force=True)
    elif isinstance(value, str | bytes | memoryview):
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # Lists of lists of different lengths.
        return None
    if type(value) in (list, tuple, float) and array.dtype.kind == "f":
        return array.astype(np.float32)
    return array if array.dtype.kind in "iubf" else None


def _overflows(array: NDArray[Any]) -> bool:
    """An unsigned hash may not fit int64, and would turn negative."""
    return array.dtype == np.uint64 and bool((array >> np.uint64(63)).any())


def _dtype(arrays: list[NDArray[Any]], fill: Any = 0) -> Any:
    # An empty list says nothing of its type.
    dtypes = {array.dtype for array in arrays if array.size}
    if floats := [dtype for dtype in dtypes if dtype.kind == "f"]:
        return np.result_type(*floats)
    if not float(fill).is_integer():
        return np.float32
    return bool if dtypes == {np.dtype(bool)} and fill in (0, 1) else np.int64


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    import torch  # Not at the top, since the workers of `tokenize` import this package.

    return torch.from_numpy(array)
