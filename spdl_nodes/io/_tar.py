"""Tar archives: indexed in memory, or streamed."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import _native_formats as native
from spdl_nodes.io._buffers import buffer_or_descriptor, map_open_file
from spdl_nodes.io._compression import (
    BLOCK_BYTES,
    HEAD_BYTES,
    BufferFile,
    Decompressed,
    Readable,
    detect_compression,
    past_inflation_limit,
    read_some,
)
from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._names import PackedNames
from spdl_nodes.io._streams import (
    Rereadable,
    block_size,
    buffer_or_file,
    copy_whole,
    inflating,
    read_item,
)

#: Tells by a member's name whether the caller will use it.
Needs: TypeAlias = Callable[[str], bool]

# After a member this large, the next few headers are read singly. A member's data is then read
# straight into its own bytes, where a block's would have to be copied out.
_LARGE_BYTES, _SINGLE_HEADERS, _HEADER_BYTES = 1 << 16, 8, 512


@dataclass(frozen=True, eq=False)
class TarIndex(PackedNames):
    """The regular files of a tar, and its links to them.

    Member `i` is `buffer[offsets[i] : offsets[i] + sizes[i]]`. A link has its target's place.
    """

    offsets: NDArray[np.int64]
    sizes: NDArray[np.int64]
    #: Where the header after each member starts: the offsets that `stream_tar` gives.
    ends: NDArray[np.int64]
    #: Why the index stops early, if it does. The caller must raise or report it.
    damage: str | None


def _any_name(name: str) -> bool:
    return True


def _unreadable(name: str, link: str | None, offset: int) -> str:
    subject = f"The tar member {name[:200]!r} at offset {offset}"
    if link is None:
        return f"{subject} is sparse; write the archive without --sparse (bsdtar: --no-read-sparse)"
    return (
        f"{subject} is a link to {link[:200]!r}, which leads to nothing in the archive; write the "
        "archive with `tar --dereference --hard-dereference`"
    )


def index_tar(source: Any, needs: Needs = _any_name) -> TarIndex:
    """Index an uncompressed tar without the GIL: a buffer, an open local file or its descriptor.

    A bad header or a cut ends the index there, and is described in `damage`. So is a sparse member
    or a link to nothing, if the caller `needs` it. Directories, links to them and devices are left
    out.
    """
    names, *columns, unreadable, damage = native.tar_index(buffer_or_descriptor(source))
    bounds, offsets, sizes, ends = (np.frombuffer(column, np.int64) for column in columns)
    count = len(sizes)
    for name, link, offset, place in unreadable:
        if needs(name):
            # In a damaged archive a link's target may just be lost, and the damage is the cause.
            is_cause = link is None or damage is None
            count, damage = place, _unreadable(name, link, offset) if is_cause else damage
            break
    packed = np.frombuffer(names, np.uint8), bounds[: count + 1]
    return TarIndex(*packed, offsets[:count], sizes[:count], ends[:count], damage)


def _members_after(
    view: memoryview, offset: int, needs: Needs = _any_name, damage: FormatError | None = None
) -> Iterator[tuple[str, memoryview, int]]:
    index = index_tar(view, needs)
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
    if stop != "end":
        yield map(itemgetter(0, 1), _members_after(view, position))


def _copies_after(
    file: Readable, offset: int, needs: Needs, max_bytes: int | None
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
    for name, member, end in _members_after(view, offset, needs, damage):
        if stream and max_bytes is not None and len(member) > max_bytes:
            raise past_inflation_limit(f"The tar member {name!r}", max_bytes)
        yield name, member.tobytes(), end


def stream_tar(
    file: Readable,
    offset: int = 0,
    *,
    reopen: Callable[[], Readable | None] | None = None,
    needs: Needs = _any_name,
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
        needs: The links and sparse members that it says no to are passed over.
        max_bytes: The most that one member of a compressed `Decompressed` may inflate to.
    """
    return chain.from_iterable(_batches_of_copies(file, offset, reopen, needs, max_bytes))


def _batches_of_copies(
    file: Readable,
    offset: int,
    reopen: Callable[[], Readable | None] | None,
    needs: Needs,
    max_bytes: int | None,
    head: bytes | None = None,
) -> Iterator[Iterable[tuple[str, bytes, int]]]:
    """Given the `head` that was read of it, `file` is the user's own, and its reads are cheap."""
    block, position, ended = head or b"", 0, False  # `block` starts at `offset` in the archive.
    single_headers = 0
    while True:
        members, position, stop, entry = native.tar_copies(block, position, offset, ended)
        if members:
            yield members
        if stop == "end":
            return
        if stop == "header":
            data = read_some(file, _HEADER_BYTES if single_headers else block_size(file, max_bytes))
            offset, block, position, ended = offset + position, block[position:] + data, 0, not data
            single_headers -= bool(single_headers)
        if entry is None:
            continue
        name, is_file, start, size, end = entry
        if stop != "data" and needs(name):
            if stop == "sparse":
                raise FormatError(_unreadable(name, None, offset + position))
            yield _copies_after(
                _reopened(reopen, offset + position), offset + position, needs, max_bytes
            )
            return
        if end <= len(block):
            position = end
            continue
        subject = f"The tar member {name!r} at offset {offset + position}"
        data, missing = b"", end - len(block)
        if stop == "data":
            data = read_item(
                file, memoryview(block)[start : start + size], size, subject, max_bytes
            )
            missing = min(missing, end - start - size)
        if (stop == "data" and len(data) < size) or not _pass_over(file, missing):
            raise FormatError(f"{subject} is cut off; fetch or write the file again")
        offset, block, position = offset + end, b"", 0
        if is_file:
            yield [(name, data, offset)]
        if head is not None and size >= _LARGE_BYTES:
            block, single_headers = read_some(file, _HEADER_BYTES), _SINGLE_HEADERS


def _reopened(reopen: Callable[[], Readable | None] | None, link_offset: int) -> Readable:
    if reopen is None or (whole := reopen()) is None:
        raise FormatError(
            f"The tar has a link at offset {link_offset}, and its stream cannot be read again to "
            "find the target; save it to a file first, or write it with "
            "`tar --dereference --hard-dereference`"
        )
    return whole


def _pass_over(file: Readable, size: int) -> bool:
    """Return whether the file had that many bytes left."""
    while size and (data := read_some(file, min(size, BLOCK_BYTES))):
        size -= len(data)
    return not size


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
    given = BufferFile(source) if isinstance(source, memoryview) else source
    file = Rereadable(given)
    stream = Decompressed(file)

    def reopen() -> Readable | None:
        return Decompressed(file) if file.start_over() else None

    if stream.compression or not file.can_seek:
        return map(itemgetter(0, 1), stream_tar(stream, reopen=reopen, max_bytes=max_bytes))
    # Nothing has to be inflated or kept, so the file is read without those layers.
    head = stream.read(HEAD_BYTES)
    batches = _batches_of_copies(given, 0, reopen, _any_name, max_bytes, head)
    return map(itemgetter(0, 1), chain.from_iterable(batches))
