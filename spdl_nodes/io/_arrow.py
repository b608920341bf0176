"""What all layers need to know of Arrow record batches. Loading it imports no pyarrow."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

#: pyarrow has no type annotations. These say what is meant.
Array: TypeAlias = Any
RecordBatch: TypeAlias = Any
Schema: TypeAlias = Any

ROWS_AT_ONCE = 512


def is_table(value: object) -> bool:
    """Whether it is a `RecordBatch` or a `Table`."""
    arrow = sys.modules.get("pyarrow.lib")
    return arrow is not None and isinstance(value, arrow.RecordBatch | arrow.Table)


def as_batch(table: Any) -> RecordBatch:
    """Return a `RecordBatch` for one, or for a `Table`."""
    if not is_table(table):
        raise TypeError(
            f"expected an Arrow record batch, got a {type(table).__name__}; give the reader a "
            "batch_size=, or make one with pyarrow.RecordBatch.from_pylist(rows)"
        )
    import pyarrow as pa

    if isinstance(table, pa.RecordBatch):
        return table
    return joined(table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)])


def joined(batches: Sequence[RecordBatch]) -> RecordBatch:
    import pyarrow as pa

    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def rows_of(table: Any) -> Iterator[dict[str, Any]]:
    for start in range(0, len(table), ROWS_AT_ONCE):
        yield from as_rows(table.slice(start, ROWS_AT_ONCE))


def as_rows(table: Any) -> Any:
    """Return a list of dicts. A time after the year 9999, or before 1, is a `numpy.datetime64`."""
    try:
        return table.to_pylist()
    except OverflowError:
        return list(map(_as_python, as_batch(table).to_struct_array()))


def _as_python(scalar: Any) -> Any:
    import numpy as np
    import pyarrow as pa

    try:
        return scalar.as_py()
    except OverflowError:
        if isinstance(scalar, pa.StructScalar):
            return {name: _as_python(value) for name, value in scalar.items()}
        if isinstance(scalar, pa.ListScalar):
            members = list(map(_as_python, scalar.values))
            is_map = isinstance(scalar, pa.MapScalar)
            return [tuple(pair.values()) for pair in members] if is_map else members
        if isinstance(scalar, pa.TimestampScalar):
            return np.datetime64(scalar.value, scalar.type.unit)
        if isinstance(scalar, pa.Date32Scalar):
            return np.datetime64(scalar.value, "D")
        raise


def evaluate(batch: RecordBatch, expressions: Mapping[str, Any]) -> RecordBatch:
    """Return the columns that `pyarrow.compute` expressions give, on this thread."""
    import pyarrow as pa
    from pyarrow import acero

    rows = acero.TableSourceNodeOptions(pa.Table.from_batches([batch]))
    columns = acero.ProjectNodeOptions(list(expressions.values()), list(expressions))
    plan = acero.Declaration("project", columns, [acero.Declaration("table_source", rows)])
    return as_batch(plan.to_table(use_threads=False))


def serialized(table: Any) -> Any:
    """Return a buffer in Arrow's stream format. Of a slice, it holds only the slice."""
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


def deserialized(data: Any, is_batch: bool) -> Any:
    import pyarrow as pa

    options = pa.ipc.IpcReadOptions(use_threads=False)
    reader = pa.ipc.open_stream(pa.py_buffer(data), options=options)
    return reader.read_next_batch() if is_batch else reader.read_all()


def reduce_arrow(value: Any) -> Any:
    """For a pickler. pyarrow's own way would send all of the array that a slice was cut from."""
    from pickle import PickleBuffer

    import pyarrow as pa

    if is_table(value):
        return deserialized, (PickleBuffer(serialized(value)), isinstance(value, pa.RecordBatch))
    if isinstance(value, pa.Array):
        return _only_column, (pa.record_batch([value], ["values"]),)
    if isinstance(value, pa.ChunkedArray):
        return _only_column, (pa.table([value], ["values"]),)
    return NotImplemented


def _only_column(table: Any) -> Array:
    return table.column(0)
