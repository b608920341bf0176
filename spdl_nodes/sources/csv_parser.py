"""Makes dicts of the rows of one CSV file, natively, and explains the rows that it cannot."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from spdl_nodes.io import FormatError
from spdl_nodes.io import _native_text as native
from spdl_nodes.sources.csv_values import Converter, Notation
from spdl_nodes.sources.text_block import BadRecord, Parser, Prelude, quoted
from spdl_nodes.sources.text_scan import count_line_ends

_UNCLOSED = 1


class CsvParser(Parser):
    def __init__(
        self,
        prelude: Prelude,
        name: str,
        columns: list[str] | None,
        types: dict[str, type],
        notation: Notation,
    ) -> None:
        super().__init__(prelude, name)
        details, grammar = prelude.details, prelude.grammar
        #: The name of each field, and the names to give.
        self.names: list[str] = details["names"]
        self.columns = columns or self.names
        self.delimiter = chr(grammar.delimiter)
        self.quote = chr(grammar.quote) if grammar.quote >= 0 else None
        self.types, self.nulls = types, ["", *notation.nulls]
        self.warning = details.get("warning")
        #: The header's line, if the names are from there.
        self._header: int | None = details.get("header")
        least, most = details.get("widths", (0, 0))
        self._widths = len(self.names), least, most
        # Semicolons are what a spreadsheet writes where the decimal mark is a comma.
        doubts = self.delimiter == ";" and not notation.decimal and not details.get("has_points")
        doubts = doubts and not notation.thousands and float in types.values()
        is_tight = least == most and not grammar.skips_spaces
        self.is_plain = is_tight and notation.is_default and not doubts
        converters = {kind: Converter(kind, notation, doubts) for kind in {*types.values()} - {str}}
        places = {column: place for place, column in enumerate(self.names)}
        if places:  # An empty file has no header, and no rows.
            self._require("columns", self.columns)
            self._require("types", types)
        chosen = [(c, converters.get(types.get(c, str))) for c in self.columns if c in places]
        self._columns = tuple(
            (places[column], column, convert, convert.shortcut if convert else " ")
            for column, convert in chosen
        )

    def parse(self, texts: list[str]) -> list[Any]:
        rows = native.csv_rows(texts, self.grammar, self._widths, self._columns)
        if len(rows) < len(texts):
            raise self._explain(texts[len(rows)])
        return rows

    def _require(self, option: str, wanted: Iterable[str]) -> None:
        known = set(self.names)
        if (absent := next((column for column in wanted if column not in known), None)) is None:
            return
        lowered = {column.lower(): column for column in self.names}
        close = get_close_matches(absent.lower(), lowered, 1)
        subject = f"line {self._header}, the header," if self._header else "names="
        shown = ", ".join(map(quoted, self.names[:20])) + (", ..." if self.names[20:] else "")
        fix = "correct the name, or pass skip_lines= or delimiter= if that is not the header"
        raise FormatError(
            f"{subject} has no column {absent!r}, which {option}= names, only {shown}; "
            + (f"did you mean {lowered[close[0]]!r}?" if close else fix)
        )

    def _explain(self, text: str) -> BadRecord:
        fields, quoting = native.csv_fields(text, self.grammar)
        lines = count_line_ends(text.rstrip("\r\n"))
        extent = f" (its row runs over {lines + 1} lines)" if lines else ""
        if quoting:
            return BadRecord(bad_quoting(quoting, fields, extent))
        named, least, most = self._widths
        if not least <= len(fields) <= most or any(field.strip(" ") for field in fields[named:]):
            return BadRecord(self._ragged(text, len(fields), extent))
        for place, column, convert, _ in self._columns:
            try:
                if convert:
                    convert(fields[place])
            except ValueError as error:
                problem = f"has {quoted(fields[place])} in column {column!r}, {error}"
                return BadRecord(problem, count_line_ends(",".join(fields[:place])))
        raise AssertionError(f"the native parser has refused a good row: {quoted(text)}")

    def _ragged(self, text: str, width: int, extent: str) -> str:
        named = len(self.names)
        source = f"the header on line {self._header}" if self._header else "names="
        fix = "complete the row"
        if width > named:
            fix = f"quote the values that hold {self.delimiter!r}"
            if named == 1:
                fix += " or use sn.read_lines"
        return (
            f"has {width} field{'s' * (width != 1)}{extent}, but {source} has {named}: "
            f"{quoted(text)}; {fix}, or pass on_error='skip'. If the file is not split at "
            f"{self.delimiter!r} or its header is lower, pass delimiter= or skip_lines="
        )


def bad_quoting(quoting: int, fields: list[str], extent: str = "") -> str:
    """Say what is wrong with a row's last field so far."""
    what = "a quote that is never closed" if quoting == _UNCLOSED else "text after a closing quote"
    return (
        f"has {what} in field {len(fields)}{extent}, which starts {quoted(fields[-1], 30)}; double "
        "each quote within a quoted field, or pass quote=None if quotes are plain text in this file"
    )
