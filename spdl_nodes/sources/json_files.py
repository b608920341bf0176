"""`read_jsonl` and `read_json`."""

from collections.abc import Iterable
from typing import Any, Unpack

from spdl_nodes.nodes.node import Node
from spdl_nodes.sources.columns import chosen_columns
from spdl_nodes.sources.json_format import JsonFormat, JsonLinesFormat
from spdl_nodes.sources.reader import ReaderOptions, read_files
from spdl_nodes.sources.text_options import rows_or_batches
from spdl_nodes.storage import Paths


def read_jsonl(
    paths: Paths,
    columns: Iterable[str] | None = None,
    *,
    encoding: str | None = None,
    max_bytes: int | None = None,
    batch_size: int | None = None,
    shuffle_rows: bool | int | None = None,
    drop_last: bool = False,
    schema: Any = None,
    **options: Unpack[ReaderOptions],
) -> Node[Any]:
    """Give the JSON value on each line, as `json.loads` does. Blank lines are left out.

    Local, uncompressed files are indexed, so that `.shuffle()` draws from all their lines, and
    others stream. A bad line is an error with its number, which `on_error="skip"` lists in
    `node.failures()`. See docs/text_files.md.

        sn.read_jsonl("c4/*.json.gz", ["text"]).shuffle(seed=0).shard()

    Args:
        paths: A path, URL, glob or brace pattern, or a list of them.
        columns: The only keys to give. One that a record lacks is None.
        encoding: For files without a byte-order mark; by default UTF-8.
        max_bytes: The most that one line may have; by default 1 GiB.
        batch_size: Give Arrow record batches of this many rows. See docs/tables.md for it, and for
            `shuffle_rows`, `drop_last` and `schema`.
        options: Those of every reader: `indexed`, `on_error`, `interleave`, `storage_options`,
            `retries`, `cache_dir` and `cache_bytes`. See docs/readers.md.
    """
    lines = JsonLinesFormat(chosen_columns(columns), encoding, max_bytes, options.get("on_error"))
    return rows_or_batches(paths, lines, batch_size, shuffle_rows, drop_last, schema, options)


def read_json(
    paths: Paths,
    *,
    whole: bool = False,
    encoding: str | None = None,
    max_bytes: int | None = None,
    **options: Unpack[ReaderOptions],
) -> Node[Any]:
    """Give the value in each JSON file or, if that is an array, its elements.

    An array is indexed or streamed as lines are, so it need not fit in memory.
    See docs/text_files.md.

        sn.read_json("instructions.json").shuffle(seed=0)
        sn.read_json("squad.json").flat_map(lambda document: document["data"])

    Args:
        paths: A path, URL, glob or brace pattern, or a list of them.
        whole: Give one item for each file, even if it is an array.
        encoding: For files without a byte-order mark; by default UTF-8.
        max_bytes: The most that one item's text may have; by default 1 GiB.
        options: Those of every reader: `indexed`, `on_error`, `interleave`, `storage_options`,
            `retries`, `cache_dir` and `cache_bytes`. See docs/readers.md.
    """
    files = JsonFormat(encoding, max_bytes, options.get("on_error"), whole=bool(whole) or None)
    return read_files(paths, files, **options)
