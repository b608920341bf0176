"""What an audio file's first and last bytes say. FFmpeg would just stop where a file is cut off."""

import re
from dataclasses import dataclass

from spdl_nodes.media._cut_off import cut_off, refuse_cut_off
from spdl_nodes.media._source import Source

_OGG_PAGE, _OGG_HEADER, _LARGEST_OGG_PAGE = b"OggS\0", 27, 65_307
#: What writers leave for a size when they cannot seek back, or anything larger.
_UNKNOWN_SIZE = 0x7F00_0000
_ID3V1_SIZE = 128
#: An ID3v2 tag, and an ID3v1 tag that a frame follows.
_INNER_TAGS = (
    re.compile(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", re.S),
    re.compile(rb"TAG.{125}\xff[\xe0-\xff]", re.S),
)
_MOST_MP3_BYTES_A_SECOND = 40_000
_PIECE = 1 << 20


@dataclass(frozen=True)
class Header:
    #: "wav", "flac", "mpeg" (bare MP3), "ogg", "aiff", "broadcast" (bare AAC or AC-3, or MPEG-TS,
    #: which may change their format anywhere), "pcm" (bare samples), or "" for any other.
    kind: str
    #: The offset of the magic number, past any ID3 tags.
    start: int
    #: FFmpeg's duration is the header's word and no guess.
    states_length: bool
    allows_truncated: bool
    #: An MP3 that is as large as its header says, so no other has been joined to it.
    is_one_mp3: bool

    @property
    def has_clock(self) -> bool:
        """Without one, time 0 is the first sample. FFmpeg would count an MP3's priming."""
        return self.kind != "mpeg"

    @property
    def counts_samples(self) -> bool:
        return self.kind not in ("broadcast", "")


def read_header(source: Source, allow_truncated: bool) -> Header:
    if source.demuxing is not None and not source.has_known_header:
        return Header("pcm" if source.demuxing.is_pcm else "", 0, False, allow_truncated, False)
    start = 0
    while (head := bytes(source.read_at(start, 64)))[:3] == b"ID3" and len(head) >= 10:
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[9:5:-1]))
        start += 10 + size + (10 if head[5] & 0x10 else 0)
    kind = _kind(head)
    states_length = kind == "mpeg" and _xing_fields(head)[0] > 0
    if kind == "flac":
        states_length = int.from_bytes(head[21:26]) & (1 << 36) - 1 > 0
    states_length &= not allow_truncated
    extra = source.size - start - _xing_fields(head)[1]
    is_one_mp3 = kind == "mpeg" and states_length and extra <= _ID3V1_SIZE
    return Header(kind, start, states_length, allow_truncated, is_one_mp3)


def _kind(head: bytes) -> str:
    if head[:4] in (b"RIFF", b"RIFX", b"RF64", b"BW64") and head[8:12] == b"WAVE":
        return "wav"
    if head[:4] == b"FORM" and head[8:11] == b"AIF":
        return "aiff"
    # Layer 0 would be AAC.
    if len(head) > 1 and head[0] == 0xFF and head[1] >= 0xE0 and head[1] & 0x06:
        return "mpeg"
    if head.startswith((b"\xff", b"\x0b\x77", b"G")):
        return "broadcast"
    return {b"fLaC": "flac", b"OggS": "ogg"}.get(head[:4], "")


def refuse_missing_end(source: Source, header: Header) -> None:
    if header.allows_truncated:
        return
    head, size = bytes(source.read_at(header.start, 64)), 0
    if header.kind == "mpeg":
        # Encoders differ on whether tags count.
        size = _xing_fields(head)[1] - _ID3V1_SIZE
    elif header.kind == "ogg":
        size = _ogg_size(source)
    elif header.kind in ("wav", "aiff"):
        stated = int.from_bytes(head[4:8], "little" if head[:4] == b"RIFF" else "big")
        size = stated if stated < _UNKNOWN_SIZE else 0
    elif not header.counts_samples:
        refuse_cut_off(source)
    if size > source.size:
        raise cut_off(source, size)


def is_joined(source: Source, header: Header, seconds: float) -> bool:
    """Whether another file may have been appended before this time. Timestamps miscount there."""
    if header.kind == "ogg":
        serials = re.findall(rb"OggS\0\x02.{8}(.{4})", source.read_at(0, 4096), re.S)
        tail = _ogg_tail(source)
        return tail[tail.rfind(_OGG_PAGE) :][14:18] not in serials
    if header.kind != "mpeg" or header.is_one_mp3:
        return False
    end = min(header.start + int(seconds * _MOST_MP3_BYTES_A_SECOND), source.size)
    pieces = (
        source.read_at(at, min(_PIECE, end - at) + 2 * _ID3V1_SIZE)
        for at in range(header.start, end, _PIECE)
    )
    return any(tag.search(piece) for piece in pieces for tag in _INNER_TAGS)


def _xing_fields(head: bytes) -> tuple[int, int]:
    """Return the frames and bytes that an MP3's first frame promises, or 0 for each."""
    for at in (13, 21, 36):  # By version and channel count.
        if head[at : at + 4] in (b"Xing", b"Info") and len(head) >= at + 16:
            has_frames, has_bytes = head[at + 7] & 1, head[at + 7] >> 1 & 1
            frames, size = (head[at + skip : at + skip + 4] for skip in (8, 8 + 4 * has_frames))
            return int.from_bytes(frames) * has_frames, int.from_bytes(size) * has_bytes
    return 0, 0


def _ogg_tail(source: Source) -> bytes:
    return bytes(source.read_at(max(source.size - _LARGEST_OGG_PAGE, 0), _LARGEST_OGG_PAGE))


def _ogg_size(source: Source) -> int:
    tail = _ogg_tail(source)
    start = source.size - len(tail)
    if (page := tail.rfind(_OGG_PAGE)) < 0:
        return 0
    sizes = page + _OGG_HEADER
    segments = tail[sizes - 1] if sizes <= len(tail) else 0
    return start + sizes + segments + sum(tail[sizes : sizes + segments])
