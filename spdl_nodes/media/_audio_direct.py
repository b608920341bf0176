"""Recordings that FFmpeg decodes in one call without the GIL, where that is known to be right.

torchcodec's `AudioDecoder` is a third faster than a loop over packets. But it notices neither a
missing end nor a change of rate, and its seeks trust any timestamp. So whatever is odd is left to
`Streamed`, which copes or says why not.
"""

from fractions import Fraction
from functools import cached_property
from typing import Any

from spdl_nodes.media._audio_convert import Samples
from spdl_nodes.media._audio_ffmpeg import NEAR_START, PADDING, Streamed, warm_up_seconds
from spdl_nodes.media._audio_headers import Header
from spdl_nodes.media._audio_recording import InMemory, Recording
from spdl_nodes.media._source import Source

#: A stream that begins this little before time 0 does so only by its priming.
_PRIMING = 0.01


def _decoder(source: Source, stream: int | None) -> Any:
    handle = source.handle()
    from torchcodec.decoders import AudioDecoder

    try:
        decoder = AudioDecoder(handle, stream_index=stream)
    except (RuntimeError, ValueError):
        return None
    # It would drop what lies before time 0.
    return decoder if (decoder.metadata.begin_stream_seconds_from_header or 0) > -_PRIMING else None


def _played(decoder: Any, start: float, stop: float | None) -> Any:
    try:
        return decoder and decoder.get_samples_played_in_range(start, stop)
    except (RuntimeError, ValueError):
        return None


def decode_head(
    source: Source, header: Header, stream: int | None, stop: float | None
) -> InMemory | None:
    """Decode from the start up to the time `stop`."""
    if header.kind == "broadcast" or (header.kind == "mpeg" and not header.is_one_mp3):
        return None
    decoder = _decoder(source, stream)
    if (head := _played(decoder, 0.0, stop)) is None:
        return None
    stated = decoder.metadata.duration_seconds_from_header or 0
    has_duration = header.kind == "ogg" or header.states_length
    if has_duration and abs(head.duration_seconds - stated) > PADDING:
        return None
    if stop is not None and head.pts_seconds + head.duration_seconds < stop - _PRIMING:
        return None  # Is it the end, or are there gaps?
    origin = Fraction(head.pts_seconds if header.has_clock else 0)
    return InMemory(source.name, head.data.numpy(), head.sample_rate, origin)


class Mp3(Recording):
    """An MP3 file whose header counts its frames. FFmpeg's seeks count them too."""

    def __init__(self, source: Source, header: Header, decoder: Any) -> None:
        self._source, self._header, self._decoder = source, header, decoder
        metadata = decoder.metadata
        self.name, self.rate = source.name, metadata.sample_rate
        self.channels = metadata.num_channels
        self.seconds: float = metadata.duration_seconds_from_header or 0.0
        self._start: float = metadata.begin_stream_seconds_from_header or 0.0
        self._has_moved = False

    @classmethod
    def open(cls, source: Source, header: Header) -> "Mp3 | None":
        decoder = _decoder(source, None) if header.is_one_mp3 else None
        return decoder and cls(source, header, decoder)

    @cached_property
    def _streamed(self) -> Streamed:
        return Streamed(self._source, self._header, None, exact=True)

    def length(self) -> int:
        first = max(int((self.seconds - PADDING) * self.rate), 0)
        if (tail := self._from(first, None)) is None:
            return self._streamed.length()
        return first + int(tail.shape[1])

    def read(self, first: int, last: int | None) -> Samples:
        early = first - int(warm_up_seconds("mp3", self.rate, self.channels) * self.rate)
        early = early if early > NEAR_START * self.rate else 0
        if (frames := self._from(early, last)) is None:
            return self._streamed.read(first, last)
        return frames[:, first - early :]

    def _from(self, first: int, last: int | None) -> Samples | None:
        # After a seek back to the start, FFmpeg does not skip the same priming.
        if first == 0 and self._has_moved:
            self._decoder = _decoder(self._source, None)
        self._has_moved = True
        start, stop = (at and self._start + at / self.rate for at in (first, last))
        if (part := _played(self._decoder, start or 0.0, stop)) is None:
            return None
        frames: Samples = part.data.numpy()
        end = first + frames.shape[1]
        is_placed = round((part.pts_seconds - self._start) * self.rate) == first
        is_full = end == last or abs(end / self.rate - self.seconds) <= PADDING
        return frames if is_placed and is_full else None
