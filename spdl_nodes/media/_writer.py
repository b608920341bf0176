"""Encoding audio and video, a piece at a time."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fractions import Fraction
from numbers import Real
from types import TracebackType
from typing import Any, Self, TypedDict, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.media._audio import Audio, as_samples, convert_audio
from spdl_nodes.media._audio_convert import checked_rate
from spdl_nodes.media._output import Output, muxer_of
from spdl_nodes.media._source import require_ffmpeg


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

    `dst` is a path or a binary file object. `format` is an extension or FFmpeg's name of a muxer.
    """

    def __init__(self, dst: Any, *, format: str | None = None) -> None:
        self._muxer = muxer_of(dst, format)
        require_ffmpeg()
        from torchcodec.encoders import Encoder

        self._encoder: Any = Encoder()
        self._output = Output(dst)
        self._tracks: list[Track] = []
        self._has_started = self._has_failed = False

    def add_video(
        self,
        size: tuple[int, int],
        fps: float | Fraction,
        *,
        device: str | torch.device = "cpu",
        **options: Unpack[VideoOptions],
    ) -> "Track":
        """Add a stream that takes uint8 RGB `(T, 3, H, W)` or `(3, H, W)` on `device`."""
        height, width = (whole_number("size", side, 1) for side in size)
        if isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < float(fps) < math.inf:
            raise ValueError(f"fps must be a number above 0, got {describe(fps)}")
        if unknown := options.keys() - VideoOptions.__annotations__.keys():
            raise TypeError(
                f"{min(unknown)}= is not among {', '.join(VideoOptions.__annotations__)}; an "
                "encoder's own options go in options={...}"
            )
        settings: dict[str, Any] = dict(options)
        settings["extra_options"] = dict(settings.pop("options", None) or {})
        self._check_unstarted()
        with self._encoding():
            stream = self._encoder.add_video(
                height=height, width=width, frame_rate=float(fps), device=device, **settings
            )
        return self._added(_VideoTrack(self, stream, (3, height, width), torch.device(device)))

    def add_audio(self, sample_rate: int, channels: int, *, bit_rate: int | None = None) -> "Track":
        """Add a stream in the format's usual codec. It takes `(channels, samples)` or `Audio`."""
        rate, channels = checked_rate(sample_rate), whole_number("channels", channels, 1)
        bit_rate = None if bit_rate is None else whole_number("bit_rate", bit_rate, 1)
        self._check_unstarted()
        with self._encoding():
            stream = self._encoder.add_audio(
                sample_rate=rate, num_channels=channels, bit_rate=bit_rate
            )
        return self._added(_AudioTrack(self, stream, rate, channels))

    def close(self) -> None:
        """Finish the file. After a failure there is none, and this raises."""
        if self._encoder is None and not self._has_failed:
            return
        with self._encoding():
            if not (self._tracks and all(track._count for track in self._tracks)):
                raise ValueError(f"{self._output.name} would have a stream with nothing in it")
            self._encoder.close()
            self._output.commit()
        self._encoder = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        elif self._encoder is not None:
            self._abandon()

    def _check_unstarted(self) -> None:
        if self._has_started:
            raise ValueError("add every stream before the first write()")

    def _added(self, track: "Track") -> "Track":
        self._tracks.append(track)
        return track

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._encoder.open_file_like(self._output, format=self._muxer)

    @contextmanager
    def _encoding(self) -> Iterator[None]:
        name = self._output.name
        if self._encoder is None:
            state = "was not written, after an error" if self._has_failed else "is closed"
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
            # torchcodec starts with the C++ function and line that raised it.
            reason = str(error).rpartition(".cpp:")[2].lstrip("0123456789, ").strip()
            hints = "".join(track._hint for track in self._tracks if "avcodec_open2" in reason)
            raise ValueError(f"cannot encode {name} as {self._muxer}: {reason}{hints}") from error

    def _abandon(self) -> None:
        encoder, self._encoder, self._has_failed = self._encoder, None, True
        with suppress(Exception):  # Its destructor would write to a file that is gone.
            encoder.close()
        self._output.discard()


class Track:
    """One stream of a `Writer`."""

    #: Why its encoder may refuse to open.
    _hint = ""

    def __init__(self, writer: Writer, stream: Any) -> None:
        self._writer, self._stream, self._count = writer, stream, 0

    def write(self, data: Any) -> None:
        """Append frames or samples. Any error ends the file, which would have a gap."""
        with self._writer._encoding():
            self._writer._start()
            self._count += self._append(data)

    def _append(self, data: Any) -> int:
        raise NotImplementedError


class _VideoTrack(Track):
    def __init__(
        self, writer: Writer, stream: Any, shape: tuple[int, int, int], device: torch.device
    ) -> None:
        super().__init__(writer, stream)
        self._shape, self._device = shape, device
        if shape[1] % 2 or shape[2] % 2:
            self._hint = "; yuv420p needs even sides, so crop, or pass pixel_format='yuv444p'"

    def _append(self, data: Any) -> int:
        if (frames := as_frames(data)).shape[1:] != self._shape:
            raise ValueError(
                f"the stream takes frames of {self._shape}, got {(*frames.shape[1:],)}"
            )
        if len(frames):
            self._stream.add_frames(frames.to(self._device).contiguous())
        return len(frames)


class _AudioTrack(Track):
    def __init__(self, writer: Writer, stream: Any, rate: int, channels: int) -> None:
        super().__init__(writer, stream)
        self._rate, self._channels = rate, channels

    def _append(self, data: Any) -> int:
        samples, _ = as_float_samples(data, self._rate)
        if len(samples) != self._channels:
            raise ValueError(f"the stream has {self._channels} channels, got {samples.shape}")
        if samples.shape[1]:
            self._stream.add_samples(torch.from_numpy(samples))
        return int(samples.shape[1])


def as_tensor(data: Any) -> torch.Tensor:
    """Return a tensor, an array or the pixels of a `Video` as a tensor."""
    data = data.data if hasattr(data, "pts_seconds") else data
    if not isinstance(data, torch.Tensor | np.ndarray):
        raise TypeError(f"expected pixels as a tensor or an array, got {describe(data)}")
    return data if isinstance(data, torch.Tensor) else torch.from_numpy(np.array(data))


def as_frames(data: Any) -> torch.Tensor:
    given = as_tensor(data)
    frames = given[None] if given.ndim == 3 else given
    if frames.ndim != 4 or frames.dtype != torch.uint8 or frames.shape[1] not in (1, 3):
        raise TypeError(
            f"frames must be uint8 (T, 3, H, W) or (T, 1, H, W), got {given.dtype} "
            f"{tuple(given.shape)}; scale floats to 0..255, and permute channels that come last"
        )
    return frames.expand(-1, 3, -1, -1)


def as_float_samples(data: Any, sample_rate: int | None) -> tuple[NDArray[np.float32], int]:
    """Return an `Audio`'s samples and rate, or bare samples and `sample_rate`."""
    if hasattr(data, "sample_rate"):
        if sample_rate not in (None, data.sample_rate):
            raise ValueError(
                f"the audio is at {data.sample_rate} Hz, not {sample_rate}; resample it with "
                f"convert_audio(audio, sample_rate={sample_rate})"
            )
        data, sample_rate = data.data, data.sample_rate
    elif sample_rate is None:
        raise TypeError("bare samples need a sample_rate")
    given: Any = as_samples(data)
    samples = convert_audio(Audio(given, sample_rate)).data.numpy()
    if not np.isfinite(samples).all():
        raise ValueError("the samples hold NaN or infinity")
    return samples, sample_rate
