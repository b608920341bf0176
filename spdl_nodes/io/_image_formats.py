"""Tells image formats apart, and trims their containers to the first frame's pixels.

torchcodec decodes every frame and always applies the EXIF orientation. Trimming avoids both, and
finds the cut-off files that its decoders would accept.
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from spdl_nodes.io._errors import FormatError

HEADER_BYTES = 64
PNG_SIZE_BYTES = 24

EXTENSIONS = frozenset(
    f".{name}"
    for names in (
        ("jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "gif", "avif", "heic", "heif"),
        ("bmp", "pbm", "pgm", "ppm", "pnm", "tif", "tiff"),
    )
    for name in names
)

_SIGNATURES = {
    name: re.compile(pattern, re.DOTALL)
    for name, pattern in {
        "JPEG": rb"\xff\xd8\xff",
        "PNG": rb"\x89PNG\r\n\x1a\n",
        "WebP": rb"RIFF.{4}WEBP",
        "GIF": rb"GIF8[79]a",
        "AVIF": rb"....ftyp(....)*?avi[fs]",
        "HEIC": rb"....ftyp(....)*?(hei[cxms]|hev[cx]|m[is]f1)",
        "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
        "PPM": rb"P[1-6]\s+[#\d]",
        "TIFF": rb"II[*+]\0|MM\0[*+]",
    }.items()
}


def detect_format(data: bytes | memoryview) -> str | None:
    header = bytes(data[:HEADER_BYTES])
    return next((name for name, pattern in _SIGNATURES.items() if pattern.match(header)), None)


def _take(data: memoryview, start: int, size: int) -> memoryview:
    if start + size > len(data):
        raise FormatError("the file is cut off; replace or remove it")
    return data[start : start + size]


def png_size(start: memoryview) -> tuple[int, int] | None:
    """Return the (height, width) in a file's first `PNG_SIZE_BYTES`, or None if it is no PNG."""
    if (
        detect_format(start) != "PNG"
        or len(start) < PNG_SIZE_BYTES
        or bytes(start[12:16]) != b"IHDR"
    ):
        return None
    width, height = struct.unpack_from(">II", start, 16)
    return (height, width) if 0 < width < 2**31 and 0 < height < 2**31 else None


def trim_png(data: memoryview, keep_orientation: bool, keep_alpha: bool) -> bytearray:
    """Drop the chunks that do not affect pixels. libpng prints warnings about some of them."""
    wanted = {b"IHDR", b"PLTE", b"IDAT", b"IEND"}
    if keep_alpha:
        wanted.add(b"tRNS")
    if keep_orientation:
        wanted |= {b"eXIf", b"tEXt", b"zTXt", b"iTXt"}
    trimmed, at, kind = bytearray(data[:8]), 8, b""
    while kind != b"IEND":
        size, kind = struct.unpack(">I4s", _take(data, at, 8))
        chunk = _take(data, at, 12 + size)
        if kind in wanted:
            trimmed += chunk
        at += len(chunk)
    return trimmed


def trim_webp(data: memoryview, keep_orientation: bool) -> bytearray:
    end = len(_take(data, 0, 8 + int.from_bytes(data[4:8], "little")))
    dropped = set() if keep_orientation else {b"EXIF"}
    trimmed, at = bytearray(data[:12]), 12
    while at + 8 <= end:
        kind, size = struct.unpack_from("<4sI", data, at)
        chunk = _take(data, at, 8 + size)
        if kind not in dropped:
            trimmed += chunk
            trimmed += bytes(size % 2)
        if kind == b"ANMF":
            dropped.add(kind)
        at += len(chunk) + size % 2
    trimmed[4:8] = struct.pack("<I", len(trimmed) - 8)
    return trimmed


def check_boxes(data: memoryview) -> None:
    """Raise if an AVIF or HEIC file ends inside one of its boxes."""
    at = 0
    while at + 8 <= len(data):
        size = int.from_bytes(data[at : at + 4], "big")
        if size == 1:
            size = int.from_bytes(_take(data, at + 8, 8), "big")
        if size < 8:  # The box runs to the end of the file.
            return
        at += len(_take(data, at, size))


def strip_jpeg_exif(data: memoryview) -> bytearray:
    """Hide the EXIF segments, and end the file in case it is cut off."""
    stripped, at = bytearray(data), 2
    while (at := stripped.find(0xFF, at)) >= 0 and at + 4 <= len(stripped):
        marker = stripped[at + 1]
        if marker == 0xDA:  # Start of scan.
            break
        if marker == 0xE1:  # APP1 becomes a comment.
            stripped[at + 1] = 0xFE
        has_length = 0xC0 <= marker < 0xFF and not 0xD0 <= marker <= 0xD9
        at += 2 + int.from_bytes(stripped[at + 2 : at + 4], "big") if has_length else 1
    stripped += b"\xff\xd9"
    return stripped


class GifFrame(NamedTuple):
    """A GIF's first frame, taken apart."""

    screen: tuple[int, int]
    left: int
    top: int
    palette: bytes
    transparent_index: int | None
    #: A GIF of the frame alone, whose grey levels are the palette indices.
    indices: bytearray


GREY_PALETTE = bytes(level for level in range(256) for _ in range(3))


def _gif_palette(data: memoryview, at: int, flags: int) -> bytes:
    return bytes(_take(data, at, 3 * (2 << (flags & 7)))) if flags & 0x80 else b""


def _skip_gif_sub_blocks(data: memoryview, at: int) -> int:
    while size := _take(data, at, 1)[0]:
        at += 1 + size
    return at + 1


def _gif_frames(data: memoryview) -> Iterator[GifFrame]:
    screen_width, screen_height, flags = struct.unpack("<HHB2x", _take(data, 6, 7))
    global_palette = _gif_palette(data, 13, flags)
    at, transparent_index = 13 + len(global_palette), None
    while (introducer := bytes(_take(data, at, 1))) != b";":
        at += 1
        if introducer == b"!":
            if _take(data, at, 1)[0] == 0xF9:  # Graphic control.
                flags, index = struct.unpack("<B2xB", _take(data, at + 2, 4))
                transparent_index = index if flags & 1 else None
            at = _skip_gif_sub_blocks(data, at + 1)
        elif introducer == b",":
            left, top, width, height, flags = struct.unpack("<4HB", _take(data, at, 9))
            palette = _gif_palette(data, at + 9, flags)
            start = at + 9 + len(palette)
            at = _skip_gif_sub_blocks(data, start + 1)
            header = struct.pack("<6sHHB2x", b"GIF89a", width, height, 0xF7) + GREY_PALETTE
            descriptor = struct.pack("<c4HB", b",", 0, 0, width, height, flags & 0x40)
            yield GifFrame(
                screen=(max(screen_width, left + width), max(screen_height, top + height)),
                left=left,
                top=top,
                palette=palette or global_palette or GREY_PALETTE,
                transparent_index=transparent_index,
                indices=bytearray().join((header, descriptor, data[start:at], b";")),
            )


def first_gif_frame(data: memoryview) -> GifFrame:
    frames = _gif_frames(data)
    first = next(frames, None)
    if first is None:
        raise FormatError("the GIF has no frame; replace or remove it")
    for _ in frames:  # A cut may lie in any of them.
        pass
    return first
