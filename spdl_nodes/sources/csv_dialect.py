"""Tells a CSV file's delimiter and header from its first rows.

It acts on evidence, says when it leaves out a title, and refuses a file that reads well in two
ways. docs/text_files.md has the rules.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from spdl_nodes.io import FormatError
from spdl_nodes.io import _native_text as native
from spdl_nodes.sources.text_block import quoted
from spdl_nodes.sources.text_scan import Grammar, Sampled

DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 30
_VALUE = re.compile(r"[-+(]?[$€£]?[.,]?\d[\d.,:/ -]*(?:[eE][-+]?\d+|T[\d:.+Z-]+)?[%)]?")


class Row:
    """A sampled record, as one delimiter splits it."""

    def __init__(self, record: Sampled, grammar: Grammar) -> None:
        self.text, self.start, self.end = record
        fields, self.is_malformed = native.csv_fields(self.text, grammar)
        self.cells = [field.strip() for field in fields]
        self.width = self.reach = len(fields)
        #: `reach` leaves out the empty cells at its end.
        while self.reach and not self.cells[self.reach - 1]:
            self.reach -= 1

    def fits(self, header: "Row") -> bool:
        is_as_wide = self.reach <= header.reach <= self.width <= header.width + 1
        return is_as_wide and not self.is_malformed

    @property
    def could_be_header(self) -> bool:
        """Only its first name may be missing, as pandas leaves that of its index."""
        names = self.cells[: self.reach]
        is_distinct = all(names[1:]) and len(set(names)) == len(names)
        has_words = any(name and not is_value(name) for name in names)
        return is_distinct and has_words and not self.is_malformed


@dataclass(frozen=True)
class Table:
    """One way to read a file's first rows: `rows[at]` is the header."""

    delimiter: str
    rows: list[Row]
    at: int = 0

    @property
    def header(self) -> Row:
        return self.rows[self.at]

    @property
    def body(self) -> list[Row]:
        return self.rows[self.at + 1 :]

    @cached_property
    def fit(self) -> float:
        """The share of the rows that are as wide as the header."""
        fitting = sum(row.fits(self.header) for row in self.body)
        return fitting / len(self.body) if self.body else 1.0

    @property
    def follows_gap(self) -> bool:
        """Whether a blank line sets the header apart, in a file that is not double-spaced."""
        gaps = [after.start.line > before.end.line for before, after in pairwise(self.rows)]
        return any(gaps[: self.at]) and (not gaps[self.at :] or not all(gaps[self.at :]))

    @property
    def heads_values(self) -> bool:
        """Whether the header has only words, and one stands above numbers or dates."""
        names = self.header.cells[: self.header.reach]
        columns = zip(*(row.cells for row in self.body if row.fits(self.header)), strict=False)
        return not any(map(is_value, names)) and any(
            any(column) and all(is_value(cell) for cell in column if cell)
            for _, column in zip(names, columns, strict=False)
        )

    @property
    def may_have_title(self) -> bool:
        above, header = self.rows[: self.at], self.header
        is_narrower = all(row.reach < header.reach for row in above)
        return header.reach > 1 and is_narrower and self.fit > 0.5

    @property
    def has_title(self) -> bool:
        """Whether the rows above the header are surely no part of a table."""
        above, header = self.rows[: self.at], self.header
        if not self.may_have_title or not header.could_be_header:
            return False
        if all(row.text.startswith(("#", "//")) and row.reach == 1 for row in above):
            return True
        if any(row.reach > 1 for row in above):  # They may be a table with ragged rows below.
            is_prose = all(row.reach == 1 or _is_prose(row, self.delimiter) for row in above)
            is_prose = is_prose and not _is_prose(header, self.delimiter)
            is_set_apart = self.follows_gap and self.rows[self.at - 1].end.line < header.start.line
            return bool(self.body) and (is_set_apart or (is_prose and self.heads_values))
        if self.follows_gap or all(row.width >= header.reach for row in above):
            return True
        # They may be the start of a single column of sentences, with commas in them.
        if f"{self.delimiter} " in header.text:
            return False
        is_phrase = " " in above[0].cells[0] or header.reach > 2
        return self.heads_values or (is_phrase and self.fit == 1 and bool(self.body))


def is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell))


def find_table(readings: dict[str, list[Row]], may_skip: bool) -> Table:
    """Choose among the ways to split the first rows, of which there is at least one.

    Unless it `may_skip`, the header is the first row.
    """
    plain = [Table(delimiter, rows) for delimiter, rows in readings.items() if rows]
    if may_skip and (fence := plain[0].header).text.startswith("```"):
        raise FormatError(f"line {fence.start.line} is a Markdown code fence; remove both fences")
    wide = [table for table in plain if table.header.width > 1 and not table.header.is_malformed]
    lower = [
        Table(table.delimiter, table.rows, at)
        for table in (plain if may_skip else ())
        for at in range(1, min(len(table.rows), _MOST_TITLE_ROWS + 1))
    ]
    good = [table for table in wide if table.fit > 0.5 and table.header.reach > 1]
    if not any(table.fit == 1 for table in good):
        # Where most rows fit the first one, those above a wider row are data, not a title.
        taken = {table.delimiter for table in good}
        others = [t for t in lower if t.delimiter not in taken and (t.follows_gap or not good)]
        titled = [table for table in others if table.has_title]
        if titled:
            first = min(table.header.start.line for table in titled)
            return _best([table for table in titled if table.header.start.line == first])
    if good:
        chosen = _best(good)
        if may_skip:
            _refuse_second_header(chosen)
        return chosen
    if wide:  # The rows that do not fit will say so.
        chosen = max(wide, key=lambda table: (table.fit, table.header.width))
        for table in lower if chosen.header.reach < chosen.header.width else ():
            if table.may_have_title and table.header.could_be_header and table.heads_values:
                raise _two_headers(table, f"skip_lines={chosen.header.start.line - 1}")
        return chosen
    if malformed := [table for table in plain if table.header.width > 1]:
        return malformed[0]
    # One column, unless the rows below its name are a table too.
    for table in lower:
        if (
            table.at <= 3
            and table.may_have_title
            and table.body
            and table.delimiter != plain[0].delimiter
        ):
            raise _two_headers(table, f"delimiter={plain[0].delimiter!r}")
    if may_skip:
        _refuse_title_of_column(plain[0])
        _refuse_second_header(plain[0])
    return plain[0]


def _best(tables: list[Table]) -> Table:
    best, *others = sorted(tables, key=lambda table: -table.fit)
    if others and others[0].fit == best.fit:
        first, second = best.delimiter, others[0].delimiter
        raise FormatError(
            f"line {best.header.start.line} and the rows below it split as well at {first!r} as at "
            f"{second!r}; pass delimiter={first!r} or delimiter={second!r}"
        )
    return best


def _refuse_second_header(table: Table) -> None:
    """Rows above the header can be as wide as the table, as "Sales, 2024" is with two columns."""
    for at in range(1, min(len(table.rows) - 1, _MOST_TITLE_ROWS)):
        other = Table(table.delimiter, table.rows, at)
        if not other.follows_gap:
            continue
        header = other.header
        is_prose = _is_prose(table.header, table.delimiter) and not _is_prose(
            header, table.delimiter
        )
        if header.could_be_header and other.fit > 0.5 and (is_prose or other.heads_values):
            raise _two_headers(other, f"skip_lines={table.header.start.line - 1}")
        return


def _refuse_title_of_column(table: Table) -> None:
    """A single column has no width to go by, and its blank row may be a pair of quotes."""
    rows, is_remark = table.rows, table.header.text.startswith("# ")
    for at, row in enumerate(rows[1:-1], 1):
        if not row.reach or (is_remark and row.text.startswith("#")):
            continue
        is_apart = at > 1 and not rows[at - 1].reach
        is_prose = _is_prose(table.header, "") and not _is_prose(row, "")
        if (is_remark and at > 1) or (is_apart and is_prose and row.could_be_header):
            lower = Table(table.delimiter, rows, at)
            raise _two_headers(lower, f"skip_lines={table.header.start.line - 1}")
        return


def _is_prose(row: Row, delimiter: str) -> bool:
    return (f"{delimiter} " if row.width > 1 else " ") in row.text.strip()


def _two_headers(lower: Table, otherwise: str) -> FormatError:
    first, line = lower.rows[0], lower.header.start.line
    return FormatError(
        f"line {first.start.line}, {quoted(first.text)}, may be the header, or a title above the "
        f"header on line {line}, {quoted(lower.header.text)}; pass skip_lines={line - 1} for a "
        f"title, and else {otherwise}"
    )
