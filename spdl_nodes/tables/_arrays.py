"""Arrow's layouts as NumPy sees them: slices, nulls, dictionaries, lists and structs."""

from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spdl_nodes.engine.errors import describe
from spdl_nodes.engine.seeds import Ints
from spdl_nodes.io._arrow import Array, RecordBatch
from spdl_nodes.io._arrow_take import take_runs
from spdl_nodes.io._native_tables import fill_values

#: One name or several. "user.age" is the field `age` of the struct, or list of structs, `user`.
Columns: TypeAlias = str | Iterable[str]
Change: TypeAlias = Callable[[Array], Array]

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def names_of(columns: Columns) -> list[str]:
    names = (
        list(columns)
        if isinstance(columns, Iterable) and not isinstance(columns, str)
        else [columns]
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"expected a column's name or a list of names, got {describe(columns)}")
    return names


def is_list(array: Array) -> bool:
    return isinstance(array.type, _LISTS)


def plain(array: Array) -> Array:
    """Return the values that a dictionary, an extension type or an encoding stands for."""
    if isinstance(array, pa.DictionaryArray):
        return plain(array.dictionary_decode())
    if isinstance(array, pa.ExtensionArray):
        if (axes := getattr(array.type, "permutation", None)) and list(axes) != sorted(axes):
            raise TypeError("it holds tensors with permuted axes, which is not supported")
        return plain(array.storage)
    if isinstance(array, pa.RunEndEncodedArray):
        return plain(pc.run_end_decode(array))
    if isinstance(array, pa.MapArray):
        return array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
    return array


# Numbers.


@lru_cache(maxsize=64)
def _dtype_of(kind: Any) -> np.dtype[Any] | None:
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    if pa.types.is_integer(kind):
        return np.dtype(f"{'u' if pa.types.is_unsigned_integer(kind) else 'i'}{kind.byte_width}")
    return None


_type_of = lru_cache(maxsize=64)(pa.from_numpy_dtype)


def is_numeric(array: Array) -> bool:
    return _dtype_of(array.type) is not None


def numbers(array: Array, fill: Any = 0) -> NDArray[Any]:
    """Return the numbers, with `fill` for nulls. Without nulls it is a view of them."""
    if (dtype := _dtype_of(array.type)) is None:
        raise TypeError(f"it holds {array.type}, not numbers; put T.Cast or T.Hash before")
    if not len(array):
        return np.empty(0, dtype)
    valid, data = array.buffers()
    values = np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)
    if array.null_count:
        fill_values(values := values.copy(), valid, array.offset, np.array([fill], dtype))
    return values


def validity(array: Array) -> NDArray[np.bool_]:
    if not array.null_count or isinstance(array, pa.NullArray):
        return np.full(len(array), not array.null_count)
    first, skipped = divmod(array.offset, 8)
    bits = np.frombuffer(array.buffers()[0], np.uint8)[first:]
    return np.unpackbits(bits, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def with_nulls(values: NDArray[Any], like: Array) -> Array:
    """Return `values` as an Arrow array that is null where `like` is."""
    bitmap = like.buffers()[0] if like.null_count else None
    if bitmap is not None and like.offset:
        bitmap = pa.py_buffer(np.packbits(validity(like), bitorder="little"))
    kind = _type_of(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [bitmap, pa.py_buffer(values)], like.null_count)


# Lists.


def list_parts(array: Array) -> tuple[Ints, Array]:
    """Return offsets that start at 0, and the values. A null list counts as empty."""
    if not is_list(array):
        raise TypeError(f"it holds {array.type}, not lists")
    offsets = np.zeros(len(array) + 1, np.int64)
    if len(array):
        np.cumsum(numbers(pc.list_value_length(array)), out=offsets[1:])
    return offsets, array.flatten()


def lists_of(offsets: Ints, values: Array, like: Array) -> Array:
    """Put lists together again, null where `like` is."""
    mask = like.is_null() if like.null_count else None
    if isinstance(like.type, pa.LargeListType | pa.LargeListViewType):
        return pa.LargeListArray.from_arrays(offsets, values, mask=mask)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, mask=mask)


def in_lists(change: Change, array: Array) -> Array:
    """Change the values of one level of lists, and keep their lengths."""
    if not isinstance(array.type, pa.FixedSizeListType):
        offsets, values = list_parts(array)
        return lists_of(offsets, change(values), array)
    size, mask = array.type.list_size, array.is_null() if array.null_count else None
    values = array.values.slice(array.offset * size, len(array) * size)
    if mask is not None:  # What lies under a null list must not be taken for data.
        values = values.take(pa.array(np.arange(len(values)), mask=~validity(array).repeat(size)))
    return pa.FixedSizeListArray.from_arrays(change(values), size, mask=mask)


def first_n(offsets: Ints, values: Array, n: int) -> tuple[Ints, Array]:
    lengths = np.diff(offsets)
    if lengths.max(initial=0) <= n:
        return offsets, values
    return take_runs(values, offsets[:-1], np.minimum(lengths, n))


# Names.


def _split(name: str, known: Sequence[str]) -> tuple[int, str]:
    """Return which of `known` the name starts with, and the rest. A name may itself hold dots."""
    head = name
    while head not in known:
        if "." not in head:
            close = "".join(f"did you mean {c!r}? " for c in get_close_matches(name, known, 1))
            raise ValueError(f"there is no {name!r}; {close}there are {describe(list(known))}")
        head = head.rpartition(".")[0]
    return known.index(head), name[len(head) + 1 :]


def column(batch: RecordBatch, name: str) -> Array:
    if (place := batch.schema.get_field_index(name)) >= 0:
        return batch.column(place)
    place, rest = _split(name, batch.schema.names)
    return _field(rest, batch.column(place))


def _field(name: str, array: Array) -> Array:
    if not name:
        return array
    if is_list(array := plain(array)):
        return in_lists(lambda values: _field(name, values), array)
    place, rest = _split(name, _field_names(array, name))
    return _field(rest, pc.struct_field(array, [place]))


def _field_names(array: Array, wanted: str) -> list[str]:
    if not isinstance(array, pa.StructArray):
        raise TypeError(f"it holds {array.type}, which has no field {wanted!r}")
    return [field.name for field in array.type]


def change_member(arrays: list[Array], known: Sequence[str], name: str, change: Change) -> None:
    """Replace one of a batch's columns, or of a struct's fields, or something within it."""
    place, rest = _split(name, known)
    arrays[place] = _changed(rest, change, arrays[place])


def _changed(name: str, change: Change, array: Array) -> Array:
    if not name:
        return change(array)
    if is_list(array := plain(array)):
        return in_lists(lambda values: _changed(name, change, values), array)
    known, fields = _field_names(array, name), array.flatten()
    change_member(fields, known, name, change)
    return pa.StructArray.from_arrays(
        fields, known, mask=array.is_null() if array.null_count else None
    )


def naming(error: Exception, step: object, name: str) -> Exception:
    """Return `error` as a built-in one that names the step and the column."""
    kind = TypeError if isinstance(error, TypeError | NotImplementedError) else ValueError
    named = kind(f"{type(step).__name__} of the column {name!r}: {error}")
    return named.with_traceback(error.__traceback__)


#: What bad data or a wrong type raises.
REFUSALS = (TypeError, ValueError, OverflowError, NotImplementedError)
