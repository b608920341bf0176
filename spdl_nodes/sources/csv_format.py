"""The rows of a CSV file: where they start, how they are written, and what they are called."""

import re
from collections.abc import Mapping
from typing import Any

from spdl_nodes.io import FormatError
from spdl_nodes.sources.csv_dialect import DELIMITERS, Row, Table, find_table
from spdl_nodes.sources.csv_doubts import doubts
from spdl_nodes.sources.csv_parser import CsvParser, bad_quoting
from spdl_nodes.sources.csv_values import Notation
from spdl_nodes.sources.text_block import Prelude, quoted
from spdl_nodes.sources.text_encoding import undecodable
from spdl_nodes.sources.text_format import TextFormat
from spdl_nodes.sources.text_scan import Grammar, Head, Kind, Place

_SAMPLED_ROWS = 100
# In a table of thousands of columns, a few rows say as much.
_SAMPLED_CHARS, _LEAST_ROWS = 1 << 16, 3
_EXCEL_HINT = re.compile(r'"?sep=([\t -/:-@\[-`{-~])"?\1*\s*', re.IGNORECASE)
_DECIMAL_POINT = re.compile(r"[+-]?(?:\d*\.(?:\d\d?|\d{4,})|(?:0|\d{4,})?\.\d+)")


class CsvFormat(TextFormat):
    reader = "read_csv"

    def __init__(
        self,
        columns: list[str] | None,
        types: Mapping[str, type],
        notation: Notation,
        encoding: str | None,
        max_bytes: int | None,
        on_error: object,
        **cuts: Any,
    ) -> None:
        """`cuts` are `delimiter`, `quote` ("" for none), `names`, `skip_lines` and `skip_blank`."""
        super().__init__(encoding, max_bytes, on_error, **cuts)
        self.columns, self.types, self.notation = columns, dict(types), notation

    def decoding(self) -> object:
        return self.columns, self.types, self.notation

    def parser(self, prelude: Prelude, name: str) -> CsvParser:
        return CsvParser(prelude, name, self.columns, self.types, self.notation)

    def prelude(self, head: Head) -> Prelude:
        start, delimiters = self._start(head)
        readings = {each: self._sample(head, start, each) for each in delimiters}
        names = self._cuts.get("names")
        details: dict[str, Any]
        if not all(readings.values()):  # Nothing but blank rows.
            grammar = self._grammar(head, min(readings, key=lambda each: len(readings[each])))
            if not head.is_whole:
                head.check()
                raise FormatError(
                    f"line {start.line} starts no header within 16 MiB; if a quote in it is never "
                    "closed, pass quote=None"
                )
            return Prelude(head.encoding, grammar, Place(len(head.data), start.line), {"names": []})
        if names is None:
            table = find_table(readings, may_skip := "skip_lines" not in self._cuts)
            rows, body, start = table.rows[table.at :], table.body, table.header.end
            names = _names_in(table, head)
            warnings = doubts(table, self._last_row(head, table), may_skip)
            details = {"header": table.header.start.line, "warning": ". It ".join(warnings)}
        else:
            table = _table_of_width(readings, len(names))
            rows, body, details = table.rows, table.rows, {}
            if table.header.cells[: table.header.reach] == names:
                body, start = table.body, table.header.end
        grammar = self._grammar(head, table.delimiter, _is_spaced(rows, table.delimiter))
        details |= {
            "names": names,
            "widths": _widths(len(names), table.header, body),
            "has_points": any(_DECIMAL_POINT.fullmatch(c) for row in body for c in row.cells),
        }
        keeps_blank = "skip_blank" in self._cuts
        return Prelude(head.encoding, grammar._replace(skips_blank=not keeps_blank), start, details)

    def _start(self, head: Head) -> tuple[Place, str]:
        """Pass the lines to skip and Excel's `sep=;`, and return the delimiters to try."""
        count, delimiter = self._cuts.get("skip_lines", 0), self._cuts.get("delimiter")
        lines = head.sample(head.start, head.grammar(Kind.LINES), count or 1, least=count or 1)
        if len(lines) < count and head.data:
            head.check()
            raise FormatError(f"line {len(lines)} is its last, but skip_lines={count}; lower that")
        start = lines[-1].end if count and lines else head.start
        if lines and (hint := _EXCEL_HINT.fullmatch(lines[0].text)):
            return max(start, lines[0].end), delimiter or hint[1]
        return start, delimiter or DELIMITERS.replace(self._cuts.get("quote") or '"', "")

    def _grammar(self, head: Head, delimiter: str, skips_spaces: bool = False) -> Grammar:
        quote = self._cuts.get("quote", '"')
        rules = {"delimiter": ord(delimiter), "quote": ord(quote) if quote else -1}
        skips_spaces = skips_spaces and delimiter != " "
        return head.grammar(Kind.CSV, skips_blank=True, skips_spaces=skips_spaces, **rules)

    def _sample(self, head: Head, start: Place, delimiter: str) -> list[Row]:
        grammar, size = self._grammar(head, delimiter, skips_spaces=True), 0
        rows: list[Row] = []
        for record in head.sample(start, grammar, _SAMPLED_ROWS, _LEAST_ROWS):
            if size > _SAMPLED_CHARS and len(rows) >= _LEAST_ROWS:
                break
            rows.append(Row(record, grammar))
            size += len(record.text)
        return rows

    def _last_row(self, head: Head, table: Table) -> Row | None:
        """Return it if the file is so small that all of it has been read."""
        if not (head.is_whole and table.body):
            return None
        grammar = self._grammar(head, table.delimiter, skips_spaces=True)
        return Row(head.last(table.body[-1].start, grammar), grammar)


def _names_in(table: Table, head: Head) -> list[str]:
    header = table.header
    subject = f"line {header.start.line}"
    try:
        head.data[header.start.offset : header.end.offset].decode(head.encoding)
    except UnicodeDecodeError as error:
        raise FormatError(f"{subject} {undecodable(error, head.encoding)}") from None
    if header.is_malformed:
        raise FormatError(f"{subject} {bad_quoting(header.is_malformed, header.cells)}")
    # Columns at the end that have neither a name nor a value are what a spreadsheet has left.
    used = [row.reach for row in table.body if row.width == header.width]
    names = header.cells[: max(header.reach, *used, 1)]
    first: dict[str, int] = {}
    for column, name in enumerate(names, 1):
        if first.setdefault(name, column) != column:
            what = f"the same name, {name!r}," if name else "no name"
            raise FormatError(
                f"{subject}, the header, has {what} for columns {first[name]} and {column}: "
                f"{quoted(header.text)}; if the header is lower, pass skip_lines=; if there is "
                f"none, names=[...]; to replace it, names= and skip_lines={header.start.line}"
            )
    return names


def _table_of_width(readings: dict[str, list[Row]], width: int) -> Table:
    """Choose the delimiter of a file without a header."""
    fits = {
        delimiter: sum(row.reach <= width <= row.width for row in rows) / len(rows)
        for delimiter, rows in readings.items()
    }
    best, *others = sorted(fits, key=lambda delimiter: -fits[delimiter])
    if width == 1:
        best = next(iter(readings))
    elif others and fits[others[0]] == fits[best] > 0:
        raise FormatError(
            f"line {readings[best][0].start.line} and the rows below it split as well at {best!r} "
            f"as at {others[0]!r}; pass delimiter={best!r} or delimiter={others[0]!r}"
        )
    elif not fits[best]:
        best = max(readings, key=lambda delimiter: readings[delimiter][0].width)
    return Table(best, readings[best])


def _is_spaced(rows: list[Row], delimiter: str) -> bool:
    """Whether a space follows every delimiter, and so belongs to it rather than to the values."""
    bare = [re.sub(r'"[^"]*"', '""', row.text) for row in rows if row.width > 1]
    tight = re.compile(re.escape(delimiter) + f'[^ "{re.escape(delimiter)}]')
    is_spaced = bool(bare) and f"{delimiter} " in bare[0]
    return is_spaced and not any(map(tight.search, bare))


def _widths(named: int, header: Row, body: list[Row]) -> list[int]:
    """Return the least and most fields of a row. Those without a name must be empty."""
    has_spare = bool(body) and all(row.reach <= named < row.width for row in body)
    spare = min(row.width for row in body) if has_spare else named
    return [named, max(spare, header.width if header.reach <= named else named)]
