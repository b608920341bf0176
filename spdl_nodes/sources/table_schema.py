"""One schema for all of a table's files, and the rows and columns that were asked for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from spdl_nodes.engine.errors import describe
from spdl_nodes.io import FormatError
from spdl_nodes.io._arrow import RecordBatch, Schema, evaluate
from spdl_nodes.sources.columns import chosen_columns

_FIX = "leave it out with columns=, or give schema=, to which all files are then cast"


class Choice:
    """`columns=`, `filters=` and `schema=`, checked."""

    def __init__(self, columns: Iterable[str] | None, filters: Any, schema: Any) -> None:
        self.columns = chosen_columns(columns)
        self.filter, self.schema = _expression(filters), checked_schema(schema)

    def arguments(self) -> dict[str, Any]:
        chosen: dict[str, Any] = {"columns": self.columns} if self.columns else {}
        return {**chosen, **({} if self.filter is None else {"filters": True})}

    def outline(self, files: str) -> str:
        return files if self.filter is None else f"{files}, filters={str(self.filter)[:200]}"

    def tested(self, names: Sequence[str]) -> list[str]:
        """Return at least those of `names` that the filter looks at. pyarrow does not tell."""
        text = "" if self.filter is None else str(self.filter)
        return [name for name in names if text and (name in text or "FieldPath" in text)]


def checked_schema(schema: Any) -> Schema | None:
    try:
        return None if schema is None else pa.schema(schema).remove_metadata()
    except (TypeError, ValueError):
        raise TypeError(
            f"schema must be a pyarrow.Schema, or map names to Arrow types, got {describe(schema)}"
        ) from None


def _expression(filters: Any) -> Any:
    if filters is None or isinstance(filters, pc.Expression):
        return filters
    import pyarrow.parquet as pq

    try:
        if isinstance(filters, list | tuple):
            is_one = bool(filters) and isinstance(filters[0], str)
            return pq.filters_to_expression([filters] if is_one else filters) if filters else None
        cause = "it is neither"
    except (TypeError, ValueError, IndexError) as error:
        cause = str(error)
    raise TypeError(
        "filters must be a pyarrow.compute expression, or a list like [('year', '>=', 2020)], "
        f"got {describe(filters)}: {cause}"
    )


class Conformer:
    """Makes the rows of any file into those of the table."""

    def __init__(
        self, choice: Choice, stored: Mapping[str, Schema], partitions: Mapping[str, list[Any]]
    ) -> None:
        """`stored` has the schemas to agree on, each under the name of a file that has it."""
        self._choice, self._partitions = choice, partitions
        self._first, first = next(iter(stored.items()))
        in_folders = [pa.field(name, pa.array(values).type) for name, values in partitions.items()]
        fields = choice.schema or [*first, *(f for f in in_folders if f.name not in first.names)]
        names = [field.name for field in fields]
        self.given = list(choice.columns or names)
        for name in self.given:
            if name not in names:
                close = "".join(f"did you mean {c!r}? " for c in get_close_matches(name, names, 1))
                holder = "schema=" if choice.schema else self._first
                raise ValueError(
                    f"{holder} has no column {name!r}; {close}it has {describe(names)}"
                )
        needed = {*self.given, *choice.tested(names)}
        #: Of the columns that are read: those that are given, and those that the filter tests.
        self.schema = pa.schema(_sliceable(field) for field in fields if field.name in needed)
        for name, schema in stored.items():
            self.schema = self.check(name, schema)
        try:
            self._filtered(pa.RecordBatch.from_pylist([], self.schema))
        except (pa.ArrowException, TypeError) as error:
            cause = str(error).partition("\n")[0]
            types = ", ".join(f"{field.name}: {field.type}" for field in list(fields)[:40])
            raise ValueError(f"filters= does not fit the columns ({types}): {cause}") from None

    def check(self, name: str, found: Schema) -> Schema:
        """Raise unless the file fits, and return a schema that is wide enough for it too."""
        for column in self.schema.names:
            if found.names.count(column) > 1:
                raise FormatError(
                    f"{name} has two columns named {column!r}; leave it out of columns="
                )
        if self._choice.schema:
            return self.schema
        known = set(self.schema.names)
        lacking = known - {*found.names, *self._partitions}
        extra = set() if self._choice.columns else set(found.names) - known
        if lacking or extra:
            has, lacks = (self._first, name) if lacking else (name, self._first)
            raise ValueError(
                f"{has} has the column {min(lacking or extra)!r} and {lacks} lacks it; {_FIX}, "
                "with nulls for what they lack"
            )
        return pa.schema(
            self._wider(field, _sliceable(found.field(field.name)), name)
            if field.name in found.names
            else field
            for field in self.schema
        )

    def _wider(self, field: Any, other: Any, name: str) -> Any:
        if field.type == other.type:
            return field.with_nullable(field.nullable or other.nullable)
        pair = [pa.schema([each.with_type(_decoded(each.type))]) for each in (field, other)]
        try:
            wider = pa.unify_schemas(pair, promote_options="permissive").field(0)
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            wider = None
        # Arrow would also join text with bytes, and so change what the other files give.
        if (
            wider is None
            or len({"string" in str(f[0].type) for f in pair if f[0].type != pa.null()}) > 1
        ):
            raise ValueError(
                f"the column {field.name!r} is {field.type} in {self._first} and {other.type} in "
                f"{name}; {_FIX}"
            )
        return wider

    def widen_dictionaries(self) -> None:
        """A batch across files has all their categories, too many for pandas' 8-bit codes."""
        for place, field in enumerate(() if self._choice.schema else self.schema):
            if pa.types.is_dictionary(kind := field.type) and kind.index_type.bit_width < 32:
                wider = pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
                self.schema = self.schema.set(place, field.with_type(wider))

    def to_read(self, found: Schema) -> list[str]:
        stored = set(found.names)
        return [name for name in self.schema.names if name in stored]

    def __call__(self, batch: RecordBatch, file: int) -> RecordBatch:
        if not batch.schema.equals(self.schema):
            stored = set(batch.schema.names)
            columns = [
                self._column(batch, field, field.name in stored, file) for field in self.schema
            ]
            batch = pa.RecordBatch.from_arrays(columns, schema=self.schema)
        elif batch.schema.metadata:  # It describes a whole file, and would travel with each batch.
            batch = batch.replace_schema_metadata()
        return self._filtered(batch)

    def _column(self, batch: RecordBatch, field: Any, is_stored: bool, file: int) -> Any:
        if is_stored:
            column = batch.column(field.name)
        elif field.name in self._partitions:
            column = pa.repeat(self._partitions[field.name][file], len(batch))
        else:
            return pa.nulls(len(batch), field.type)
        try:
            return column if column.type == field.type else column.cast(field.type)
        except pa.ArrowException as error:
            raise ValueError(
                f"the column {field.name!r} is {column.type} in one file, and does not fit the "
                f"table's {field.type}: {error}; give a schema= that holds all its values"
            ) from None

    def _filtered(self, batch: RecordBatch) -> RecordBatch:
        given = batch if batch.schema.names == self.given else batch.select(self.given)
        if self._choice.filter is None:
            return given
        return given.filter(evaluate(batch, {"kept": self._choice.filter}).column(0))


def _decoded(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _sliceable(field: Any) -> Any:
    """Replace the view types that Polars writes, whose rows Arrow cannot pick or copy apart."""
    kind = field.type
    if "_view" not in str(kind):
        return field
    if pa.types.is_string_view(kind):
        kind = pa.large_string()
    elif pa.types.is_binary_view(kind):
        kind = pa.large_binary()
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_sliceable, kind))
    elif pa.types.is_dictionary(kind):
        kind = pa.dictionary(kind.index_type, _sliceable(pa.field("", kind.value_type)).type)
    elif pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_sliceable(kind.value_field), kind.list_size)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = pa.large_list(_sliceable(kind.value_field))
    return field.with_type(kind)


@contextmanager
def as_format_errors(what: str) -> Iterator[None]:
    """pyarrow reports damage as an `OSError` without a number, or as an error of its own."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        is_ours = isinstance(error, OSError) and (type(error) is not OSError or error.errno)
        if is_ours or isinstance(error, MemoryError):
            raise
        raise FormatError(f"{what}: {str(error).strip()}") from None
