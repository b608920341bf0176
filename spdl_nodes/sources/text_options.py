"""The options that `read_csv` and `read_jsonl` share."""

from collections.abc import Iterable
from typing import Any

from spdl_nodes.engine.errors import describe
from spdl_nodes.nodes.node import Node
from spdl_nodes.sources.reader import read_files
from spdl_nodes.sources.text_format import TextFormat
from spdl_nodes.storage import Paths


def column_names(option: str, names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    given = [] if isinstance(names, str | set) or not isinstance(names, Iterable) else list(names)
    if not given or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{option} must be a list of column names, got {describe(names)}")
    if len(set(given)) < len(given):
        twice = next(name for name in given if given.count(name) > 1)
        raise ValueError(f"{option} has {twice!r} twice")
    return list(map(str, given))


def rows_or_batches(
    paths: Paths,
    text_format: TextFormat,
    batch_size: int | None,
    shuffle_rows: bool | int | None,
    drop_last: bool,
    schema: Any,
    options: Any,
) -> Node[Any]:
    if batch_size is not None:
        from spdl_nodes.sources.table_text import read_text_table

        return read_text_table(
            paths, text_format, batch_size, shuffle_rows, drop_last, schema, **options
        )
    given = {"shuffle_rows": shuffle_rows, "drop_last": drop_last, "schema": schema is not None}
    for option, value in given.items():
        if value:
            instead = "; to shuffle single rows, use .shuffle()" if option == "shuffle_rows" else ""
            raise ValueError(f"{option}= is for record batches, so it needs batch_size={instead}")
    return read_files(paths, text_format, **options)
