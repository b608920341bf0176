"""`read_tfrecord`."""

from collections.abc import Mapping
from typing import Any, Unpack

from spdl_nodes.nodes.node import Node
from spdl_nodes.sources.reader import ReaderOptions, read_files
from spdl_nodes.sources.tfrecord_format import TFRecordFormat
from spdl_nodes.storage import Paths


def read_tfrecord(
    paths: Paths,
    features: Mapping[str, type] | None = None,
    *,
    parse: bool = True,
    max_bytes: int | None = None,
    **options: Unpack[ReaderOptions],
) -> Node[Any]:
    """Give the features of each `tf.train.Example` in TFRecord files, after checking its checksums.

    A feature is a list of bytes, or a float32 or int64 array. Local, uncompressed files are
    indexed, and others stream. See docs/archives.md.

        sn.read_tfrecord("train-*", {"image": bytes, "label": int}).batch(64).fields(image=[...])

    Args:
        paths: A path, URL, glob or brace pattern, or a list of them.
        features: The only features to give, which each record must have: `bytes`, `str`, `int` or
            `float` for one that holds one value, and `list` for whatever is stored.
        parse: False gives each record's bytes.
        max_bytes: The most that one record may inflate to.
        options: Those of every reader: `indexed`, `on_error`, `interleave`, `storage_options`,
            `retries`, `cache_dir` and `cache_bytes`. See docs/readers.md.
    """
    return read_files(paths, TFRecordFormat(features, parse, max_bytes), **options)
