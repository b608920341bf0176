"""Numba's arithmetic on whole numbers, for code that was written for it.

NumPy keeps `pixels + 60` in uint8, where it wraps. Numba takes a Python integer for an int64, does
arithmetic on single numbers in 64 bits, and narrows an array only at the end of its expression.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAY_OVERFLOW = {np.add, np.subtract, np.multiply, np.power, np.left_shift, np.negative}


class Promoting(np.ndarray[Any, np.dtype[Any]]):
    #: The values in 64 bits, if narrowing has changed any.
    _wide: NDArray[Any] | None = None

    def __getitem__(self, key: Any) -> Any:
        return _widened(super().__getitem__(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, int | np.integer) and self.dtype.kind in "iu":
            value = np.array(value).astype(self.dtype)  # It wraps, where NumPy would raise.
        super().__setitem__(key, value)

    def __pow__(self, exponent: Any, modulus: None = None) -> Any:
        return np.power(self, exponent)  # NumPy would make `** 2` a square, of the same type.

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.where:
            arguments = tuple(map(_typed, arguments))
        options = {name: plain(value) for name, value in options.items()}
        # Not `function` itself, which would come back here for any other kind of container.
        result = super().__array_function__(function, (np.ndarray,), plain(arguments), options)
        return promoting(_widened(result))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        out, given = options.get("out"), plain(inputs)
        options = {name: plain(value) for name, value in options.items()}
        is_whole = all(np.asarray(each).dtype.kind in "biu" for each in given)
        if method != "__call__" or ufunc.__name__ == "clip" or options.keys() - {"out"}:
            result = getattr(ufunc, method)(*given, **options)
        else:
            operands = _in_expression(inputs)
            if is_whole:
                result = _on_whole_numbers(ufunc, given, operands, options.get("out"))
            else:
                result = ufunc(*(given if operands is None else operands), **options)
        if out is not None and len(out) == 1:
            return out[0]
        return promoting(_widened(result))


def _in_expression(inputs: tuple[Any, ...]) -> list[Any] | None:
    """Return the inputs before they were narrowed, or None if that makes no difference."""
    if all(getattr(each, "_wide", None) is None for each in inputs):
        return None
    # What has been given a name is no longer part of an expression.
    frame = sys._getframe()
    while frame.f_globals is globals() and frame.f_back is not None:
        frame = frame.f_back
    named = set(map(id, frame.f_locals.values()))
    return [
        plain(each) if getattr(each, "_wide", None) is None or id(each) in named else each._wide
        for each in inputs
    ]


def _on_whole_numbers(ufunc: np.ufunc, given: Any, operands: Any, out: Any) -> Any:
    typed = [np.asarray(_typed(each)) for each in given]
    empty = ufunc(*(np.empty(0, each.dtype) for each in typed))
    if ufunc.nout > 1:
        return ufunc(*typed, **({"out": out} if out else {}))
    dtype = np.dtype(np.float32) if empty.dtype == np.float16 else empty.dtype  # As of np.sqrt.
    if operands is not None or (ufunc in _MAY_OVERFLOW and dtype.kind in "iu"):
        operands = typed if operands is None else list(map(np.asarray, operands))
        wide = np.uint64 if all(each.dtype.kind == "u" for each in operands) else np.int64
        exact = ufunc(*(each.astype(wide, copy=False) for each in operands))
    else:
        exact = ufunc(*typed, dtype=dtype) if dtype != empty.dtype else ufunc(*typed)
    if out is not None:
        return np.copyto(out[0], exact, casting="unsafe")
    result = promoting(exact.astype(dtype, copy=False))
    if (
        exact.ndim
        and exact.dtype != dtype
        and dtype.kind in "iu"
        and (exact != plain(result)).any()
    ):
        result._wide = exact
    return result


def _typed(value: Any) -> Any:
    return np.array(value) if type(value) is int else value


def _widened(value: Any) -> Any:
    return np.int64(value) if isinstance(value, np.integer) and value.itemsize < 8 else value


def promoting(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(promoting, value))
    return value.view(Promoting) if type(value) is np.ndarray else value


def plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    return value.view(np.ndarray) if isinstance(value, Promoting) else value


def giving_promoting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: promoting(function(*arguments, **options))
