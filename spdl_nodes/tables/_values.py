"""Steps that change the values of some columns, also inside lists and structs."""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.io._arrow import Array, RecordBatch, as_batch
from spdl_nodes.io._native_tables import hash_values
from spdl_nodes.tables import _arrays
from spdl_nodes.tables._arrays import Columns, numbers, with_nulls

_OFFSET_BYTES = {pa.string(): 4, pa.binary(): 4, pa.large_string(): 8, pa.large_binary(): 8}


class _OnColumns:
    """Replaces each of `columns` by `_change` of it. Nulls stay null."""

    def __init__(self, columns: Columns) -> None:
        self._columns = list(dict.fromkeys(_arrays.names_of(columns)))

    def __call__(self, batch: RecordBatch) -> RecordBatch:
        batch = as_batch(batch)
        arrays, known = batch.columns, batch.schema.names
        for name in self._columns:
            try:
                _arrays.change_member(arrays, known, name, self._change)
            except _arrays.REFUSALS as error:
                raise _arrays.naming(error, self, name) from None
        return pa.RecordBatch.from_arrays(arrays, known)

    def _change(self, array: Array) -> Array:
        array = _arrays.plain(array)
        if _arrays.is_list(array):
            return _arrays.in_lists(self._change, array)
        return self._values(array)

    def _values(self, array: Array) -> Array:
        raise NotImplementedError


class FillNull(_OnColumns):
    """Put `value` in place of nulls, and with `nan=True` of NaNs too.

    In a column of lists it fills their members; `value=[]` fills the null lists instead.

    >>> FillNull("x", 0)(pa.record_batch({"x": [1, None]})).to_pydict()
    {'x': [1, 0]}
    """

    def __init__(self, columns: Columns, value: Any, *, nan: bool = False) -> None:
        super().__init__(columns)
        if value is None:
            raise ValueError("FillNull needs a value other than None")
        self._value, self._nan = value, nan
        self._scalars: dict[Any, Any] = {}

    def _change(self, array: Array) -> Array:
        if isinstance(self._value, list | tuple):
            return self._values(_arrays.plain(array))
        return super()._change(array)

    def _values(self, array: Array) -> Array:
        if isinstance(array, pa.NullArray):
            return pa.repeat(self._value, len(array))
        if (scalar := self._scalars.get(array.type)) is None:
            if (
                pa.types.is_integer(array.type)
                and isinstance(self._value, float)
                and self._value % 1
            ):
                raise ValueError(f"{self._value} does not fit {array.type}; put T.Cast before")
            scalar = self._scalars[array.type] = pa.scalar(self._value, array.type)
        if self._nan and pa.types.is_floating(array.type):
            return pc.if_else(array.is_null(nan_is_null=True), scalar, array)
        if not array.null_count:
            return array
        if not _arrays.is_numeric(array):
            return pc.coalesce(array, scalar)
        filled = pa.py_buffer(numbers(array, self._value))
        return pa.Array.from_buffers(array.type, len(array), [None, filled], 0)


class Cast(_OnColumns):
    """Convert to an Arrow type, or one named like "float32". Only a cast to floats may round.

    >>> Cast("x", "int8")(pa.record_batch({"x": ["7"]})).to_pydict()
    {'x': [7]}
    """

    def __init__(self, columns: Columns, to: Any) -> None:
        super().__init__(columns)
        self._type = pa.field("", to).type

    def _change(self, array: Array) -> Array:
        return array.cast(self._type) if pa.types.is_nested(self._type) else super()._change(array)

    def _values(self, array: Array) -> Array:
        return array.cast(self._type, safe=not pa.types.is_floating(self._type))


class Log(_OnColumns):
    """Give the natural logarithm of `x + offset`, as float32 unless the column is float64.

    A sum of 0 or less is an error, rather than an infinity or a NaN in the model.

    >>> Log("x", offset=1)(pa.record_batch({"x": [0, None]})).to_pydict()
    {'x': [0.0, None]}
    """

    def __init__(self, columns: Columns, offset: float = 0) -> None:
        super().__init__(columns)
        self._offset = float(offset)

    def _values(self, array: Array) -> Array:
        values = numbers(array)
        dtype = np.float64 if values.dtype == np.float64 else np.float32
        sums = np.add(values, self._offset, dtype=np.float64)
        if array.null_count:
            sums[~_arrays.validity(array)] = 1
        if (is_low := sums <= 0).any():
            raise ValueError(
                f"it holds {values[is_low][0]}, which with offset={self._offset:g} has no "
                "logarithm; raise offset=, or put T.Clip before"
            )
        if values.dtype.kind != "f" and self._offset.is_integer():
            return with_nulls(np.log(sums, dtype=dtype), array)
        logs = np.log1p(values, dtype=np.float64) if self._offset == 1 else np.log(sums)
        return with_nulls(logs.astype(dtype, copy=False), array)


class Clip(_OnColumns):
    """Keep numbers between `min` and `max`, in their own type. NaN stays NaN.

    >>> Clip("x", min=0)(pa.record_batch({"x": [-2, 3]})).to_pydict()
    {'x': [0, 3]}
    """

    def __init__(
        self, columns: Columns, min: float | None = None, max: float | None = None
    ) -> None:
        super().__init__(columns)
        self._bounds = -math.inf if min is None else min, math.inf if max is None else max
        if (min is None and max is None) or not self._bounds[0] <= self._bounds[1]:
            raise ValueError(f"Clip needs a min or a max, in that order, got {min} and {max}")

    def _values(self, array: Array) -> Array:
        values, (low, high) = numbers(array), self._bounds
        if values.dtype.kind != "f":
            limits = np.iinfo(values.dtype)
            low, high = max(low, limits.min), min(high, limits.max)
            if low % 1 or high % 1 or low > high:
                raise ValueError(
                    f"the bounds {self._bounds} do not fit {array.type}; put T.Cast before"
                )
        return with_nulls(values.clip(values.dtype.type(low), values.dtype.type(high)), array)


class Bucketize(_OnColumns):
    """Give each number's bucket as int64, as `torch.bucketize` does. NaN becomes null.

    That is the count of `boundaries` below it, or with `right=True` of those not above it.

    >>> Bucketize("x", [10, 20])(pa.record_batch({"x": [10, 11, 99]})).to_pydict()
    {'x': [0, 1, 2]}
    """

    def __init__(
        self, columns: Columns, boundaries: Sequence[float], *, right: bool = False
    ) -> None:
        super().__init__(columns)
        given = boundaries.tolist() if hasattr(boundaries, "tolist") else list(boundaries)
        are_numbers = all(isinstance(each, Real) and each == each for each in given)
        if not (given and are_numbers and all(low <= high for low, high in pairwise(given))):
            raise ValueError(f"boundaries must be numbers in rising order, got {describe(given)}")
        self._boundaries, self._right = given, right
        self._typed: dict[Any, tuple[int, Any]] = {}

    def _in_type(self, dtype: Any) -> tuple[int, Any]:
        """Return how many boundaries are below all of a type, and those that it can hold."""
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                return 0, np.array(self._boundaries, dtype)
        # Whole numbers are compared as such: as floats, large ones would be rounded.
        whole, limits = math.ceil if self._right else math.floor, np.iinfo(dtype)
        edges = [each if math.isinf(each) else whole(each) for each in self._boundaries]
        inside = [edge for edge in edges if limits.min <= edge <= limits.max]
        return sum(edge < limits.min for edge in edges), np.array(inside, dtype)

    def _values(self, array: Array) -> Array:
        values = numbers(array)
        if values.dtype not in self._typed:
            self._typed[values.dtype] = self._in_type(values.dtype)
        below, edges = self._typed[values.dtype]
        buckets = edges.searchsorted(values, "right" if self._right else "left") + below
        if values.dtype.kind == "f" and (is_nan := np.isnan(values)).any():
            return pa.array(buckets, mask=is_nan | ~_arrays.validity(array))
        return with_nulls(buckets, array)


class Hash(_OnColumns):
    """Give each id a number below `buckets`, as int64. No release or machine will give another.

    It is XXH64 with `seed`, modulo `buckets`: of text in UTF-8, of bytes, and of a whole number of
    any width as 8 bytes in little-endian order.

    >>> Hash("x", 1000)(pa.record_batch({"x": ["a", None]})).to_pydict()
    {'x': [955, None]}
    """

    def __init__(self, columns: Columns, buckets: int = 2**63, *, seed: int = 0) -> None:
        super().__init__(columns)
        self._buckets, self._seed = whole_number("buckets", buckets, 1), whole_number("seed", seed)
        if self._buckets > 2**63 or self._seed >= 2**64:
            raise ValueError(
                f"buckets may be 2**63 and seed 2**64 - 1 at most, got {buckets}, {seed}"
            )

    def _change(self, array: Array) -> Array:
        if isinstance(array, pa.DictionaryArray) and len(array.dictionary) < len(array):
            return self._change(array.dictionary).take(array.indices)
        return super()._change(array)

    def _values(self, array: Array) -> Array:
        kind, out = array.type, np.empty(len(array), np.int64)
        data: Any
        offsets: Any = b""
        if pa.types.is_integer(kind):
            data = numbers(array).astype(np.int64, copy=False)
        elif (width := _OFFSET_BYTES.get(kind)) is not None:
            _, offsets, data = array.buffers()
            offsets = (
                offsets.slice(array.offset * width, (len(array) + 1) * width) if len(out) else b""
            )
        elif kind in (
            pa.string_view(),
            pa.binary_view(),
            pa.null(),
        ) or pa.types.is_fixed_size_binary(kind):
            return self._values(array.cast(pa.large_binary()))
        else:
            raise TypeError(f"it holds {kind}, not whole numbers, text or bytes; put T.Cast before")
        if len(out):
            hash_values(b"" if data is None else data, offsets, self._seed, self._buckets, out)
        return with_nulls(out, array)


class FirstN(_OnColumns):
    """Cut each list to its first `n` members.

    >>> FirstN("x", 2)(pa.record_batch({"x": [[1, 2, 3], [4]]})).to_pydict()
    {'x': [[1, 2], [4]]}
    """

    def __init__(self, columns: Columns, n: int) -> None:
        super().__init__(columns)
        self._n = whole_number("n", n)

    def _change(self, array: Array) -> Array:
        array = _arrays.plain(array)
        if isinstance(array.type, pa.FixedSizeListType):
            return pc.list_slice(array, 0, min(self._n, array.type.list_size))
        return _arrays.lists_of(*_arrays.first_n(*_arrays.list_parts(array), self._n), array)
