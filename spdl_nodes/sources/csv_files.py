"""`read_csv`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.nodes.node import Node
from spdl_nodes.sources.columns import chosen_columns, column_names
from spdl_nodes.sources.csv_format import CsvFormat
from spdl_nodes.sources.csv_values import TYPES, Notation
from spdl_nodes.sources.reader import ReaderOptions
from spdl_nodes.sources.text_options import rows_or_batches
from spdl_nodes.storage import Paths


def read_csv(
    paths: Paths,
    columns: Iterable[str] | None = None,
    *,
    types: Mapping[str, type] | None = None,
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    quote: str | None = '"',
    skip_lines: int | None = None,
    skip_blank: bool = True,
    decimal: str | None = None,
    thousands: str | None = None,
    date_format: str | None = None,
    nulls: Sequence[str] = (),
    encoding: str | None = None,
    max_bytes: int | None = None,
    batch_size: int | None = None,
    shuffle_rows: bool | int | None = None,
    drop_last: bool = False,
    **options: Unpack[ReaderOptions],
) -> Node[Any]:
    """Give a dict for each row of CSV or TSV files. Values are strings, unless `types` says not.

    Each file's delimiter and header are found from its first rows, and a file that reads well in
    two ways is an error that names the option to pass. Local, uncompressed files are indexed, and
    others stream. A bad row is an error with its line number, which `on_error="skip"` lists in
    `node.failures()`. See docs/text_files.md.

        sn.read_csv("reviews-*.csv", ["text", "stars"], types={"stars": int}).shuffle(seed=0)

    Args:
        paths: A path, URL, glob or brace pattern, or a list of them.
        columns: The only columns to give.
        types: `int`, `float`, `bool`, `datetime.date` or `datetime.datetime`, by column. An empty
            field of such a column is None.
        names: The columns of files that have no header.
        delimiter: By default a comma, semicolon, tab or bar, as the file shows.
        quote: None if quotes are plain text, as in many TSV files.
        skip_lines: How many lines lie above the header. By default a title is found and logged.
        skip_blank: False keeps the rows that are only delimiters.
        decimal: The decimal mark of typed columns, "." or ",".
        thousands: What separates thousands in them.
        date_format: For `strptime`; by default dates are in ISO 8601.
        nulls: What else is None in them, such as `["NA"]`.
        encoding: For files without a byte-order mark; by default UTF-8.
        max_bytes: The most that one row may have; by default 1 GiB.
        batch_size: Give Arrow record batches of this many rows. See docs/tables.md for it, and for
            `shuffle_rows` and `drop_last`.
        options: Those of every reader: `indexed`, `on_error`, `interleave`, `storage_options`,
            `retries`, `cache_dir` and `cache_bytes`. See docs/readers.md.
    """
    for option, character in (("delimiter", delimiter), ("quote", quote)):
        _check_character(option, character)
    if delimiter == quote is not None or quote == " ":
        raise ValueError(f"quote cannot be {quote!r}, which is a space or the delimiter")
    if isinstance(nulls, str) or not all(isinstance(null, str) for null in nulls):
        raise TypeError(f"nulls must be a list of strings, got {describe(nulls)}")
    notation = Notation(decimal, thousands, date_format, tuple(sorted(nulls)))
    types = _checked_types(types)
    if notation != Notation() and not set(types.values()) - {str}:
        raise ValueError(
            "decimal=, thousands=, date_format= and nulls= apply to the columns in types=, and "
            "strings stay as they are; pass types={'price': float}, say"
        )
    rows = CsvFormat(
        chosen_columns(columns),
        types,
        notation,
        encoding,
        max_bytes,
        options.get("on_error"),
        delimiter=delimiter,
        quote=None if quote == '"' else quote or "",
        names=column_names("names", names),
        skip_lines=None if skip_lines is None else whole_number("skip_lines", skip_lines),
        skip_blank=None if skip_blank else False,
    )
    return rows_or_batches(paths, rows, batch_size, shuffle_rows, drop_last, None, options)


def _check_character(option: str, character: Any) -> None:
    is_one = isinstance(character, str) and len(character) == 1 and character.isascii()
    if character is not None and not (is_one and character not in "\r\n"):
        raise ValueError(
            f"{option} must be None or one ASCII character, no line end, got {describe(character)}"
        )


def _checked_types(types: Mapping[str, type] | None) -> dict[str, type]:
    if types is None:
        return {}
    if not isinstance(types, Mapping) or not all(
        isinstance(name, str) and any(kind is known for known in TYPES)
        for name, kind in types.items()
    ):
        raise TypeError(
            "types must map column names to str, int, float, bool, datetime.date or "
            f"datetime.datetime, got {describe(types)}; for anything else, use .map(fn, key=name)"
        )
    return dict(types)
