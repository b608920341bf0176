"""Tar archives: indexed in memory, or streamed."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import _native_formats as native
from spdl_nodes.io._buffers import buffer_or_descriptor, map_open_file
from spdl_nodes.io._compression import (
    HEAD_BYTES,
    BufferFile,
    Decompressed,
    Readable,
    detect_compression,
    past_inflation_limit,
    read_some,
    read_up_to,
)
from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._names import NamedMembers
from spdl_nodes.io._streams import (
    Rereadable,
    block_size,
    buffer_or_file,
    copy_whole,
    inflating,
    read_item,
)


@dataclass(frozen=True, eq=False)
class TarIndex(NamedMembers):
    """The regular files of a tar, and its links to them.

    Member `i` is `buffer[offsets[i] : offsets[i] + sizes[i]]`. A link has its target's place.
    """

    offsets: NDArray[np.int64]
    sizes: NDArray[np.int64]
    #: Where the header after each member starts: the offsets that `stream_tar` gives.
    ends: NDArray[np.int64]
    #: Why the index stops early, if it does. The caller must raise or report it.
    damage: str | None


def index_tar(source: Any) -> TarIndex:
    """Index an uncompressed tar without the GIL: a buffer, an open local file or its descriptor.

    A bad header, a cut, a sparse member or a link to nothing ends the index there, and is
    described in `damage`. Directories, links to directories and devices are left out.
    """
    names, *columns, damage = native.tar_index(buffer_or_descriptor(source))
    name_offsets, offsets, sizes, ends = (np.frombuffer(column, np.int64) for column in columns)
    return TarIndex(np.frombuffer(names, np.uint8), name_offsets, offsets, sizes, ends, damage)


def _members_after(
    view: memoryview, offset: int, damage: FormatError | None = None
) -> Iterator[tuple[str, memoryview, int]]:
    index = index_tar(view)
    for number in range(int(index.ends.searchsorted(offset, "right")), len(index)):
        start = int(index.offsets[number])
        data = view[start : start + int(index.sizes[number])]
        yield index.name(number), data, int(index.ends[number])
    if damage or index.damage:
        raise damage or FormatError(index.damage)


def _batches_of_views(view: memoryview) -> Iterator[Iterable[tuple[str, memoryview]]]:
    position, stop = 0, "more"
    while stop == "more":
        members, position, stop, _ = native.tar_views(view, position)
        yield members
    if stop == "link":
        yield map(itemgetter(0, 1), _members_after(view, position))


def _copies_after(
    file: Readable, offset: int, max_bytes: int | None
) -> Iterator[tuple[str, bytes, int]]:
    """A link's target may lie anywhere, so the archive is set down in a temporary file."""
    stream, damage = inflating(file), None
    with tempfile.TemporaryFile() as spool:
        try:
            copy_whole(file, spool, "The tar, which holds a link,", max_bytes)
        except FormatError as error:
            damage = error
        except OSError as error:
            error.add_note(f"The tar holds a link, so it was being copied to {tempfile.tempdir}")
            raise
        spool.seek(0)
        view = map_open_file(spool)
    for name, member, end in _members_after(view, offset, damage):
        if stream and max_bytes is not None and len(member) > max_bytes:
            raise past_inflation_limit(f"The tar member {name!r}", max_bytes)
        yield name, member.tobytes(), end


def stream_tar(
    file: Readable,
    offset: int = 0,
    *,
    reopen: Callable[[], Readable | None] | None = None,
    max_bytes: int | None = None,
) -> Iterator[tuple[str, bytes, int]]:
    """Yield `(name, data, resume_offset)` for the members that `index_tar` would list.

    Damage raises `FormatError`, after the members before it. `file` is read to its end, so that a
    compressed one's checksum is checked.

    Args:
        file: Gives the tar's uncompressed bytes from `offset` on, as a `Decompressed` does.
        offset: 0, or a `resume_offset`, which counts uncompressed bytes.
        reopen: Gives the uncompressed bytes again, from 0; the caller closes what it opens. It is
            called only at the first link. The archive is then copied to a temporary file, and
            the rest is served from there. Without it, a link raises.
        max_bytes: The most that one member of a compressed `Decompressed` may inflate to.
    """
    return chain.from_iterable(_batches_of_copies(file, offset, reopen, max_bytes))


def _batches_of_copies(
    file: Readable, offset: int, reopen: Callable[[], Readable | None] | None, max_bytes: int | None
) -> Iterator[Iterable[tuple[str, bytes, int]]]:
    block, position, ended = b"", 0, False  # `block` starts at `offset` in the archive.
    while True:
        members, position, stop, entry = native.tar_copies(block, position, offset, ended)
        yield members
        if stop == "end":
            return
        if stop == "link":
            if reopen is None or (whole := reopen()) is None:
                raise FormatError(
                    f"The tar has a link at offset {offset + position}, and its stream cannot be "
                    "read again to find the target; save it to a file first, or write it with "
                    "`tar --dereference --hard-dereference`"
                )
            yield _copies_after(whole, offset + position, max_bytes)
            return
        if stop == "header":
            data = read_some(file, block_size(file, max_bytes))
            offset, block, position, ended = offset + position, block[position:] + data, 0, not data
        elif entry:
            name, is_file, start, size, end = entry
            subject = f"The tar member {name!r} at offset {offset + position}"
            begun = memoryview(block)[start:][:size]
            data = read_item(file, begun, size, subject, max_bytes)
            missing = end - max(len(block), start + size)
            if len(data) < size or len(read_up_to(file, missing)) < missing:
                raise FormatError(f"{subject} is cut off; fetch or write the file again")
            offset, block, position = offset + end, b"", 0
            if is_file:
                yield [(name, data, offset)]


def iter_tar(
    buf_or_file: Any, *, max_bytes: int | None = None
) -> Iterator[tuple[str, memoryview | bytes]]:
    """Yield `(name, data)` for each regular file of a tar, and for each link to one.

    An uncompressed buffer or `File` gives views. A binary file-like, which need not seek, and a
    tar compressed with gzip, bz2, xz or zstd give `bytes`. Damage, a sparse member and a link to
    nothing raise `FormatError` with their offset, after the members before them.

    >>> import io, tarfile
    >>> with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as tar:
    ...     tar.addfile(tarfile.TarInfo("empty.txt"))
    >>> list(sn.io.iter_tar(file.getvalue()))
    [('empty.txt', b'')]

    Args:
        max_bytes: The most that one member of a compressed tar may inflate to. By default 1 GiB,
            or 100 times its compressed size.
    """
    source = buffer_or_file(buf_or_file)
    if isinstance(source, memoryview) and not detect_compression(source[:HEAD_BYTES]):
        return chain.from_iterable(_batches_of_views(source))
    file = Rereadable(BufferFile(source) if isinstance(source, memoryview) else source)
    members = stream_tar(
        Decompressed(file),
        reopen=lambda: Decompressed(file) if file.start_over() else None,
        max_bytes=max_bytes,
    )
    return map(itemgetter(0, 1), members)
