"""Reads a plain MP4's own index, which saves FFmpeg's trial decoding and a pass over the file.

Whatever is not plain is left to FFmpeg: fragments, trimming edit lists, several video tracks.
"""

import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.media._cut_off import is_mp4, top_boxes
from spdl_nodes.media._source import Source, require_ffmpeg
from spdl_nodes.media._tracks import Coded, Coding, Index, Track, orientation_of

_CODECS = {
    b"avc1": ("h264", b"avcC"),
    b"avc3": ("h264", b"avcC"),
    b"hvc1": ("hevc", b"hvcC"),
    b"hev1": ("hevc", b"hvcC"),
}
_COLOR_SPACES = {1: "bt709", 2: None, 5: "bt470bg", 6: "smpte170m", 9: "bt2020nc"}
_IDENTITY = (1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)
_VISUAL_ENTRY_BYTES = 78
_MOST_INDEX_BYTES = 256 << 20
_BLOCK = 256 << 10


class _NotPlain(Exception):
    pass


def open_mp4(source: Source) -> Track | None:
    """Return the video of a plain H.264 or HEVC MP4, and else None."""
    if source.is_forced or not is_mp4(source.read_at(0, 8)):
        return None
    require_ffmpeg()
    for kind, start, end in top_boxes(source):
        if kind == b"moov" and end - start <= _MOST_INDEX_BYTES:
            movie = memoryview(source.read_at(start, end - start))
            try:
                return _Mp4Track(source, _Boxes(movie))
            except (_NotPlain, LookupError, ValueError, struct.error):
                break
    return None


def _require(condition: Any) -> None:
    if not condition:
        raise _NotPlain


class _Boxes:
    """The boxes inside one."""

    def __init__(self, data: memoryview) -> None:
        self.all: dict[bytes, list[memoryview]] = {}
        at = 0
        while at + 8 <= len(data):
            size, kind = struct.unpack_from(">I4s", data, at)
            _require(8 <= size <= len(data) - at)
            self.all.setdefault(kind, []).append(data[at + 8 : at + size])
            at += size

    def __contains__(self, kind: bytes) -> bool:
        return kind in self.all

    def __getitem__(self, kind: bytes) -> memoryview:
        (only,) = self.all[kind]
        return only

    def open(self, kind: bytes) -> "_Boxes":
        return _Boxes(self[kind])

    def table(
        self, kind: bytes, columns: int, dtype: str = ">i4", at: int = 4
    ) -> NDArray[np.int64]:
        """Return the columns of a box that holds a count and then that many rows."""
        (count,) = struct.unpack_from(">I", self[kind], at)
        rows = np.frombuffer(self[kind], dtype, count * columns, at + 4).astype(np.int64)
        _require(count and rows.min() >= 0)
        return rows.reshape(count, columns).T


def _after_dates(header: memoryview, layout: str, old: int, new: int) -> tuple[Any, ...]:
    """Unpack from a header whose dates and duration are wider in version 1."""
    return struct.unpack_from(layout, header, new if header[0] else old)


def _expanded(runs: NDArray[np.int64], total: int) -> NDArray[np.int64]:
    counts, values = runs
    _require(counts.sum() == total)
    return np.repeat(values, counts)


class _Mp4Track(Track):
    is_unprobed = starts_cleanly = True

    def __init__(self, source: Source, movie: _Boxes) -> None:
        _require(b"mvex" not in movie and _after_dates(movie[b"mvhd"], ">9i", 36, 48) == _IDENTITY)
        tracks = [(track, track.open(b"mdia")) for track in map(_Boxes, movie.all[b"trak"])]
        ((track, media),) = (pair for pair in tracks if bytes(pair[1][b"hdlr"][8:12]) == b"vide")
        samples = media.open(b"minf").open(b"stbl")
        (scale,) = _after_dates(media[b"mdhd"], ">i", 12, 20)
        _require(scale > 0 and not any(samples[b"stsz"][4:8]))

        self._source = source
        (self._sizes,) = samples.table(b"stsz", 1, at=8)
        count = len(self._sizes)
        self._offsets = self._find_offsets(samples)
        _require(self._sizes.all() and (self._offsets + self._sizes).max() <= source.size)
        self._is_key = np.full(count, b"stss" not in samples)
        if b"stss" in samples:
            self._is_key[samples.table(b"stss", 1)[0] - 1] = True

        durations = _expanded(samples.table(b"stts", 2), count)
        pts = durations.cumsum() - durations
        if b"ctts" in samples:
            pts += _expanded(samples.table(b"ctts", 2), count)
        self._pts = pts - self._edit_start(movie, track, scale, int(pts[0]), int(pts.max()))
        order = self._pts.argsort(kind="stable")
        _require(order[0] == 0 and self._is_key[0])
        self._index = Index(
            self._pts[order], self._pts[order[self._is_key[order]]], int(durations[order[-1]])
        )
        delay = int((order - np.arange(count)).max())
        matrix = _after_dates(track[b"tkhd"], ">9i", 40, 52)
        codec = self._describe(samples[b"stsd"], Fraction(1, scale), delay)
        self.coding = Coding(source.name, codec, orientation_of(matrix))

    def _find_offsets(self, samples: _Boxes) -> NDArray[np.int64]:
        is_wide = b"co64" in samples
        (chunks,) = samples.table(b"co64" if is_wide else b"stco", 1, ">i8" if is_wide else ">u4")
        first_chunks, lengths, _ = samples.table(b"stsc", 3)
        _require(first_chunks[0] == 1 and chunks.max() <= self._source.size)
        repeats = np.diff(first_chunks, append=len(chunks) + 1)
        _require(repeats.min() > 0 and lengths.min() > 0)
        lengths = np.repeat(lengths, repeats)
        _require(lengths.sum() == len(self._sizes))
        before = self._sizes.cumsum() - self._sizes
        offsets: NDArray[np.int64] = before + np.repeat(
            chunks - before[lengths.cumsum() - lengths], lengths
        )
        return offsets

    @staticmethod
    def _edit_start(movie: _Boxes, track: _Boxes, scale: int, first: int, last: int) -> int:
        """Return what becomes time 0, if the edit list hides no frame."""
        if b"edts" not in track:
            return 0
        edits = track.open(b"edts")[b"elst"]
        count, length, start, rate = struct.unpack_from(">IQqI" if edits[0] else ">IIiI", edits, 4)
        (movie_scale,) = _after_dates(movie[b"mvhd"], ">I", 12, 20)
        _require(count == 1 and rate == 1 << 16 and start == first and movie_scale)
        _require(last < start + length * scale // movie_scale)
        return first

    @staticmethod
    def _describe(descriptions: memoryview, time_base: Fraction, delay: int) -> Any:
        from torchcodec.decoders import VideoCodecParameters

        ((kind, (entry,)),) = _Boxes(descriptions[8:]).all.items()
        codec, configuration = _CODECS[kind]
        width, height = struct.unpack_from(">HH", entry, 24)
        boxes = _Boxes(entry[_VISUAL_ENTRY_BYTES:])
        _require(width and height and delay <= 16)
        color: dict[str, Any] = {}
        if b"colr" in boxes and bytes(boxes[b"colr"][:4]) in (b"nclx", b"nclc"):
            color["color_space"] = _COLOR_SPACES[int.from_bytes(boxes[b"colr"][8:10])]
            if bytes(boxes[b"colr"][:4]) == b"nclx":
                color["color_range"] = "pc" if boxes[b"colr"][10] & 0x80 else "tv"
        return VideoCodecParameters(
            codec,
            time_base=time_base,
            extradata=bytes(boxes[configuration]),
            width=width,
            height=height,
            # With too little, a decoder that has to guess it drops frames.
            video_delay=max(delay, 2),
            **color,
        )

    def index(self) -> Index:
        return self._index

    def packets(self, key: int | None = None) -> Iterator[Coded]:
        first = 0 if key is None else int((self._pts == key).argmax())
        block, block_start = memoryview(b""), 0
        for at in range(first, len(self._pts), 64):
            columns = (self._pts, self._is_key, self._offsets, self._sizes)
            rows = [column[at : at + 64].tolist() for column in columns]
            end = rows[2][-1] + rows[3][-1]
            for pts, is_key, offset, size in zip(*rows, strict=True):
                if not 0 <= offset - block_start <= len(block) - size:
                    wanted = max(size, min(_BLOCK, end - offset))
                    block, block_start = memoryview(self._source.read_at(offset, wanted)), offset
                yield Coded(pts, is_key, block[offset - block_start : offset - block_start + size])
