"""torchcodec's demuxer, with clear errors and seeks that are checked."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias

from spdl_nodes.engine.errors import whole_number
from spdl_nodes.io import FormatError
from spdl_nodes.media._forced import ForcedDemuxer
from spdl_nodes.media._nal import Bitstream, Role
from spdl_nodes.media._pyav_packets import CORRUPT, KEY, NEW_EXTRADATA, media_type
from spdl_nodes.media._source import Source
from spdl_nodes.media._times import last_tick

if TYPE_CHECKING:
    from torchcodec.decoders import Packet

#: torchcodec's. Its annotations hide the methods of its streams.
Demuxer: TypeAlias = Any

#: Seconds of audio around a window, for the decoder and the resampler to settle.
AUDIO_MARGIN = 1
#: Audio codecs whose place after a seek FFmpeg only estimates, as from a WAV header's byte rate.
MISTIMED_AFTER_SEEK = ("adpcm_", "gsm", "speex")
_MOST_CHECKED = 4096
#: Frames. It takes in two anchor frames with the most B-frames before each.
_RUN_UP = 35


class NoStream(FormatError):
    """The file is fine, but lacks the stream."""


def checked_stream(stream: Any) -> int | None:
    return None if stream is None else whole_number("stream", stream)


def open_demuxer(source: Source, kind: str, stream: int | None = None) -> Demuxer:
    """Follow one "video" or "audio" stream: the one with this index, or else the best."""
    stream = checked_stream(stream)
    try:
        demuxer = follow(source, kind if stream is None else stream)
        metadata = demuxer.streams[0].metadata
        if metadata.media_type == kind and not (stream is None and is_cover(metadata)):
            return demuxer
    except NoStream:
        pass
    which = "" if stream is None else f" with the index {stream}"
    raise NoStream(f"{source.name} has no {kind} stream{which}; media.probe lists what it has")


def follow(source: Source, *streams: str | int) -> Demuxer:
    with source.reading():
        from torchcodec import decoders

        try:
            if source.demuxing is not None:
                return ForcedDemuxer(source, streams)
            return decoders.Demuxer(source.handle(), streams=streams)
        except FormatError:
            raise
        except ValueError as error:
            raise NoStream(f"{source.name} lacks one of the streams {streams}") from error


def is_cover(metadata: Any) -> bool:
    """Whether a stream is a song's picture, whose rate FFmpeg gives as its clock's."""
    is_still = metadata.codec in ("mjpeg", "png", "bmp", "gif")
    return is_still and metadata.average_fps_from_header in (None, 90000)


def data_of(packet: Packet) -> memoryview:
    return packet.data.numpy().data


class Reader:
    """The packets of a demuxer's streams, from wherever decoding can start."""

    def __init__(self, source: Source, demuxer: Demuxer) -> None:
        self._source, self._demuxer = source, demuxer
        with source.reading():
            #: By stream index.
            self.codecs: dict[int, Any] = {s.index: s.codec_parameters for s in demuxer.streams}
        self._videos = {
            index: Bitstream(codec.codec, codec.extradata)
            for index, codec in self.codecs.items()
            if media_type(codec) == "video"
        }
        self._extradata: dict[int, bytes] = {}
        self._has_moved = False

    def can_start(self, packet: Packet, first: float) -> bool:
        """Whether a video's decoder can start at this packet, for frames from timestamp `first`."""
        if not packet.flags & KEY or packet.pts is None or packet.pts > first:
            return False
        bitstream, data = self._videos[packet.stream_index], data_of(packet)
        if bitstream.role(data) is not Role.START:
            return False
        return not bitstream.starts_slowly(data) or first >= packet.pts + _RUN_UP * packet.duration

    def read(self, start: Fraction | None = None) -> Iterator[Packet]:
        """Return packets from early enough to decode what plays at `start`.

        Seeks land late in some containers, so each is checked, and made again from further back.
        """
        begin = self._demuxer.streams[0].metadata.begin_stream_seconds_from_header or 0
        back = 0 if len(self._videos) == len(self.codecs) else AUDIO_MARGIN + Fraction(1, 2)
        codecs = self.codecs.values()
        if all(codec.codec.startswith(MISTIMED_AFTER_SEEK) for codec in codecs):
            start = None
        while start is not None and start - back > begin:
            self._has_moved = True
            try:
                self._demuxer.seek(float(start - back))
            except RuntimeError:
                break
            packets = self._packets()
            if (head := self._checked_head(packets, start)) is not None:
                return chain(head, packets)
            back = 3 * back + 1
        if self._has_moved:
            self._demuxer = follow(self._source, *self.codecs)
            self._extradata = {index: self.codecs[index].extradata for index in self._extradata}
        self._has_moved = True
        return self._packets()

    def _checked_head(self, packets: Iterator[Packet], start: Fraction) -> list[Packet] | None:
        head: list[Packet] = []
        waiting = set(self.codecs)
        for _, packet in zip(range(_MOST_CHECKED), packets, strict=False):
            index = packet.stream_index
            if index in waiting:
                seconds = start if index in self._videos else start - AUDIO_MARGIN
                latest = last_tick(seconds, self.codecs[index].time_base)
                if packet.pts is None or packet.pts > latest:
                    return None
                if index in self._videos and not self.can_start(packet, latest):
                    continue
                waiting.remove(index)
            head.append(packet)
            if not waiting:
                return head
        return None

    def _packets(self) -> Iterator[Packet]:
        packet = None
        with self._source.reading():
            for packet in self._demuxer:
                yield (
                    self._with_extradata(packet) if packet.stream_index in self._videos else packet
                )
        if packet is not None and packet.flags & CORRUPT and packet.stream_index in self._videos:
            raise FormatError(f"{self._source.name} is cut off inside its last frame")

    def _with_extradata(self, packet: Packet) -> Packet:
        """FFmpeg announces new parameter sets once, but decoding may start at a later keyframe."""
        index, side_data = packet.stream_index, packet.side_data
        if NEW_EXTRADATA in side_data:
            self._extradata[index] = side_data[NEW_EXTRADATA]
            self._videos[index].configure(side_data[NEW_EXTRADATA])
        elif self._extradata.get(index) and packet.flags & KEY:
            copy = type(packet).from_tensor(
                packet.data,
                pts=packet.pts,
                dts=packet.dts,
                duration=packet.duration,
                flags=packet.flags,
                side_data={**side_data, NEW_EXTRADATA: self._extradata[index]},
                stream_index=index,
            )
            copy._generation = packet._generation  # Or a decoder would think that we had sought.
            return copy
        return packet
