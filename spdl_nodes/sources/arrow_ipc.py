"""`read_arrow`."""

from collections.abc import Iterable
from typing import Any, Unpack

from spdl_nodes.io._arrow import is_table
from spdl_nodes.io._compression import detect_compression
from spdl_nodes.io._extras import require
from spdl_nodes.nodes.hf_datasets import is_hf_dataset
from spdl_nodes.nodes.node import Node
from spdl_nodes.sources.reader import ReaderOptions
from spdl_nodes.sources.table_files import TableFiles
from spdl_nodes.sources.table_reader import TableSettings


def read_arrow(
    paths: Any,
    columns: Iterable[str] | None = None,
    *,
    filters: Any = None,
    batch_size: int | None = None,
    shuffle_rows: bool | int | None = None,
    drop_last: bool = False,
    schema: Any = None,
    **options: Unpack[ReaderOptions],
) -> Node[Any]:
    """Like `read_parquet`, for Arrow's file and stream formats, and so for Feather version 2.

    In place of paths it also takes a `pyarrow.Table`, or a Hugging Face `Dataset`, whose stored
    columns it gives undecoded. Remote and compressed files stream. See docs/tables.md.

        sn.read_arrow("data-*.arrow", ["input_ids"], batch_size=1024).shuffle().shard()
    """
    require("pyarrow", "tables", "read_arrow")
    from spdl_nodes.sources.arrow_format import ArrowGroups, ArrowStream, MemoryGroups
    from spdl_nodes.sources.table_schema import Choice

    table = TableSettings("read_arrow", batch_size, shuffle_rows, drop_last, options)
    choice = Choice(columns, filters, schema)
    if is_table(paths) or is_hf_dataset(paths):
        return table.over_groups(MemoryGroups(paths, choice))
    files = TableFiles(paths, table.storage, (".arrow", ".arrows", ".feather", ".ipc"))
    if table.streams(files.obstacle(detect_compression)):
        return table.over_stream(files, ArrowStream(files, choice, table.skips_damage))
    return table.over_groups(ArrowGroups(files, choice, table.skips_damage))
