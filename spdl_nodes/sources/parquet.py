"""`read_parquet`."""

from collections.abc import Iterable
from typing import Any, Unpack

from spdl_nodes.io._extras import require
from spdl_nodes.nodes.node import Node
from spdl_nodes.sources.reader import ReaderOptions
from spdl_nodes.sources.table_files import TableFiles
from spdl_nodes.sources.table_reader import TableSettings
from spdl_nodes.storage import Paths


def read_parquet(
    paths: Paths,
    columns: Iterable[str] | None = None,
    *,
    filters: Any = None,
    batch_size: int | None = None,
    shuffle_rows: bool | int | None = None,
    drop_last: bool = False,
    schema: Any = None,
    **options: Unpack[ReaderOptions],
) -> Node[Any]:
    """Give a dict for each row of Parquet files, or Arrow record batches of `batch_size` rows.

    A later `.shuffle()` permutes the row groups and mixes the rows of several. A later `.shard()`
    gives each rank an equal run of the row groups. See docs/tables.md.

        sn.read_parquet("clicks/", filters=[("day", "<", 23)], batch_size=8192).shuffle().shard()

    Args:
        paths: A path, folder, URL, glob or brace pattern, or a list of them.
        columns: The only columns to read, in the order to give them.
        filters: A `pyarrow.compute` expression, or tuples as for `pyarrow.parquet.read_table`.
        batch_size: All batches but the last have this many rows, across row groups and files.
        shuffle_rows: True shuffles, as `.shuffle()` does; a number also says how many rows are
            mixed at a time. With False, a `.shuffle()` permutes only the row groups.
        drop_last: Leave out a last batch that is short.
        schema: A `pyarrow.Schema` to cast all files to. A column that a file lacks is null.
        options: Those of every reader: `indexed`, `on_error`, `interleave`, `storage_options`,
            `retries`, `cache_dir` and `cache_bytes`. See docs/readers.md.
    """
    require("pyarrow", "tables", "read_parquet")
    from spdl_nodes.sources.parquet_format import ParquetGroups, ParquetStream
    from spdl_nodes.sources.table_schema import Choice

    table = TableSettings("read_parquet", batch_size, shuffle_rows, drop_last, options)
    choice = Choice(columns, filters, schema)
    files = TableFiles(paths, table.storage, (".parquet", ".parq", ".pq", ".parquet.gzip"))
    if table.streams(files.compression()):
        return table.over_stream(files, ParquetStream(files, choice, table.skips_damage))
    return table.over_groups(ParquetGroups(files, choice, table.skips_damage))
