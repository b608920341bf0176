"""What a media file's header says."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Unpack

from spdl_nodes.media._cut_off import refuse_cut_off
from spdl_nodes.media._demuxers import is_cover
from spdl_nodes.media._forced import ForcedDemuxer
from spdl_nodes.media._source import open_source
from spdl_nodes.storage import StorageOptions


@dataclass(frozen=True)
class _StreamInfo:
    #: What `stream=` takes.
    index: int
    #: FFmpeg's name, like "h264".
    codec: str | None
    #: The unit of its timestamps, in seconds.
    time_base: Fraction | None
    #: On the file's clock, which `start=` and `stop=` follow.
    start_seconds: float | None
    duration_seconds: float | None


@dataclass(frozen=True)
class VideoInfo(_StreamInfo):
    """A video stream. None stands for what the header does not say."""

    #: Upright, as `load_video` gives them.
    height: int | None
    width: int | None
    fps: float | None
    #: It counts the frames that an edit list hides too.
    num_frames: int | None
    pixel_format: str | None
    #: Degrees, anticlockwise, by which the stored frames are turned upright.
    rotation: float
    #: A stored pixel's width over its height, which is not 1 in anamorphic video.
    pixel_aspect_ratio: Fraction


@dataclass(frozen=True)
class AudioInfo(_StreamInfo):
    """An audio stream. None stands for what the header does not say."""

    sample_rate: int | None
    num_channels: int | None


@dataclass(frozen=True)
class MediaInfo:
    """A media file's duration and streams, as `probe` returns them."""

    duration_seconds: float | None
    #: The streams that the loaders take unless told otherwise.
    video: VideoInfo | None
    audio: AudioInfo | None
    #: All video and audio streams.
    streams: tuple[VideoInfo | AudioInfo, ...]


def probe(src: Any, **options: Unpack[StorageOptions]) -> MediaInfo:
    """Describe a media file and its streams from its header, without decoding it.

    `src` is what `load_video` takes. An MP4, Matroska, AVI or MPEG-TS file that is cut off
    raises `sn.FormatError`.
    """
    source = open_source(src, **options)
    refuse_cut_off(source)
    with source.reading():
        from torchcodec.decoders import get_container_metadata

        container: Any = (
            get_container_metadata(source.handle())
            if source.demuxing is None
            else ForcedDemuxer(source).metadata
        )
    duration = container.duration_seconds_from_header
    videos = {
        stream.stream_index: _video(stream, duration)
        for stream in container.streams
        if stream.media_type == "video" and not is_cover(stream)
    }
    audios = {
        stream.stream_index: _audio(stream, duration)
        for stream in container.streams
        if stream.media_type == "audio"
    }
    streams: dict[int, VideoInfo | AudioInfo] = {**videos, **audios}
    return MediaInfo(
        duration,
        videos.get(container.best_video_stream_index),
        audios.get(container.best_audio_stream_index),
        tuple(streams[index] for index in sorted(streams)),
    )


def _shared(stream: Any, duration: float | None) -> dict[str, Any]:
    return {
        "index": stream.stream_index,
        "codec": stream.codec,
        "time_base": stream.time_base,
        "start_seconds": stream.begin_stream_seconds_from_header,
        "duration_seconds": stream.duration_seconds_from_header or duration,
    }


def _video(stream: Any, duration: float | None) -> VideoInfo:
    return VideoInfo(
        **_shared(stream, duration),
        height=stream.height,
        width=stream.width,
        fps=stream.average_fps_from_header,
        num_frames=stream.num_frames_from_header,
        pixel_format=stream.pixel_format,
        rotation=stream.rotation or 0.0,
        pixel_aspect_ratio=stream.pixel_aspect_ratio or Fraction(1),
    )


def _audio(stream: Any, duration: float | None) -> AudioInfo:
    return AudioInfo(
        **_shared(stream, duration),
        sample_rate=stream.sample_rate,
        num_channels=stream.num_channels,
    )
