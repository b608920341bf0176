"""NumPy's NPY and NPZ files, as views."""

import ast
import struct
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, descr_to_dtype
from numpy.typing import NDArray

from spdl_nodes.io import _native_formats as native
from spdl_nodes.io._buffers import as_bytes
from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._zip import END, START, decode_names, read_directory, unpack_member

_ENTRY = struct.Struct("7q")


def _check_type(descr: Any, shape: Any = ()) -> None:
    """Let through only what NumPy writes: it divides by zero, and crashes, on "M8[s/0]"."""
    if not all(isinstance(n, int) for n in (shape if isinstance(shape, tuple | list) else [shape])):
        raise ValueError("a shape must hold integers")
    if isinstance(descr, tuple):
        _check_type(*descr)
    elif isinstance(descr, list):
        for _name, *field in descr:
            _check_type(*field)
    elif "/" in descr:
        raise ValueError("a time unit cannot be a fraction")


def _parse_dtype(descr: str) -> np.dtype[Any]:
    try:
        _check_type(literal := ast.literal_eval(descr))
        dtype: np.dtype[Any] = descr_to_dtype(literal)
        if dtype.shape:
            raise ValueError("only a field can have a shape")
    except (ValueError, TypeError, SyntaxError, IndexError, OverflowError) as error:
        raise FormatError(
            f"The NPY header's dtype {descr[:200]!r} is unknown to NumPy ({error}); "
            "save the array with a built-in dtype"
        ) from None
    if dtype.hasobject:
        raise FormatError(
            "The NPY array holds pickled Python objects, which can run code and are never "
            "loaded; save it with a numeric, string or structured dtype"
        )
    return dtype


_plain_dtype = lru_cache(maxsize=256)(_parse_dtype)


def load_npy(buf: Any) -> NDArray[Any]:
    """Return the array of an NPY file as a view, which is read-only if `buf` is.

    Arrays of Python objects are refused.

    >>> import io, numpy as np
    >>> np.save(file := io.BytesIO(), np.eye(2))
    >>> sn.io.load_npy(file.getvalue()).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    view = as_bytes(buf)
    descr, fortran_order, shape, count, offset = native.npy_header(view)
    # A structured dtype can be changed in place, so arrays must not share one.
    dtype = _plain_dtype(descr) if descr[0] == "'" and "," not in descr else _parse_dtype(descr)
    size = count * dtype.itemsize
    if size > len(view) - offset:
        raise FormatError(
            f"The NPY file is cut off at offset {len(view)}, with {len(view) - offset} of its "
            f"{size} bytes of data; fetch or write the file again"
        )
    try:
        if not size:
            return np.ndarray(shape, dtype, b"", order="F" if fortran_order else "C")
        # Unlike ndarray(buffer=), frombuffer stops the buffer from being resized or closed.
        flat = np.frombuffer(view, dtype, count, offset)
        return flat.reshape(shape[::-1]).T if fortran_order else flat.reshape(shape)
    except (ValueError, TypeError) as error:
        raise FormatError(
            f"The NPY header's shape {shape} and dtype {dtype} make no array ({error}); "
            "fetch or write the file again"
        ) from None


class NpzArrays(Mapping[str, Any]):
    """The arrays of an NPZ file, each read when it is asked for."""

    def __init__(self, view: memoryview, verify: bool, max_bytes: int | None) -> None:
        names, offsets, entries = read_directory(view)
        self._entries = dict(
            zip(decode_names(names, offsets), _ENTRY.iter_unpack(entries), strict=True)
        )
        self._names = {name.removesuffix(".npy"): name for name in self._entries}
        self._view, self._verify, self._max_bytes = view, verify, max_bytes

    @property
    def files(self) -> list[str]:
        """The keys, under the name that `np.load` gives them."""
        return list(self._names)

    def __getitem__(self, key: str) -> Any:
        name = self._names.get(key, key)
        entry = self._entries[name]
        member = self._view[entry[START] : entry[END]]
        data = unpack_member(member, entry, name, self._verify, self._max_bytes)
        if not name.endswith(".npy") and data[: len(MAGIC_PREFIX)] != MAGIC_PREFIX:
            return bytes(data)  # As np.load does.
        try:
            return load_npy(data)
        except FormatError as error:
            raise FormatError(f"In the NPZ member {name!r}: {error}") from None

    def __contains__(self, key: object) -> bool:
        return key in self._names or key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._view.tobytes(), self._verify, self._max_bytes)

    def __repr__(self) -> str:
        return f"NpzArrays({self.files})"


def _restore(data: bytes, verify: bool, max_bytes: int | None) -> NpzArrays:
    return NpzArrays(memoryview(data), verify, max_bytes)


def load_npz(buf: Any, *, verify: bool = False, max_bytes: int | None = None) -> NpzArrays:
    """Return a lazy mapping of an NPZ file's arrays.

    Those of `np.savez` are views of `buf`. Those of `np.savez_compressed` are inflated and
    checked each time that they are asked for, and are read-only.

    >>> import io, numpy as np
    >>> np.savez(file := io.BytesIO(), ids=[1, 2])
    >>> sn.io.load_npz(file.getvalue())["ids"]
    array([1, 2])

    Args:
        verify: Also check uncompressed arrays against their checksums, which reads all of them.
        max_bytes: The most that one array may inflate to. By default 1 GiB, or 100 times its
            compressed size.
    """
    return NpzArrays(as_bytes(buf), verify, max_bytes)
