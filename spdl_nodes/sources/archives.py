"""`read_tar` and `read_zip`."""

from typing import Unpack

from spdl_nodes.nodes.node import Node
from spdl_nodes.sources.reader import ReaderOptions, read_files
from spdl_nodes.sources.tar_format import TarFormat
from spdl_nodes.sources.zip_format import ZipFormat
from spdl_nodes.storage import Paths


def read_tar(
    paths: Paths,
    pattern: str = "*",
    *,
    max_bytes: int | None = None,
    **options: Unpack[ReaderOptions],
) -> Node[tuple[str, bytes]]:
    """Give `(name, data)` for each file in tar archives, and for each link to one, in their order.

    Local, uncompressed archives are indexed, and others stream. The metadata that macOS adds is
    left out. See docs/archives.md.

        sn.read_tar("photos-*.tar", "*.jpg").shuffle().map(lambda member: {"image": member[1]})

    Args:
        paths: A path, URL, glob or brace pattern, or a list of them.
        pattern: Which members to give, as in `list_files`.
        max_bytes: The most that one member may inflate to.
        options: Those of every reader: `indexed`, `on_error`, `interleave`, `storage_options`,
            `retries`, `cache_dir` and `cache_bytes`. See docs/readers.md.
    """
    return read_files(paths, TarFormat(pattern, max_bytes), **options)


def read_zip(
    paths: Paths,
    pattern: str = "*",
    *,
    max_bytes: int | None = None,
    **options: Unpack[ReaderOptions],
) -> Node[tuple[str, bytes]]:
    """Like `read_tar`, for ZIP archives. Each member is inflated and checked as it is read.

    A local ZIP is indexed however its members are compressed.

        sn.read_zip("photos.zip", "*.jpg").shuffle().map(lambda member: {"image": member[1]})
    """
    return read_files(paths, ZipFormat(pattern, max_bytes), **options)
