"""Tells from a container's own sizes that its end is missing. FFmpeg would just stop early."""

import struct
from collections.abc import Iterator

from spdl_nodes.io import FormatError
from spdl_nodes.media._source import Source

_FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"wide", b"free")
_MEDIA_BOXES = (b"moov", b"mdat", b"moof")
_EBML, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675
_TS_PACKET = 188


def refuse_cut_off(source: Source) -> None:
    """Raise `FormatError` if an MP4, Matroska, AVI or MPEG-TS file is shorter than it says."""
    if not source.has_known_header:
        return
    head = bytes(source.read_at(0, 2 * _TS_PACKET + 1))
    if is_mp4(head):
        size = max((end for kind, _, end in top_boxes(source) if kind in _MEDIA_BOXES), default=0)
    elif head[:4] == _EBML.to_bytes(4):
        size = _matroska_size(source)
    elif head[:4] == b"RIFF" and head[8:12] == b"AVI ":
        size = _avi_size(source)
    elif head[::_TS_PACKET] == b"GGG":
        size = source.size + -source.size % _TS_PACKET
    else:
        return
    if size > source.size:
        raise cut_off(source, size)


def cut_off(source: Source, size: int) -> FormatError:
    return FormatError(
        f"{source.name} is cut off: it has {source.size} bytes of at least {size}; fetch it again, "
        "or keep what is there with 'ffmpeg -i IN -c copy OUT'"
    )


def _parts(source: Source) -> range:
    """How many of a file's parts are walked. Each costs a read, which may be a request."""
    return range(20_000 if isinstance(source.content, str | memoryview) else 64)


def is_mp4(head: bytes | memoryview) -> bool:
    return bytes(head[4:8]) in _FIRST_BOXES


def top_boxes(source: Source) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type of an MP4's first boxes, and where their contents start and end."""
    at = 0
    for _ in _parts(source):
        if len(header := source.read_at(at, 16)) < 8:
            return
        size, kind = struct.unpack_from(">I4s", header)
        start = at + 8
        if size == 1:
            size, start = max(int.from_bytes(header[8:]), 16), at + 16
        at = at + size if size else source.size
        if at < start:
            return
        yield kind, start, at


def _matroska_size(source: Source) -> int:
    at = 0
    for _ in _parts(source):
        header = bytes(source.read_at(at, 12))
        if not header or header[0] < 0x10:
            break
        id_bytes = 9 - header[0].bit_length()
        if len(header) <= id_bytes:
            return at + id_bytes + 1
        if (size_bytes := 9 - header[id_bytes].bit_length()) > 8:
            break
        kind, unknown = int.from_bytes(header[:id_bytes]), (1 << 7 * size_bytes) - 1
        size = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) & unknown
        at += id_bytes + size_bytes
        # A live recording does not know these sizes, so its parts are walked instead.
        if size != unknown or kind not in (_SEGMENT, _CLUSTER):
            at += size
            if kind == _SEGMENT:
                break
    return at


def _avi_size(source: Source) -> int:
    at = end = 0
    while (header := bytes(source.read_at(at, 8)))[:4] == b"RIFF":
        # A writer that cannot seek leaves the size at one of these.
        if (size := int.from_bytes(header[4:], "little")) in (0, 0xFFFFFFFF):
            break
        end = at + 8 + size
        at = end + size % 2
    return end
