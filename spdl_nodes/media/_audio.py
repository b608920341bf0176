"""Audio in one call, in chunks, or a step at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Unpack

import numpy as np
import torch

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.media._audio_convert import Samples, checked_format, checked_rate, reach_seconds
from spdl_nodes.media._audio_ffmpeg import start_of
from spdl_nodes.media._audio_open import open_recording
from spdl_nodes.media._audio_packets import Passing, clock, frames_of
from spdl_nodes.media._audio_recording import InMemory, Recording, joined
from spdl_nodes.media._audio_window import Converted
from spdl_nodes.media._chunks import is_chunks, joined_packets
from spdl_nodes.media._demux import Demuxed, Packets, packets_of, whole
from spdl_nodes.media._demuxers import checked_stream
from spdl_nodes.media._source import open_source
from spdl_nodes.media._times import Seconds, window
from spdl_nodes.storage import StorageOptions


@dataclass(frozen=True, eq=False)
class Audio:
    """Samples, and when they play. `Audio(data, sample_rate)` wraps samples of your own."""

    #: float32 `(channels, samples)`, with full scale at 1.
    data: torch.Tensor
    #: In Hz.
    sample_rate: int
    #: The first sample's timestamp, in units of `time_base`.
    pts: int = 0

    @property
    def time_base(self) -> Fraction:
        """One sample, in seconds."""
        return Fraction(1, self.sample_rate)

    @property
    def pts_seconds(self) -> float:
        """When the first sample plays, on the file's clock."""
        return self.pts / self.sample_rate

    @property
    def duration_seconds(self) -> float:
        """How long the samples play."""
        return self.data.shape[-1] / self.sample_rate


@dataclass(frozen=True, eq=False)
class RawAudio:
    """What the decoder gave, with a margin round the window for the resampler. It pickles."""

    _recording: InMemory = field(repr=False)
    #: The window that was asked for, in seconds.
    start: Fraction | None
    stop: Fraction | None

    @property
    def sample_rate(self) -> int:
        """The file's own."""
        return self._recording.rate

    @property
    def data(self) -> torch.Tensor:
        """The window's `(channels, samples)` in the decoder's own type, such as int16."""
        span = Converted(self._recording, None, None).span(self.start, self.stop)
        return torch.from_numpy(self._recording.read(*span))


def load_audio(
    src: Any,
    *,
    start: Seconds | None = None,
    stop: Seconds | None = None,
    sample_rate: int | None = None,
    channels: int | None = None,
    stream: int | None = None,
    exact: bool = True,
    allow_truncated: bool = False,
    **options: Unpack[StorageOptions],
) -> Audio:
    """Decode a file's audio, or the window `[start, stop)`, which equals that slice of the whole.

        speech = load_audio("talk.mp3", start=60, stop=90, sample_rate=16_000, channels=1).data

    Args:
        src: A path, URL, `sn.File`, buffer, binary file object or `Input`.
        start, stop: Seconds on the file's clock, each rounded to the nearest sample.
        sample_rate, channels: The file's own by default. One channel is the mean of all.
        stream: The stream's index in the file. FFmpeg's choice by default.
        exact: False lets a window seek in AAC, AC-3, MP4 and Matroska too, instead of decoding
            from the start. It may then lie a millisecond off, and the codec's noise differs.
        allow_truncated: Return what there is of a file that is cut off, instead of raising.
        options: The storage options, for a URL.
    """
    start, stop = window(start, stop)
    wanted = checked_format(sample_rate, channels)
    recording = open_recording(
        open_source(src, **options),
        checked_stream(stream),
        "whole" if not start and stop is None else "window",
        until=None if stop is None else float(stop) + reach_seconds(wanted[0]),
        exact=exact,
        allow_truncated=allow_truncated,
    )
    return _window_of(Converted(recording, *wanted), start, stop)


def stream_audio(
    src: Any,
    frames_per_chunk: int,
    *,
    start: Seconds | None = None,
    stop: Seconds | None = None,
    sample_rate: int | None = None,
    channels: int | None = None,
    stream: int | None = None,
    exact: bool = True,
    allow_truncated: bool = False,
    **options: Unpack[StorageOptions],
) -> Iterator[Audio]:
    """Yield what `load_audio` returns in chunks of `frames_per_chunk` samples, in flat memory.

    Only the last chunk may be shorter. The file is opened at the first `next()`. `src` may also be
    the chunks of `stream_packets`, which are decoded from their start.
    """
    size = whole_number("frames_per_chunk", frames_per_chunk, 1)
    times, wanted = window(start, stop), checked_format(sample_rate, channels)
    stream = checked_stream(stream)

    def opened() -> Recording:
        if is_chunks(src):
            return Passing(*joined_packets("audio", src, "stream_audio", stream))
        source = open_source(src, **options)
        return open_recording(
            source, stream, "stream", exact=exact, allow_truncated=allow_truncated
        )

    def chunks() -> Iterator[Audio]:
        converted = Converted(opened(), *wanted)
        first, last = converted.span(*times)
        position = first
        for chunk in converted.chunks(first, last, size):
            yield Audio(torch.from_numpy(chunk), converted.rate, converted.pts + position)
            position += chunk.shape[1]
        if position == first and times != (None, None):
            raise converted.empty_window(*times)

    return chunks()


def decode_audio(packets: Packets | Demuxed) -> RawAudio:
    """Decode the audio that `demux` has read, for `convert_audio`.

    A window is as with `load_audio(exact=False)`.
    """
    packets = whole(packets_of("audio", packets, "decode_audio"), "stream_audio")
    parameters, frames = packets.codec_parameters, list(frames_of(packets, packets.packets))
    rate, origin, offset = frames[0].sample_rate, Fraction(frames[0].pts_seconds), 0
    begins, pts = packets._stream_start or Fraction(0), packets.packets[0].pts
    if packets.start is not None and pts is not None and pts * parameters.time_base > begins:
        origin, offset = begins, max(start_of(frames[:50], float(begins)), 0)
    origin, hidden = clock(parameters, rate, origin)
    samples = joined((frame.data.numpy() for frame in frames), frames[0].num_channels)
    samples, offset = samples[:, max(hidden - offset, 0) :], max(offset - hidden, 0)
    recording = InMemory(packets.name, samples, rate, origin, offset)
    return RawAudio(recording, packets.start, packets.stop)


def convert_audio(
    audio: RawAudio | Audio, *, sample_rate: int | None = None, channels: int | None = None
) -> Audio:
    """Bring `decode_audio`'s result, or any `Audio`, to float32 at this rate and channel count."""
    wanted = checked_format(sample_rate, channels)
    if isinstance(audio, RawAudio):
        return _window_of(Converted(audio._recording, *wanted), audio.start, audio.stop)
    if not isinstance(audio, Audio):
        raise TypeError(
            f"convert_audio takes a RawAudio or an Audio(data, sample_rate), got {describe(audio)}"
        )
    rate = checked_rate(audio.sample_rate)
    recording = InMemory("the audio", as_samples(audio.data), rate, Fraction(audio.pts, rate))
    return _window_of(Converted(recording, *wanted), None, None)


def as_samples(data: Any) -> Samples:
    """Return a user's `(channels, samples)` or `(samples,)` as an array."""
    if isinstance(data, torch.Tensor):
        data = (data.float() if data.is_floating_point() else data).numpy(force=True)
    array = np.atleast_2d(data)
    is_scaled = array.dtype.kind == "f" or array.dtype.name in ("uint8", "int16", "int32")
    if array.ndim > 2 or not is_scaled or not len(array):
        raise TypeError(
            "audio must be (channels, samples) or (samples,) of floats, int16, int32 or uint8, "
            f"got {array.dtype} {array.shape}"
        )
    if len(array) > max(array.shape[1], 64):
        raise ValueError(f"audio must be (channels, samples), got {array.shape}; transpose it")
    return array


def _window_of(converted: Converted, start: Fraction | None, stop: Fraction | None) -> Audio:
    first, last = converted.span(start, stop)
    data = converted.read(first, last)
    if not data.shape[1] and (start, stop) != (None, None):
        raise converted.empty_window(start, stop)
    return Audio(torch.from_numpy(data), converted.rate, converted.pts + first)
