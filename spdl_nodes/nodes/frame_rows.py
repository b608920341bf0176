"""Data frames as sources. pandas' `[i]` looks up a label, and Polars' gives another frame."""

from collections.abc import Callable
from functools import partial
from typing import Any

from spdl_nodes.engine.errors import describe
from spdl_nodes.io._loaded import is_instance


class FrameRows:
    def __init__(self, row: Callable[[int], Any], length: int) -> None:
        self._row, self._length = row, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._row(index)


def by_position(obj: Any) -> Any:
    """Wrap a pandas `Series` or a data frame, and return anything else as it is."""
    if is_instance(obj, "polars", "DataFrame"):
        return FrameRows(partial(obj.row, named=True), len(obj))
    if is_instance(obj, "pandas", "Series"):
        return FrameRows(obj.array.__getitem__, len(obj))
    if not is_instance(obj, "pandas", "DataFrame"):
        return obj
    if repeated := list(obj.columns[obj.columns.duplicated()]):
        raise ValueError(
            f"the DataFrame has the columns {describe(repeated)} twice; rename or drop them"
        )
    # By column, since `iloc` would turn a row's integers into floats.
    return FrameRows(partial(_row, {name: each.array for name, each in obj.items()}), len(obj))


def _row(columns: dict[Any, Any], index: int) -> dict[Any, Any]:
    return {name: values[index] for name, values in columns.items()}
