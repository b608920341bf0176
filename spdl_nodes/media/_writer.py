"""Encoding audio and video, a piece at a time."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fractions import Fraction
from types import TracebackType
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack

import torch

from spdl_nodes.engine.errors import describe, one_of, whole_number
from spdl_nodes.io._gpu import Device
from spdl_nodes.media._audio_convert import checked_rate
from spdl_nodes.media._chunks import Copy, copy_of, is_chunks
from spdl_nodes.media._demux import Demuxed, Packets
from spdl_nodes.media._input import as_options
from spdl_nodes.media._output import UNREADABLE, Output, cannot_carry, is_in_doubt, muxer_of
from spdl_nodes.media._pyav_encoder import PyavEncoder, origins_of
from spdl_nodes.media._scheduling import scheduling_restored
from spdl_nodes.media._source import reason_of, require_ffmpeg
from spdl_nodes.media._times import exact, rate
from spdl_nodes.media._video import checked_sides
from spdl_nodes.media._video_stream import stream_video
from spdl_nodes.media._writer_tracks import AudioTrack, Track, VideoTrack

#: The muxers that keep each frame's own timestamp.
_TIMED_MUXERS = ("mp4", "mov", "matroska", "webm")


_Stream = TypeVar("_Stream", Track, Copy)


class VideoOptions(TypedDict, total=False):
    #: An FFmpeg encoder, like "libx265". The format's usual one by default.
    codec: str
    pixel_format: str
    crf: float
    preset: str | int
    #: The encoder's own, like {"g": 60, "b": "2M"}.
    options: Mapping[str, Any]


class Writer:
    """Encodes streams into one file, which appears at `close()` and only if nothing failed.

        with Writer("out.mp4") as writer:
            video = writer.add_video((240, 320), fps=30)
            audio = writer.add_audio(48_000, channels=2)
            for frames, samples in pieces:
                video.write(frames)
                audio.write(samples)

    Add every stream before the first `write`.

    Args:
        dst: A path or a binary file object.
        format: An extension or FFmpeg's name of a muxer. The extension of `dst` by default.
        options: The muxer's, like `{"movflags": "faststart"}`. They need the `av` extra.
    """

    def __init__(
        self, dst: Any, *, format: str | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        self._muxer, self._options = muxer_of(dst, format), as_options(options)
        self._needs_pyav = bool(options)
        self._output = Output(dst)
        self._streams: list[Track | Copy] = []
        self._encoder: Any = None
        self._state: Literal["adding", "writing", "closed", "failed"] = "adding"

    def add_video(
        self,
        size: tuple[int, int],
        fps: float | Fraction,
        *,
        time_base: Fraction | None = None,
        yuv: bool = False,
        device: Device = "cpu",
        **options: Unpack[VideoOptions],
    ) -> Track:
        """Add a stream, whose `write` takes uint8 RGB `(T, 3, H, W)`, `(3, H, W)` or a `Video`.

        Args:
            size: `(H, W)`.
            fps: The constant frame rate, or with `time_base` the usual one.
            time_base: The unit, in seconds, of the timestamps that `write(frames, pts)` then takes.
                Needs the `av` extra.
            yuv: Frames are already in `pixel_format`: `(T, 1, H * 3 / 2, W)` for "yuv420p", the
                default, and "nv12", or `(T, 3, H, W)` for "yuv444p". Needs the `av` extra.
            device: "cuda" encodes with NVENC.
            options: `codec`, like "libx265"; `pixel_format`; `crf`; `preset`; and the encoder's own
                `options`, like `{"g": 60}`.
        """
        height, width = checked_sides("size", size, "(height, width)", 1, 1)
        if unknown := options.keys() - VideoOptions.__annotations__.keys():
            raise TypeError(
                f"{min(unknown)}= is not among {', '.join(VideoOptions.__annotations__)}; an "
                "encoder's own options go in options={...}"
            )
        settings: dict[str, Any] = {"height": height, "width": width, **options}
        settings["frame_rate"] = float(rate(exact("fps", fps)) or 0)
        settings["device"] = torch.device(device)
        settings["extra_options"] = dict(settings.pop("options", None) or {})
        if time_base is not None:
            settings["time_base"] = unit = exact("time_base", time_base)
            if unit <= 0 or max(unit.numerator, unit.denominator) >> 31:
                raise ValueError(f"time_base must be like Fraction(1, 1000), got {time_base}")
            one_of("with time_base, the format", self._muxer, _TIMED_MUXERS)
        if yuv:
            settings["pixel_format"] = options.get("pixel_format") or "yuv420p"
        return self._add(VideoTrack(self, settings, yuv), needs_pyav=yuv or time_base is not None)

    def add_audio(
        self,
        sample_rate: int,
        channels: int,
        *,
        bit_rate: int | None = None,
        codec: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Track:
        """Add a stream, whose `write` takes `(channels, samples)` or an `Audio`.

        Args:
            bit_rate: Bits a second.
            codec: An FFmpeg encoder, like "flac", which needs the `av` extra. The format's usual
                one by default.
            options: That encoder's own.
        """
        settings: dict[str, Any] = {
            "sample_rate": checked_rate(sample_rate),
            "num_channels": whole_number("channels", channels, 1),
            "bit_rate": None if bit_rate is None else whole_number("bit_rate", bit_rate, 1),
        }
        if codec is None and options:
            raise ValueError("options are a codec's own, so name it with codec=")
        if codec is not None:
            settings.update(codec=codec, options=options)
        return self._add(AudioTrack(self, settings), needs_pyav=codec is not None)

    def add_packets(self, packets: Packets | Iterable[Packets | Demuxed]) -> None:
        """Add a stream that is a copy of what `demux` has read. Needs the `av` extra.

        Time 0 is the start of their window, or without one that of their file's first stream.
        The chunks of `stream_packets` add each of their streams, and are read as the file grows.
        """
        if not (isinstance(packets, Packets) or is_chunks(packets)):
            raise TypeError(
                f"add_packets takes demux(src).video or .audio, got {describe(packets)}"
            )
        self._add(copy_of(packets, "add_packets"), needs_pyav=True)

    def close(self) -> None:
        """Finish the file. After a failure there is none, and this raises."""
        if self._state == "closed":
            return
        with self._encoding():
            if not (self._streams and all(each._count for each in self._tracks())):
                raise ValueError(f"{self._output.name} would have a stream with nothing in it")
            self._start()
            self._encoder.close()
            if not self._needs_pyav:
                self._read_back()
            self._output.commit()
        self._end("closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        elif self._state != "closed":
            self._abandon()

    def _add(self, stream: _Stream, needs_pyav: bool = False) -> _Stream:
        if self._state != "adding":
            raise ValueError("add every stream before the first write()")
        self._streams.append(stream)
        self._needs_pyav |= needs_pyav
        return stream

    def _tracks(self) -> list[Track]:
        return [each for each in self._streams if isinstance(each, Track)]

    def _start(self) -> None:
        if self._state != "adding":
            return
        self._state = "writing"
        if self._needs_pyav:
            self._encoder = PyavEncoder(self._output, self._muxer, self._options)
        else:
            require_ffmpeg()
            from torchcodec.encoders import Encoder

            self._encoder = Encoder()
        copies = [p for each in self._streams if isinstance(each, Copy) for p in each.first]
        for each in self._streams:
            if isinstance(each, Copy):
                self._encoder.add_packets(each.chunks, origins_of(copies))
            else:
                each._open(self._encoder)
        with scheduling_restored():
            if self._needs_pyav:
                self._encoder.open()
            else:
                self._encoder.open_file_like(self._output, format=self._muxer)

    def _chosen_codecs(self) -> dict[int, str]:
        """Return, by stream, those that are not the format's usual one."""
        codecs = (isinstance(each, Track) and each._settings.get("codec") for each in self._streams)
        return {index: codec for index, codec in enumerate(codecs) if codec}

    def _read_back(self) -> None:
        """Check torchcodec's file, in which only video can have a chosen codec."""
        self._output.flush()
        has_several = sum(isinstance(each, VideoTrack) for each in self._streams) > 1
        for index, codec in self._chosen_codecs().items():
            if is_in_doubt(self._muxer, codec):
                try:
                    next(stream_video(self._output.path, 1, stream=index if has_several else None))
                except (RuntimeError, ValueError) as error:
                    stream = f"{codec} video (stream {index})"
                    raise cannot_carry(self._output, self._muxer, stream, UNREADABLE) from error

    @contextmanager
    def _encoding(self) -> Iterator[None]:
        name = self._output.name
        if self._state in ("closed", "failed"):
            state = "was not written, after an error" if self._state == "failed" else "is closed"
            raise ValueError(f"{name} {state}")
        try:
            yield
        except BaseException as error:
            cause = self._output.error
            self._abandon()
            if cause is not None:
                raise cause from None
            if type(error) is not RuntimeError:
                raise
            reason = reason_of(error)
            if "avformat_write_header" in reason and (chosen := self._chosen_codecs()):
                streams = " and ".join(f"{codec} video (stream {n})" for n, codec in chosen.items())
                raise cannot_carry(self._output, self._muxer, streams, reason) from error
            hints = "".join(track._hint for track in self._tracks() if "avcodec_open2" in reason)
            raise ValueError(f"cannot encode {name} as {self._muxer}: {reason}{hints}") from error

    def _abandon(self) -> None:
        encoder = self._encoder
        self._end("failed")
        with suppress(Exception):  # Its destructor would write to a file that is gone.
            encoder.abandon() if self._needs_pyav else encoder.close()
        self._output.discard()

    def _end(self, state: Literal["closed", "failed"]) -> None:
        """Let go of the encoders, whose threads and frames would wait for the cycle collector."""
        self._encoder, self._state = None, state
        for track in self._tracks():
            track._stream = None
