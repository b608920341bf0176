"""Encoding audio and video, a piece at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fractions import Fraction
from types import TracebackType
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack

import torch

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.io._gpu import Device
from spdl_nodes.media._arrays import as_float_samples, as_frames
from spdl_nodes.media._audio_convert import checked_rate
from spdl_nodes.media._demux import Packets
from spdl_nodes.media._input import as_options
from spdl_nodes.media._output import Output, muxer_of
from spdl_nodes.media._pyav_encoder import PyavEncoder
from spdl_nodes.media._source import reason_of, require_ffmpeg
from spdl_nodes.media._times import exact, rate
from spdl_nodes.media._video import checked_sides

_Stream = TypeVar("_Stream", "Track", Packets)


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
        self._streams: list[Track | Packets] = []
        self._encoder: Any = None
        self._state: Literal["adding", "writing", "closed", "failed"] = "adding"

    def add_video(
        self,
        size: tuple[int, int],
        fps: float | Fraction,
        *,
        device: Device = "cpu",
        **options: Unpack[VideoOptions],
    ) -> "Track":
        """Add a stream, whose `write` takes uint8 RGB `(T, 3, H, W)`, `(3, H, W)` or a `Video`.

        Args:
            size: `(H, W)`.
            fps: The constant frame rate.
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
        return self._add(_VideoTrack(self, settings))

    def add_audio(
        self,
        sample_rate: int,
        channels: int,
        *,
        bit_rate: int | None = None,
        codec: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> "Track":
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
        return self._add(_AudioTrack(self, settings), needs_pyav=codec is not None)

    def add_packets(self, packets: Packets) -> None:
        """Add a stream that is a copy of what `demux` has read. Needs the `av` extra.

        Time 0 is the start of their window, or without one that of the earliest copied stream.
        """
        if not isinstance(packets, Packets):
            raise TypeError(
                f"add_packets takes demux(src).video or .audio, got {describe(packets)}"
            )
        self._add(packets, needs_pyav=True)

    def close(self) -> None:
        """Finish the file. After a failure there is none, and this raises."""
        if self._state == "closed":
            return
        with self._encoding():
            if not (self._streams and all(each._count for each in self._tracks())):
                raise ValueError(f"{self._output.name} would have a stream with nothing in it")
            self._start()
            self._encoder.close()
            self._output.commit()
        self._encoder, self._state = None, "closed"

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

    def _tracks(self) -> list["Track"]:
        return [each for each in self._streams if isinstance(each, Track)]

    def _start(self) -> None:
        if self._state != "adding":
            return
        self._state = "writing"
        if self._needs_pyav:
            self._encoder = PyavEncoder(self._output.path, self._muxer, self._options)
        else:
            require_ffmpeg()
            from torchcodec.encoders import Encoder

            self._encoder = Encoder()
        whole = [each for each in self._streams if isinstance(each, Packets) and each.start is None]
        earliest = min((each._stream_start or Fraction(0) for each in whole), default=None)
        for each in self._streams:
            if isinstance(each, Packets):
                self._encoder.add_packets(each, earliest if each.start is None else each.start)
            else:
                each._open(self._encoder)
        if self._needs_pyav:
            self._encoder.open()
        else:
            self._encoder.open_file_like(self._output, format=self._muxer)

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
            hints = "".join(track._hint for track in self._tracks() if "avcodec_open2" in reason)
            raise ValueError(f"cannot encode {name} as {self._muxer}: {reason}{hints}") from error

    def _abandon(self) -> None:
        encoder, self._encoder, self._state = self._encoder, None, "failed"
        with suppress(Exception):  # Its destructor would write to a file that is gone.
            encoder.close()
        self._output.discard()


class Track(ABC):
    """One stream of a `Writer`."""

    #: Why its encoder may refuse to open.
    _hint = ""

    def __init__(self, writer: Writer, settings: dict[str, Any]) -> None:
        self._writer, self._settings, self._count = writer, settings, 0
        self._stream: Any = None

    def write(self, data: Any) -> None:
        """Append frames or samples. Any error ends the file, which would have a gap."""
        with self._writer._encoding():
            self._writer._start()
            self._count += self._append(data)

    @abstractmethod
    def _open(self, encoder: Any) -> None: ...

    @abstractmethod
    def _append(self, data: Any) -> int: ...


class _VideoTrack(Track):
    def _open(self, encoder: Any) -> None:
        self._shape = (3, self._settings["height"], self._settings["width"])
        if self._shape[1] % 2 or self._shape[2] % 2:
            self._hint = "; yuv420p needs even sides, so crop, or pass pixel_format='yuv444p'"
        self._stream = encoder.add_video(**self._settings)

    def _append(self, data: Any) -> int:
        if (frames := as_frames(data)).shape[1:] != self._shape:
            raise ValueError(
                f"the stream takes frames of {self._shape}, got {(*frames.shape[1:],)}"
            )
        if len(frames):
            self._stream.add_frames(frames.to(self._settings["device"]).contiguous())
        return len(frames)


class _AudioTrack(Track):
    def _open(self, encoder: Any) -> None:
        self._stream = encoder.add_audio(**self._settings)

    def _append(self, data: Any) -> int:
        samples, _ = as_float_samples(data, self._settings["sample_rate"])
        if len(samples) != (channels := self._settings["num_channels"]):
            raise ValueError(f"the stream has {channels} channels, got {samples.shape}")
        if samples.shape[1]:
            self._stream.add_samples(torch.from_numpy(samples))
        return int(samples.shape[1])
