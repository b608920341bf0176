"""Blocks of CSV and JSON Lines as record batches, with the values and errors of their rows.

Arrow parses what it reads as the row parser does. Anything else takes the row parser's slower way.
"""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from spdl_nodes.io import FormatError
from spdl_nodes.io._arrow import Array, RecordBatch, Schema, as_batch
from spdl_nodes.sources.csv_parser import CsvParser
from spdl_nodes.sources.text_block import BadRecord, TextBlock

_SAMPLED_BLOCKS = 16
# Some versions of Arrow refuse a line of JSON over 1 MB, whatever the block size.
_LONGEST_PIECE = 1 << 19
_MISFITS = (pa.ArrowException, ValueError, TypeError, OverflowError)
_TYPES = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    date: pa.date32(),
}
_BOOLEANS = ["false", "true", "0", "1"]


def parser_for(blocks: Iterator[TextBlock], schema: Schema | None) -> "BlockParser":
    """Return the parser of a table that starts with `blocks`."""
    if (first := next(blocks, None)) is None:
        raise FormatError("no file can be read from its start any more")
    sample = islice(chain([first], blocks), _SAMPLED_BLOCKS)
    return (
        _Csv(first.parser, sample) if isinstance(first.parser, CsvParser) else _Json(sample, schema)
    )


class BlockParser(ABC):
    schema: Schema
    #: What to do about a row that is good, but does not fit the schema.
    _advice: str

    @abstractmethod
    def _quickly(self, block: TextBlock) -> RecordBatch: ...

    @abstractmethod
    def _from_rows(self, rows: list[Any]) -> RecordBatch: ...

    def parse(self, block: TextBlock) -> tuple[RecordBatch, list[FormatError]]:
        """Return the good rows, and the errors of the others."""
        if block.is_plain:
            with suppress(ValueError, pa.ArrowException):
                if len(batch := self._quickly(block)) == block.count:
                    return batch, []
        rows, errors = block.outcomes()
        try:
            batch = self._from_rows(rows) if rows else pa.RecordBatch.from_pylist([], self.schema)
        except _MISFITS:
            # No FormatError, which could be skipped: it may be true of most of the data.
            raise ValueError(f"{self._first_misfit(block)}; {self._advice}") from None
        return batch, errors

    def _first_misfit(self, block: TextBlock) -> FormatError:
        """Parse again, with a parser that takes a misfit for a bad record, to learn its line."""

        def parse(texts: list[str]) -> list[Any]:
            try:
                self._from_rows(block.parser.parse(texts))
            except BadRecord:
                pass
            except _MISFITS as error:
                cause = str(error).removeprefix("JSON parse error: ").removesuffix(" in row 0")
                raise BadRecord(f"does not fit the table's columns: {cause}") from None
            return [None]

        strict = copy.copy(block.parser)
        strict.parse = parse
        errors = filter(None, replace(block, parser=strict).results())
        return next(
            errors, FormatError(f"{strict.name}: line {block.line} starts rows that differ")
        )


class _Csv(BlockParser):
    _advice = "read it apart, or leave the column out of types="

    def __init__(self, parser: CsvParser, sample: Iterator[TextBlock]) -> None:
        self._first = parser.name
        kinds = {name: parser.types.get(name, str) for name in parser.columns}
        #: For each column of moments, whether they have a time zone, once one has been seen.
        zoned = {name: None for name, kind in kinds.items() if kind is datetime}
        while None in zoned.values() and (block := next(sample, None)):
            for row in block.outcomes()[0]:
                found = (name for name in zoned if zoned[name] is None and row.get(name))
                zoned.update({name: row[name].tzinfo is not None for name in found})  # type: ignore[misc]
        self.schema = pa.schema(
            (name, _TYPES.get(kind) or pa.timestamp("us", "UTC" if zoned[name] else None))
            for name, kind in kinds.items()
        )

    def parse(self, block: TextBlock) -> tuple[RecordBatch, list[FormatError]]:
        if odd := set(block.parser.columns) ^ set(self.schema.names):
            raise ValueError(
                f"only one of {self._first} and {block.parser.name} has the column {min(odd)!r}; "
                "choose those that all files have with columns="
            )
        return super().parse(block)

    def _quickly(self, block: TextBlock) -> RecordBatch:
        parser, names = block.parser, self.schema.names
        table = pa.csv.read_csv(
            pa.py_buffer(block.data),
            pa.csv.ReadOptions(
                use_threads=False, block_size=len(block.data) + 1, column_names=parser.names
            ),
            pa.csv.ParseOptions(
                delimiter=parser.delimiter,
                quote_char=parser.quote or False,
                newlines_in_values=True,
            ),
            pa.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=names,
            ),
        )
        nulls = pa.array([null.strip() for null in parser.nulls])
        pairs = zip(as_batch(table).columns, self.schema.types, strict=True)
        return pa.record_batch(
            [_typed(texts, kind, nulls) for texts, kind in pairs], schema=self.schema
        )

    def _from_rows(self, rows: list[Any]) -> RecordBatch:
        columns = []
        for field in self.schema:
            values = [row[field.name] for row in rows]
            if pa.types.is_timestamp(field.type) and any(
                (value.tzinfo is None) != (field.type.tz is None) for value in filter(None, values)
            ):
                raise ValueError(f"only some times in {field.name!r} have a time zone")
            try:
                columns.append(pa.array(values, field.type))
            except OverflowError:
                raise ValueError(f"its {field.name!r} needs more than 64 bits") from None
        return pa.record_batch(columns, schema=self.schema)


def _typed(texts: Array, kind: Any, nulls: Array) -> Array:
    """Raise a `ValueError` for any value that the row parser might read otherwise."""
    if kind == pa.string():
        return texts
    is_null = pc.is_in(texts, nulls)
    if kind == pa.bool_():
        places = pc.index_in(pc.ascii_lower(texts), pa.array(_BOOLEANS))
        if pc.and_not(places.is_null(), is_null).true_count:
            raise ValueError
        return pc.if_else(is_null, None, pc.bit_wise_and(places, 1).cast(kind))
    stored = np.frombuffer(texts.buffers()[2], np.uint8)
    # Arrow also takes 0x1F, nan(1) and the year 0.
    if pa.types.is_temporal(kind):
        is_odd = pc.starts_with(texts, "0000").true_count
    else:
        is_odd = (stored | 0x20 == ord("x" if kind == pa.int64() else "(")).any()
    if is_odd:
        raise ValueError
    return (pc.if_else(is_null, None, texts) if is_null.true_count else texts).cast(kind)


class _Json(BlockParser):
    def __init__(self, sample: Iterator[TextBlock], schema: Schema | None) -> None:
        first = next(sample)
        self._columns = first.parser.columns
        self._is_given = schema is not None
        if schema is None:
            self.schema = self._inferred(chain([first], sample))
            self._advice = (
                f"they are what the start of {first.parser.name} has. Name the columns and their "
                "types with schema=, or choose some with columns="
            )
            return
        if absent := [name for name in self._columns or () if name not in schema.names]:
            raise ValueError(f"columns= has {absent[0]!r}, and schema= lacks it")
        self.schema = pa.schema(map(schema.field, self._columns or schema.names))
        self._advice = "correct it, or schema="

    def _inferred(self, sample: Iterator[TextBlock]) -> Schema:
        """By Python's values, since Arrow's parser would make timestamps of some strings."""
        values: dict[str, list[Any]] = {name: [] for name in self._columns or ()}
        for block in sample:
            for row in block.outcomes()[0]:
                for name, value in row.items() if isinstance(row, dict) else ():
                    values.setdefault(name, []).append(value)
            schema = pa.schema((name, _type_of(found)) for name, found in values.items())
            if schema and not any(map(_has_unknown, schema.types)):
                break
        return schema

    def _quickly(self, block: TextBlock) -> RecordBatch:
        stored = np.frombuffer(block.data, np.uint8)
        ends = np.flatnonzero(stored == ord("\n"))
        # Arrow would read a line `null` as a row, and one object from two lines.
        is_braced = (stored[ends - 1] == ord("}")).all() and (
            stored[ends[:-1] + 1] == ord("{")
        ).all()
        if not (is_braced and stored[0] == ord("{")):
            raise ValueError
        return self._parsed(block.data)

    def _from_rows(self, rows: list[Any]) -> RecordBatch:
        if not all(isinstance(row, dict) for row in rows):
            raise ValueError("it is no JSON object")
        try:
            return self._parsed(_as_lines(rows))
        except UnicodeEncodeError:
            raise ValueError(
                "it has half a surrogate pair, which only rows read without batch_size= can hold"
            ) from None
        except pa.ArrowException:
            pass
        # Arrow's parser may refuse NaN, Infinity and long lines. It still checks the rest.
        finite = json.loads(json.dumps(rows), parse_constant=lambda _: 0.5)
        self._parsed(_as_lines([piece for row in finite for piece in _pieces(row)]))
        return pa.record_batch([_column(rows, field) for field in self.schema], schema=self.schema)

    def _parsed(self, data: bytes) -> RecordBatch:
        # Told to ignore the other columns, Arrow would also drop new keys within a struct.
        may_ignore = self._is_given or (self._columns and "struct<" not in str(self.schema.types))
        table = _read_json(data, self.schema, "ignore" if may_ignore else "infer")
        table = table.select(self._columns) if self._columns else table
        for field in table.schema if table.schema != self.schema else ():
            if field.name not in self.schema.names:
                raise ValueError(f"it has the new key {field.name!r}")
            if field.type != (known := self.schema.field(field.name).type):
                raise ValueError(f"its {field.name!r} is {field.type}, not {known}")
        return as_batch(table)


def _read_json(data: bytes, schema: Schema, other_keys: str) -> Any:
    return pa.json.read_json(
        pa.py_buffer(data),
        pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pa.json.ParseOptions(schema, False, other_keys),
    )


def _pieces(value: Any) -> list[Any]:
    """Return short values that together have all the keys and types of `value`."""
    if len(json.dumps(value)) <= _LONGEST_PIECE:
        return [value]
    if isinstance(value, str):
        return [value[:100]]
    if isinstance(value, dict):
        return [{key: piece} for key, member in value.items() for piece in _pieces(member)]
    if len(value) == 1:
        return [[piece] for piece in _pieces(value[0])]
    return _pieces(value[: len(value) // 2]) + _pieces(value[len(value) // 2 :])


def _column(rows: list[Any], field: Any) -> Array:
    """By Arrow's parser where it can, since only that makes times of strings."""
    values = [row.get(field.name) for row in rows]
    lines = _as_lines([{field.name: value} for value in values])
    try:
        return as_batch(_read_json(lines, pa.schema([field]), "ignore")).column(0)
    except pa.ArrowException:
        return pa.array(values, field.type)


def _as_lines(rows: list[Any]) -> bytes:
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode()


def _type_of(values: list[Any]) -> Any:
    """Where values differ in kind, the first ones decide, and parsing names the line of another."""
    while values:
        with suppress(*_MISFITS):
            return pa.array(values).type
        if all(value is None or (type(value) is int and 0 <= value < 2**64) for value in values):
            return pa.uint64()  # Hashes, which overflow int64.
        values = values[: len(values) // 2]
    return pa.null()


def _has_unknown(kind: Any) -> bool:
    members = (kind.field(number).type for number in range(kind.num_fields))
    return kind == pa.null() or any(map(_has_unknown, members))
