"""The size of an item, for the operations that take a `length` or a `by`."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from spdl_nodes.engine.errors import describe


def measuring(name: str, how: Any) -> Callable[[Any], float]:
    """`how` is a function, or the name of a field that holds a number or a sequence."""
    if callable(how):
        return partial(_checked, name, how)
    if isinstance(how, str | int):
        return partial(_checked, name, partial(_size_of_field, how))
    raise TypeError(f"{name} must be a function or the name of a field, got {describe(how)}")


def _size_of_field(name: str | int, item: Any) -> Any:
    value = item[name]
    if isinstance(value, str):  # Its length would be wrong for a number from a CSV file.
        raise TypeError(
            f"the field {name!r} is text, not a number or a sequence of tokens; pass a function, "
            f"such as lambda item: len(item[{name!r}]) or lambda item: float(item[{name!r}])"
        )
    return len(value) if getattr(value, "ndim", hasattr(value, "__len__")) else value


def _checked(name: str, function: Callable[[Any], Any], item: Any) -> float:
    size = function(item)
    if type(size) is not int:
        if getattr(size, "ndim", None) == 0:
            size = size.item()
        if not isinstance(size, Real):
            raise TypeError(f"{name} must give a number for each item, got {describe(size)}")
        size = size if isinstance(size, int) else float(size)
    if not 0 <= size < math.inf:
        raise ValueError(f"{name} must give a finite number, 0 or more, got {size}")
    result: float = size
    return result
