"""The step from a file to its compressed packets."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Unpack

from spdl_nodes.engine.errors import describe
from spdl_nodes.media._audio_native import refuse_incomplete
from spdl_nodes.media._demuxers import (
    AUDIO_MARGIN,
    Demuxer,
    NoStream,
    Reader,
    follow,
    is_cover,
    open_demuxer,
)
from spdl_nodes.media._input import NamedDecoder
from spdl_nodes.media._pyav_packets import media_type
from spdl_nodes.media._source import Source, open_source
from spdl_nodes.media._times import Seconds, exact, first_tick, last_tick, window
from spdl_nodes.storage import StorageOptions

if TYPE_CHECKING:
    from torchcodec.decoders import Packet

#: At most this many frames are stored before a frame and shown after it, in any codec.
MOST_REORDERED = 16


@dataclass(frozen=True)
class Packets:
    """One stream's compressed packets, enough to decode a window. It pickles.

    `decode_video` and `decode_audio` decode them, `filter_packets` edits them, and `remux` and
    `Writer.add_packets` write them as they are.
    """

    #: The file, for messages.
    name: str
    #: torchcodec's `VideoCodecParameters` or `AudioCodecParameters`.
    codec_parameters: Any
    #: torchcodec's `Packet`s, in the order of decoding.
    packets: list[Packet] = field(repr=False)
    #: The window that was asked for, in seconds.
    start: Fraction | None = None
    stop: Fraction | None = None
    # Where the header says that the stream starts, in seconds.
    _stream_start: Fraction | None = field(default=None, repr=False)
    # The timestamp of the first frame after the window, if there is one.
    _next_pts: int | None = field(default=None, repr=False)
    _decoding: NamedDecoder | None = field(default=None, repr=False)
    # Its number among the chunks of `stream_packets`.
    _chunk: int | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.packets)


@dataclass(frozen=True)
class Demuxed:
    """What `demux` returns. A stream that the file lacks, or that was not asked for, is None."""

    video: Packets | None
    audio: Packets | None


def demux(
    src: Any,
    *,
    start: Seconds | None = None,
    stop: Seconds | None = None,
    video: bool | int = True,
    audio: bool | int = True,
    **options: Unpack[StorageOptions],
) -> Demuxed:
    """Read the packets for `[start, stop)` of a file's video and audio in one pass.

        packets = demux("film.mp4", start=2, stop=4)
        clip = convert_video(decode_video(packets.video))

    Only the part of the file around the window is read. The packets may be decoded on any thread
    or process.

    Args:
        src: A path, URL, `sn.File`, buffer, binary file object or `Input`.
        start, stop: Seconds on the file's clock.
        video, audio: True for the best such stream, False for none, or a stream's index.
        options: The storage options, for a URL.
    """
    begin, end = window(start, stop)
    found = read_window(*open_wanted(src, video, audio, options), begin, end)
    return Demuxed(found.get("video"), found.get("audio"))


def open_wanted(
    src: Any, video: bool | int, audio: bool | int, options: StorageOptions
) -> tuple[Source, Demuxer]:
    wanted = {k: s for k, s in {"video": video, "audio": audio}.items() if s is not False}
    if not wanted:
        raise ValueError("packets are of video or audio, but both are False")
    source = open_source(src, **options)
    refuse_incomplete(source)
    return source, _open_present(source, wanted)


def whole(packets: Packets, instead: str) -> Packets:
    """Refuse a chunk that comes without those that it depends on."""
    if packets._chunk is not None:
        raise TypeError(
            f"a chunk of {packets.name} cannot be used alone; pass all the chunks to {instead}"
        )
    return packets


def packets_of(kind: str, given: Any, needed_by: str) -> Packets:
    """Return the "video" or "audio" of what a user says is `demux`'s result, or a part of it."""
    packets = getattr(given, kind) if isinstance(given, Demuxed) else given
    if isinstance(packets, Packets) and media_type(packets.codec_parameters) == kind:
        return packets
    got = (
        media_type(packets.codec_parameters) if isinstance(packets, Packets) else describe(packets)
    )
    raise TypeError(
        f"{needed_by} takes demux(src).{kind}, which is None for a file without {kind}; got {got}"
    )


def _open_present(source: Source, wanted: dict[str, Any]) -> Demuxer:
    selectors = {kind: None if stream is True else stream for kind, stream in wanted.items()}
    if len(selectors) == 1:
        return open_demuxer(source, *selectors.popitem())
    if all(stream is None for stream in selectors.values()):
        try:
            if not is_cover((both := follow(source, *selectors)).streams[0].metadata):
                return both
        except NoStream:
            pass
    present = []
    for kind, stream in selectors.items():
        try:
            present.append(open_demuxer(source, kind, stream))
        except NoStream:
            if stream is not None:
                raise
    if not present:
        raise NoStream(f"{source.name} has no video or audio stream")
    indices = [each.streams[0].index for each in present]
    return present[0] if len(present) == 1 else follow(source, *indices)


def read_window(
    source: Source, demuxer: Demuxer, start: Fraction | None, stop: Fraction | None
) -> dict[str, Packets]:
    """Return the packets of each of the demuxer's streams, by "video" and "audio"."""
    reader = Reader(source, demuxer)
    blanks = no_packets(source, demuxer, reader)
    keepers = {
        index: (_VideoKeeper if kind == "video" else _AudioKeeper)(reader, index, start, stop)
        for kind, (index, _) in blanks.items()
    }
    reading = set(keepers)
    for packet in reader.read(start):
        if (index := packet.stream_index) in reading and not keepers[index].take(packet):
            reading.remove(index)
            if not reading:
                break
    found = {}
    for kind, (index, blank) in blanks.items():
        packets, next_pts = keepers[index].kept()
        found[kind] = replace(blank, packets=packets, start=start, stop=stop, _next_pts=next_pts)
    return found


def no_packets(source: Source, demuxer: Demuxer, reader: Reader) -> dict[str, tuple[int, Packets]]:
    """Return each stream's index and its empty `Packets`, by "video" and "audio"."""
    found = {}
    for stream in demuxer.streams:
        codec, begin = reader.codecs[stream.index], stream.metadata.begin_stream_seconds_from_header
        if begin is not None:
            begin = round(exact("start", begin) / codec.time_base) * codec.time_base
        blank = Packets(source.name, codec, [], _stream_start=begin, _decoding=source.decoding)
        found[stream.metadata.media_type] = stream.index, blank
    return found


class _VideoKeeper:
    """Keeps from the last keyframe before the window to the last packet of a frame in it."""

    def __init__(
        self, reader: Reader, index: int, start: Fraction | None, stop: Fraction | None
    ) -> None:
        self._reader = reader
        time_base = reader.codecs[index].time_base
        self._low = -math.inf if start is None else last_tick(start, time_base)
        self._high = math.inf if stop is None else first_tick(stop, time_base)
        self._packets: list[Packet] = []
        self._late: list[int] = []
        self._needed = 0
        #: Frames are reordered, but the timestamps have yet to show it, and so may be false.
        self._is_doubtful = bool(reader.codecs[index].video_delay)
        self._latest = -math.inf

    def take(self, packet: Packet) -> bool:
        """Return whether more are needed."""
        pts = packet.pts
        if pts is None:  # Only decoding will tell where the window lies.
            self._low, self._high = -math.inf, math.inf
            self._late.clear()
        elif self._reader.can_start(packet, self._low):
            self._packets.clear()
        if pts is not None:
            self._is_doubtful &= pts > self._latest
            self._latest = pts
        self._packets.append(packet)
        if pts is not None and pts >= self._high:
            self._late.append(pts)
        else:
            self._needed = len(self._packets)
        return len(self._late) <= MOST_REORDERED

    def kept(self) -> tuple[list[Packet], int | None]:
        needed = None if self._is_doubtful and self._needed else self._needed
        return self._packets[:needed], min(self._late, default=None)


class _AudioKeeper:
    def __init__(
        self, reader: Reader, index: int, start: Fraction | None, stop: Fraction | None
    ) -> None:
        time_base = reader.codecs[index].time_base
        self._low = -math.inf if start is None else last_tick(start - AUDIO_MARGIN, time_base)
        self._high = math.inf if stop is None else first_tick(stop + AUDIO_MARGIN, time_base)
        self._packets: list[Packet] = []

    def take(self, packet: Packet) -> bool:
        pts = packet.pts
        if pts is not None and max(0, pts) <= self._low:
            self._packets.clear()
        self._packets.append(packet)
        return pts is None or pts < self._high

    def kept(self) -> tuple[list[Packet], int | None]:
        return self._packets, None
