"""What a user should be told about the way that a CSV file is read."""

import re
from collections.abc import Iterator

from spdl_nodes.sources.csv_dialect import Row, Table, is_value
from spdl_nodes.sources.text_block import quoted

_LINE = re.compile(r"[^\r\n]+")
_TOTAL = re.compile(r"(?:grand )?totals?:?|sum:?", re.IGNORECASE)


def doubts(table: Table, last: Row | None, is_guessed: bool) -> Iterator[str]:
    """Give sentences that lack their subject. Unless it `is_guessed`, the header is certain."""
    if is_guessed:
        yield from _about_header(table)
    if _has_units(table) and table.header.width > 1:
        yield (
            f"gives {_named(table.body[0])} as a row, though it may be units or names; if so, pass "
            f"names=[...] and skip_lines={table.body[0].end.line - 1}"
        )
    if joined := next((row for row in table.body if _joins_rows(row, table)), None):
        yield (
            f"gives {_named(joined)} and what follows up to the next quote as one row, though each "
            "line is as wide as the header; pass quote=None if quotes are plain "
            "text in this file"
        )
    for row in table.body if table.header.reach > 1 else ():
        if [cell.lstrip("\ufeff") for cell in row.cells] == table.header.cells:
            yield f"gives {_named(row)} as a row, though it repeats the header; .filter() it out"
            break
    if last and last.reach > 1 and _TOTAL.fullmatch(next(filter(None, last.cells))):
        yield f"gives {_named(last)} as a row, though it may be a total; if so, .filter() it out"


def _about_header(table: Table) -> Iterator[str]:
    header = table.header
    confirm = f"skip_lines={header.start.line - 1} to confirm"
    numbered = [str(number) for number in range(header.width)]  # As pandas names columns.
    if table.at:
        yield (
            f"took line {header.start.line} for the header, and left out "
            f"{quoted(table.rows[0].text)} above it as a title; pass {confirm}, or 0 to leave out "
            "nothing"
        )
    elif any(map(is_value, header.cells)) and header.cells not in (numbered, ["", *numbered[:-1]]):
        yield (
            f"took {_named(header)} for the header, though it has numbers; pass names=[...] if "
            f"the file has no header, or {confirm}"
        )
    elif header.width == 1 and len(table.body) > 1:
        lower = Table(table.delimiter, table.rows, 1)
        if lower.header.could_be_header and (lower.follows_gap or lower.heads_values):
            yield (
                f"took {_named(header)} for the header; pass "
                f"skip_lines={lower.header.start.line - 1} if it is a title, or {confirm}"
            )


def _joins_rows(row: Row, table: Table) -> bool:
    """Whether two stray quotes may have made one row of several, as in a TSV of sentences."""
    lines = _LINE.findall(row.text)
    widths = {line.count(table.delimiter) + 1 for line in lines}
    return len(lines) > 1 and table.header.width > 1 and widths == {table.header.width}


def _has_units(table: Table) -> bool:
    """Whether the first row has only words, some of them above numbers."""
    if len(table.body) < 3:
        return False
    first, *others = table.body
    columns = zip(first.cells, *(row.cells for row in others), strict=False)
    return not any(map(is_value, first.cells)) and any(
        word and all(map(is_value, below)) for word, *below in columns
    )


def _named(row: Row) -> str:
    return f"line {row.start.line}, {quoted(row.text)},"
