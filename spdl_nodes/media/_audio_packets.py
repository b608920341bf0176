"""Recordings that are decoded from a user's packets."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from typing import Any

from spdl_nodes.io import FormatError
from spdl_nodes.media._audio_convert import Samples
from spdl_nodes.media._audio_ffmpeg import decoded
from spdl_nodes.media._audio_recording import Recording, joined
from spdl_nodes.media._demux import Packets
from spdl_nodes.media._source import naming

#: FFmpeg gives it to bare MP3 files, and to nothing else.
_MP3_TIME_BASE = Fraction(1, 14_112_000)


def frames_of(stream: Packets, packets: Any) -> Iterator[Any]:
    """Decode `packets`, which are that stream's, to at least one frame."""
    frame = None
    with naming(stream.name):
        for frame in decoded(stream.name, stream.codec_parameters, stream._decoding, packets):
            yield frame
    if frame is None:
        raise FormatError(f"{stream.name} has no audio samples in these packets")


def clock(parameters: Any, rate: int, origin: Fraction) -> tuple[Fraction, int]:
    """Return the time of sample 0, and how many of the samples from `origin` on lie before it."""
    if parameters.time_base == _MP3_TIME_BASE:
        return Fraction(0), 0
    # Ogg, which counts time in samples, hides what lies before time 0.
    if parameters.codec in ("vorbis", "speex") and parameters.time_base * rate == 1 and origin < 0:
        return Fraction(0), -round(origin * rate)
    return origin, 0


class Passing(Recording):
    """Packets that come once, so that it can only be read forwards."""

    def __init__(self, stream: Packets, packets: Iterator[Any]) -> None:
        frames = frames_of(stream, packets)
        head = next(frames)
        self.name, self.rate, self.channels = stream.name, head.sample_rate, head.num_channels
        self.origin, hidden = clock(stream.codec_parameters, self.rate, Fraction(head.pts_seconds))
        self._frames, self._position = chain([head], frames), -hidden

    def length(self) -> int:
        self._position += sum(frame.num_samples for frame in self._frames)
        return max(self._position, 0)

    def read(self, first: int, last: int | None) -> Samples:
        return joined(self.blocks(first), self.channels)[:, : last and last - first]

    def blocks(self, first: int) -> Iterator[Samples]:
        for frame in self._frames:
            skipped = max(first - self._position, 0)
            self._position += frame.num_samples
            if self._position > first:
                yield frame.data.numpy()[:, skipped:]
