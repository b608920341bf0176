"""Steps on a whole batch: its columns, its rows, and functions of other dataframe libraries."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.io._arrow import Array, RecordBatch, as_batch, evaluate
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.rebatch import Rebatch
from spdl_nodes.tables import _arrays
from spdl_nodes.tables._arrays import Columns


class Compose:
    """Apply `steps` one after another, in one stage. Any function of a batch may be among them.

    >>> steps = Compose(Filter(pc.field("a") > 1), Drop("a"))
    >>> steps(pa.record_batch({"a": [1, 2], "b": [3, 4]})).to_pydict()
    {'b': [4]}
    """

    def __init__(self, *steps: Any) -> None:
        self._steps = steps[0] if len(steps) == 1 and isinstance(steps[0], list | tuple) else steps
        if others := [step for step in self._steps if not callable(step)]:
            raise TypeError(f"Compose takes functions of a batch, got {describe(others[0])}")

    def __call__(self, batch: RecordBatch) -> Any:
        for step in self._steps:
            batch = step(batch)
        return batch


class _Computed:
    """Columns by name, each from a column's name, an expression or a function of the batch."""

    def __init__(self, recipes: Mapping[str, Any]) -> None:
        for name, recipe in recipes.items():
            if not (isinstance(recipe, str | pc.Expression) or callable(recipe)):
                raise TypeError(
                    f"{type(self).__name__} takes a column's name, a pyarrow.compute expression or "
                    f"a function of the batch for {name!r}, got {describe(recipe)}"
                )
        self._recipes = dict(recipes)
        self._expressions = {n: r for n, r in recipes.items() if isinstance(r, pc.Expression)}

    def _columns(self, batch: RecordBatch) -> dict[str, Array]:
        try:
            evaluated = evaluate(batch, self._expressions) if self._expressions else None
        except _arrays.REFUSALS as error:
            cause = ValueError(
                f"{str(error).splitlines()[0]}; there are {describe(batch.schema.names)}"
            )
            raise _arrays.naming(cause, self, ", ".join(self._expressions)) from None
        return {
            name: evaluated[name] if name in self._expressions else self._column(batch, name)  # type: ignore[index]
            for name in self._recipes
        }

    def _column(self, batch: RecordBatch, name: str) -> Array:
        recipe = self._recipes[name]
        made = None if isinstance(recipe, str) else recipe(batch)
        try:
            if isinstance(recipe, str):
                return _arrays.column(batch, recipe)
            array = made if isinstance(made, pa.Array | pa.ChunkedArray) else pa.array(made)
            if len(array) != len(batch):
                raise ValueError(f"the function gave {len(array)} values for {len(batch)} rows")
        except _arrays.REFUSALS as error:
            raise _arrays.naming(error, self, name) from None
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


class Select(_Computed):
    """Keep only these columns. A keyword renames a column, or computes one as in `Derive`.

    >>> Select("a", twice=pc.field("b") * 2)(pa.record_batch({"a": [1], "b": [2]})).to_pydict()
    {'a': [1], 'twice': [4]}
    """

    def __init__(self, /, *columns: Columns, **computed: Any) -> None:
        kept = {name: name for each in columns for name in _arrays.names_of(each)}
        if not (kept or computed):
            raise ValueError("Select needs at least one column")
        super().__init__({**kept, **computed})

    def __call__(self, batch: RecordBatch) -> RecordBatch:
        return pa.record_batch(self._columns(as_batch(batch)))


class Derive(_Computed):
    """Add or replace columns, by `pyarrow.compute` expressions or by functions of the batch.

    All of them see the batch as it came, so a column that needs another takes a second `Derive`.

    >>> Derive(b=pc.field("a") + 1)(pa.record_batch({"a": [1]})).to_pydict()
    {'a': [1], 'b': [2]}
    """

    def __init__(self, /, **computed: Any) -> None:
        super().__init__(computed)

    def __call__(self, batch: RecordBatch) -> RecordBatch:
        batch = as_batch(batch)
        kept = dict(zip(batch.schema.names, batch.columns, strict=True))
        return pa.record_batch({**kept, **self._columns(batch)})


class Filter(_Computed):
    """Keep the rows for which `condition` is true, and not null. `rebatch` evens the sizes out.

    >>> Filter(pc.field("a") > 1)(pa.record_batch({"a": [1, 2, None]})).to_pydict()
    {'a': [2]}
    """

    def __init__(self, condition: Any) -> None:
        super().__init__({"condition": condition})

    def __call__(self, batch: RecordBatch) -> RecordBatch:
        batch = as_batch(batch)
        kept = self._columns(batch)["condition"]
        if kept.type != pa.bool_() and len(batch):
            raise TypeError(f"Filter needs a condition that is true or false, got {kept.type}")
        return batch.filter(kept) if len(batch) else batch


class Drop:
    """Leave these columns out.

    >>> Drop("b")(pa.record_batch({"a": [1], "b": [2]})).to_pydict()
    {'a': [1]}
    """

    def __init__(self, *columns: Columns) -> None:
        self._columns = [name for each in columns for name in _arrays.names_of(each)]

    def __call__(self, batch: RecordBatch) -> RecordBatch:
        batch = as_batch(batch)
        known = batch.schema.names
        if missing := [name for name in self._columns if name not in known]:
            raise ValueError(f"Drop finds no column {missing[0]!r}; there are {describe(known)}")
        return batch.drop_columns(self._columns)


class Pandas:
    """Apply a function from one pandas `DataFrame` to another. A named index becomes columns.

    Whole numbers with nulls arrive as pandas' nullable integers: as floats, large ids would change.
    """

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self._function = fn

    def __call__(self, batch: RecordBatch) -> RecordBatch:
        pandas, batch = import_module("pandas"), as_batch(batch)
        frame = batch.to_pandas(use_threads=False, integer_object_nulls=_has_nested(batch))
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            if array.null_count and pa.types.is_integer(array.type):
                values, nulls = _arrays.numbers(array), ~_arrays.validity(array)
                frame[name] = pandas.arrays.IntegerArray(values, nulls)
        made = _expected(self, self._function(frame), pandas.DataFrame)
        if any(made.index.names):
            made = made.reset_index()
        table = pa.Table.from_pandas(made, preserve_index=False, nthreads=1)
        return as_batch(table.replace_schema_metadata())


def _has_nested(batch: RecordBatch) -> bool:
    return any(map(pa.types.is_nested, batch.schema.types))


class Polars:
    """Apply a function from a Polars `DataFrame` to another, or to a `LazyFrame`."""

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self._function = fn

    def __call__(self, batch: RecordBatch) -> RecordBatch:
        polars = import_module("polars")
        made = self._function(polars.from_arrow(pa.table(as_batch(batch))))
        made = made.collect() if isinstance(made, polars.LazyFrame) else made
        return as_batch(_expected(self, made, polars.DataFrame).to_arrow())


def _expected(step: object, made: Any, kind: type) -> Any:
    if not isinstance(made, kind):
        raise TypeError(
            f"the function of {type(step).__name__} must return a DataFrame, got {describe(made)}"
        )
    return made


def rebatch(
    node: Node[Any],
    batch_size: int,
    *,
    drop_last: bool = False,
    shuffle_rows: int | None = None,
    seed: int = 0,
) -> Node[Any]:
    """Cut a node's record batches into ones of exactly `batch_size` rows, as after a `Filter`.

    With `shuffle_rows`, at least that many consecutive rows are shuffled at a time.

    >>> batches = sn.source([pa.record_batch({"a": [1, 2, 3]})] * 2).apply(rebatch, 4)
    >>> [len(batch) for batch in batches]
    [4, 2]
    """
    return Rebatch(node, whole_number("batch_size", batch_size, 1), drop_last, shuffle_rows, seed)
