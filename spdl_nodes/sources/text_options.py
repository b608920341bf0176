"""`read_csv` and `read_jsonl` give rows, or with `batch_size=` Arrow record batches."""

from typing import Any

from spdl_nodes.nodes.node import Node
from spdl_nodes.sources.reader import read_files
from spdl_nodes.sources.text_format import TextFormat
from spdl_nodes.storage import Paths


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
