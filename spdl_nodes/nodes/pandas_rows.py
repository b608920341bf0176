"""pandas objects as sources. Their `[i]` looks up a label, where a source needs a position."""

import sys
from typing import Any

from spdl_nodes.engine.errors import describe


class Series:
    def __init__(self, series: Any) -> None:
        self._values = series.array

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int) -> Any:
        return self._values[index]


class DataFrame:
    """Read by column, since `iloc` would turn a row's integers into floats."""

    def __init__(self, frame: Any) -> None:
        if repeated := list(frame.columns[frame.columns.duplicated()]):
            raise ValueError(
                f"the DataFrame has the columns {describe(repeated)} twice; rename or drop them"
            )
        self._columns = {name: column.array for name, column in frame.items()}
        self._length = len(frame)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[Any, Any]:
        return {name: values[index] for name, values in self._columns.items()}


def by_position(obj: Any) -> Any:
    """Wrap a pandas `Series` or `DataFrame`, and return anything else as it is."""
    pandas = sys.modules.get("pandas")
    if isinstance(obj, getattr(pandas, "Series", ())):
        return Series(obj)
    return DataFrame(obj) if isinstance(obj, getattr(pandas, "DataFrame", ())) else obj
