"""`read_webdataset`."""

import re
from typing import Any, Literal, Unpack

from spdl_nodes.nodes.node import Node
from spdl_nodes.sources.reader import ReaderOptions, read_files
from spdl_nodes.sources.webdataset_format import WebDatasetFormat
from spdl_nodes.storage import Paths


def read_webdataset(
    paths: Paths,
    *,
    split: Literal["first", "last"] | re.Pattern[str] = "first",
    max_bytes: int | None = None,
    **options: Unpack[ReaderOptions],
) -> Node[dict[str, Any]]:
    """Give a dict for each sample of WebDataset shards: `"__key__"`, and bytes for each extension.

    Local, uncompressed shards are indexed, so they have a `len`, shuffle as a whole and resume on
    any world size. Others stream. `.fields` decodes the usual extensions. See docs/archives.md.

        sn.read_webdataset("train-{000..127}.tar").shuffle().shard().batch(64).fields(jpg=[...])

    Args:
        paths: A path, URL, glob or brace pattern, or a list of them.
        split: The dot of the base name at which the key ends, or a compiled regular expression
            whose two groups are a whole name's key and field. Fields are in lower case.
        max_bytes: The most that one member of a compressed shard may inflate to.
        options: Those of every reader: `indexed`, `on_error`, `interleave`, `storage_options`,
            `retries`, `cache_dir` and `cache_bytes`. See docs/readers.md.
    """
    return read_files(paths, WebDatasetFormat(split, max_bytes), **options)
