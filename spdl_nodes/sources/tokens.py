"""`read_tokens`."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.nodes.node import Node
from spdl_nodes.sources.reader import ReaderOptions, read_files
from spdl_nodes.sources.token_format import TokenFormat
from spdl_nodes.storage import Paths


def read_tokens(
    paths: Paths,
    length: int,
    *,
    dtype: DTypeLike | None = None,
    stride: int | None = None,
    **options: Unpack[ReaderOptions],
) -> Node[Any]:
    """Give windows of files of token ids, each an int64 array of `length`.

    A file is raw integers, an NPY array or an llm.c shard. A window lies within one file, so the
    tokens after a file's last whole window are left out. Local, uncompressed files are indexed,
    and others stream. See docs/text_files.md.

        windows = sn.read_tokens("train-*.bin", 1025, stride=1024, dtype="uint16")
        for batch in windows.shuffle(seed=0).shard().batch(8).collate():
            inputs, targets = batch[:, :-1], batch[:, 1:]

    Args:
        paths: A path, URL, glob or brace pattern, or a list of them.
        length: The tokens in a window.
        dtype: The integer type of raw files, which do not say.
        stride: From one window's start to the next one's; by default `length`.
        options: Those of every reader: `indexed`, `on_error`, `interleave`, `storage_options`,
            `retries`, `cache_dir` and `cache_bytes`. See docs/readers.md.
    """
    length = whole_number("length", length, least=1)
    stride = length if stride is None else whole_number("stride", stride, least=1)
    stored = None if dtype is None else _integer_type(dtype)
    return read_files(paths, TokenFormat(length, stride, stored), **options)


def _integer_type(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        if (stored := np.dtype(name)).kind in "iu":
            return stored
    except TypeError:
        pass
    raise TypeError(f"dtype must be an integer type, such as 'uint16', got {describe(dtype)}")
