"""From columns to tensors, without a copy where Arrow's layout is torch's."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.io._arrow import Array, RecordBatch, as_batch
from spdl_nodes.tables import _arrays
from spdl_nodes.tables._arrays import Columns

# A matrix is filled in bands that stay in the CPU's cache while each column is written.
_BAND_ROWS = 2048


class _Output:
    """A function from a batch to what some of its columns become."""

    def __init__(self, columns: Columns, dtype: torch.dtype | str | None, fill: Any) -> None:
        self._columns, self._is_one = _arrays.names_of(columns), isinstance(columns, str)
        self._dtype: Any = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        if not isinstance(self._dtype, torch.dtype | None):
            raise TypeError(f"dtype must be a torch.dtype, got {describe(dtype)}")
        self._fill = fill

    def __call__(self, batch: RecordBatch) -> Any:
        batch, parts = as_batch(batch), []
        for name in self._columns:
            try:
                parts.append(self._part(_arrays.column(batch, name)))
            except _arrays.REFUSALS as error:
                raise _arrays.naming(error, self, name) from None
        return self._whole(parts)

    def _part(self, array: Array) -> Any:
        raise NotImplementedError

    def _whole(self, parts: list[Any]) -> Any:
        raise NotImplementedError

    def _numbers(self, array: Array) -> NDArray[Any]:
        """Return the values in the type to give, with an axis for each level of lists."""
        shape = array.type.shape if isinstance(array, pa.FixedShapeTensorArray) else None
        array = _arrays.plain(array)
        if _arrays.is_list(array):
            values = self._rectangle(array)
            return values if shape is None else values.reshape(len(array), *shape)
        if array.null_count and self._fill is None:
            raise ValueError(
                f"{array.null_count} of its values are null; put T.FillNull before, or use "
                "T.Dense, T.Padded or T.Jagged with fill="
            )
        values = _converted(_stored(array), self._dtype)
        if array.null_count:
            values = np.where(_arrays.validity(array), values, _scalar(self._fill, values.dtype))
        return values

    def _rectangle(self, array: Array) -> NDArray[Any]:
        offsets, members = _arrays.list_parts(array)
        valid, lengths = _arrays.validity(array), np.diff(offsets)
        size = getattr(array.type, "list_size", lengths.max(initial=0))
        if (lengths[valid] != size).any():
            raise ValueError(
                f"its lists have from {lengths[valid].min()} to {size} members; use T.Padded or "
                "T.Jagged"
            )
        values = self._numbers(members)
        if not array.null_count:
            return values.reshape(len(array), size, *values.shape[1:])
        if self._fill is None:
            raise ValueError(f"{array.null_count} of its lists are null; use T.Dense with fill=")
        fill = _scalar(self._fill, values.dtype)
        filled = np.full((len(array), size, *values.shape[1:]), fill, values.dtype)
        filled[valid] = values.reshape(len(array) - array.null_count, *filled.shape[1:])
        return filled

    def _shared_type(self, parts: list[NDArray[Any]]) -> Any:
        dtypes = {part.dtype: name for part, name in zip(parts, self._columns, strict=True)}
        shared = np.result_type(*dtypes)
        if shared.kind == "f" and any(dtype.kind in "iu" for dtype in dtypes):
            kinds = ", ".join(f"{name!r} is {dtype}" for dtype, name in dtypes.items())
            raise TypeError(
                f"{type(self).__name__} cannot join columns of which {kinds}, without rounding; "
                "say that it may, as with T.Dense(columns, torch.float32)"
            )
        return shared

    def _tensor(self, values: NDArray[Any]) -> torch.Tensor:
        # A write to a read-only mapping would end the process, and one to `bytes` corrupt them.
        is_safe = values.flags.writeable and values.flags.aligned
        tensor = torch.from_numpy(values if is_safe else values.copy())
        return tensor if self._dtype is None else tensor.to(self._dtype)


class Dense(_Output):
    """One column as `(rows,)`, or a list of them as `(rows, columns)`.

    Lists of one length add an axis, or among several columns as many columns. `fill` stands for
    nulls, which are otherwise an error. Only a floating `dtype` may round.

    >>> Dense(["a", "b"], fill=0)(pa.record_batch({"a": [1, 2], "b": [None, 4]}))
    tensor([[1, 0],
            [2, 4]])
    """

    def __init__(
        self, columns: Columns, dtype: torch.dtype | str | None = None, *, fill: Any = None
    ) -> None:
        super().__init__(columns, dtype, fill)

    def _part(self, array: Array) -> NDArray[Any]:
        return self._numbers(array)

    def _whole(self, parts: list[Any]) -> torch.Tensor:
        if self._is_one:
            return self._tensor(parts[0])
        columns = [part[:, None] if part.ndim == 1 else _flat(part) for part in parts]
        shape = len(parts[0]), sum(part.shape[1] for part in columns)
        matrix = np.empty(shape, self._shared_type(parts))
        for start in range(0, len(matrix), _BAND_ROWS):
            band = slice(start, start + _BAND_ROWS)
            np.concatenate([part[band] for part in columns], 1, out=matrix[band])
        return self._tensor(matrix)


def _flat(values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(len(values), np.prod(values.shape[1:]))


class Valid(Dense):
    """A bool mask that is False for nulls: `(rows,)`, or `(rows, columns)` for a list of names.

    >>> Valid("a")(pa.record_batch({"a": [1, None]}))
    tensor([ True, False])
    """

    def __init__(self, columns: Columns) -> None:
        super().__init__(columns)

    def _part(self, array: Array) -> NDArray[Any]:
        return _arrays.validity(_arrays.plain(array))


class Padded(_Output):
    """Lists as "values" `(rows, length)`, with a "mask" that is False for padding, and "lengths".

    `length` is by default the longest in the batch; longer lists are cut. A null list is empty.

    >>> Padded("a", pad=-1)(pa.record_batch({"a": [[1, 2], [3]]}))["values"]
    tensor([[ 1,  2],
            [ 3, -1]])
    """

    def __init__(
        self,
        column: str,
        length: int | None = None,
        dtype: torch.dtype | str | None = None,
        *,
        pad: Any = 0,
        fill: Any = None,
    ) -> None:
        if not isinstance(column, str):
            raise TypeError(f"Padded takes one column's name, got {describe(column)}")
        super().__init__(column, dtype, fill)
        self._length, self._pad = None if length is None else whole_number("length", length), pad

    def _part(self, array: Array) -> dict[str, torch.Tensor]:
        offsets, members = _arrays.list_parts(_arrays.plain(array))
        if self._length is not None:
            offsets, members = _arrays.first_n(offsets, members, self._length)
        lengths, values = np.diff(offsets), self._numbers(members)
        width = lengths.max(initial=0) if self._length is None else self._length
        mask = np.arange(width) < lengths[:, None]
        padded = np.full((*mask.shape, *values.shape[1:]), _scalar(self._pad, values.dtype))
        padded[mask] = values
        others = {"mask": torch.from_numpy(mask), "lengths": torch.from_numpy(lengths)}
        return {"values": self._tensor(padded), **others}

    def _whole(self, parts: list[Any]) -> Any:
        return parts[0]


class Jagged(_Output):
    """Lists as "values", end to end, and int64 "offsets": row `i` is from `offsets[i]` to the next.

    Several columns follow one another, each with all its rows, as in TorchRec. A null is an empty
    list, and a column without lists counts as lists of one.

    >>> Jagged("a")(pa.record_batch({"a": [[1, 2], None, [3]]}))
    {'values': tensor([1, 2, 3]), 'offsets': tensor([0, 2, 2, 3])}
    """

    def __init__(
        self, columns: Columns, dtype: torch.dtype | str | None = None, *, fill: Any = None
    ) -> None:
        super().__init__(columns, dtype, fill)

    def _part(self, array: Array) -> tuple[NDArray[Any], NDArray[Any]]:
        if _arrays.is_list(array := _arrays.plain(array)):
            offsets, members = _arrays.list_parts(array)
            return offsets, self._numbers(members)
        offsets = np.zeros(len(array) + 1, np.int64)
        np.cumsum(_arrays.validity(array), out=offsets[1:])
        return offsets, self._numbers(array.drop_null())

    def _whole(self, parts: list[Any]) -> dict[str, torch.Tensor]:
        offsets, values = parts[0]
        if len(parts) > 1:
            pieces = [values for _, values in parts]
            starts = np.cumsum([0, *map(len, pieces[:-1])])
            ends = (own[1:] + start for (own, _), start in zip(parts, starts, strict=True))
            offsets = np.concatenate([offsets[:1], *ends])
            values = np.concatenate(pieces, dtype=self._shared_type(pieces))
        return {"values": self._tensor(values), "offsets": torch.from_numpy(offsets)}


class ToTensors(_Output):
    """Turn a batch into a dict. Each keyword gives an entry; without any, each column does.

    A column's name gives its natural form: a tensor for numbers and for lists of a fixed size,
    "values" and "offsets" for other lists, a dict for a struct, and a list for text or bytes.
    A list of names is a `Dense`. Anything else is a function of the batch, such as `Padded`.

    >>> ToTensors(x=["a", "b"], y="c")(pa.record_batch({"a": [1], "b": [2], "c": [0.5]}))
    {'x': tensor([[1, 2]]), 'y': tensor([0.5000], dtype=torch.float64)}
    """

    def __init__(self, /, **outputs: Any) -> None:
        self._dtype = self._fill = None
        self._outputs = {
            key: given if isinstance(given, str) or callable(given) else Dense(given)
            for key, given in outputs.items()
        }

    def __call__(self, batch: RecordBatch) -> dict[str, Any]:
        batch = as_batch(batch)
        outputs = self._outputs or {name: name for name in batch.schema.names}
        return {
            key: self._named(batch, given) if isinstance(given, str) else given(batch)
            for key, given in outputs.items()
        }

    def _named(self, batch: RecordBatch, name: str) -> Any:
        try:
            return self._part(_arrays.column(batch, name))
        except _arrays.REFUSALS as error:
            raise _arrays.naming(error, self, name) from None

    def _part(self, array: Array) -> Any:
        values = _arrays.plain(array)
        if isinstance(values, pa.StructArray):
            names = [field.name for field in values.type]
            return dict(zip(names, map(self._part, values.flatten()), strict=True))
        if _is_rectangular(values.type):
            return self._tensor(self._numbers(array))
        if not _arrays.is_list(values):
            return values.to_pylist()
        offsets, members = _arrays.list_parts(values)
        return {"values": self._part(members), "offsets": torch.from_numpy(offsets)}


def _is_rectangular(kind: Any) -> bool:
    if isinstance(kind, pa.FixedSizeListType):
        return _is_rectangular(kind.value_type)
    return bool(pa.types.is_primitive(kind) or pa.types.is_decimal(kind))


def _stored(array: Array) -> NDArray[Any]:
    """Return the values as NumPy's nearest type. Times are counts of their own unit."""
    kind = array.type
    if _arrays.is_numeric(array):
        return _arrays.numbers(array)
    if kind == pa.bool_():
        return _arrays.numbers(array.cast(pa.uint8())).view(bool)
    if kind == pa.null():
        return np.zeros(len(array), np.int64)
    if pa.types.is_temporal(kind) and kind.bit_width <= 64:
        return _arrays.numbers(array.view(pa.int64() if kind.bit_width == 64 else pa.int32()))
    return _arrays.numbers(array)


def _converted(values: NDArray[Any], dtype: torch.dtype | None) -> NDArray[Any]:
    if dtype is None:
        return values
    # NumPy has no bfloat16 or float8, so torch makes those from float32.
    wanted = np.dtype(getattr(np, str(dtype).removeprefix("torch."), np.float32))
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(wanted, copy=False)
    if not np.can_cast(values.dtype, wanted):
        if wanted.kind == "f":
            is_lost = np.isinf(converted)
            is_lost = is_lost & ~np.isinf(values) if is_lost.any() else is_lost
        else:
            is_lost = converted != values
        if is_lost.any():
            raise ValueError(f"it holds {values[is_lost][0]}, which does not fit {dtype}")
    return converted


def _scalar(value: Any, dtype: Any) -> Any:
    try:
        scalar = dtype.type(value)
        if dtype.kind == "f" or scalar == value:
            return scalar
    except (OverflowError, ValueError):
        pass
    raise ValueError(f"{value!r} does not fit its type, {dtype}; choose another with dtype=")
