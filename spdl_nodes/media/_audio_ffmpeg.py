"""Recordings that FFmpeg decodes, packet by packet."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, dropwhile
from statistics import median_low
from typing import Any

from spdl_nodes.io import FormatError
from spdl_nodes.media._audio_convert import Samples
from spdl_nodes.media._audio_headers import Header, is_joined
from spdl_nodes.media._audio_recording import Recording, joined
from spdl_nodes.media._demuxers import MISTIMED_AFTER_SEEK, open_demuxer
from spdl_nodes.media._forced import packet_decoder
from spdl_nodes.media._input import NamedDecoder
from spdl_nodes.media._source import Source

#: A decoder that starts less than this many seconds in might as well start at 0.
NEAR_START = 1
#: The timestamps of this many seconds of frames tell where a seek has landed.
_TIMED = 0.5
#: Enough for overlapping blocks, and for the 511 bytes that a full-rate MP3 frame may borrow.
_BRIEF_WARM_UP = 0.35
#: In a file of their own, these have a timestamp to the sample and no state that lasts. AAC and
#: AC-3 add noise from a generator that runs from the start, and Matroska counts milliseconds.
_EXACT_AFTER_SEEK = ("mp3", "mp2", "vorbis", "opus", "flac", "pcm_")
#: Frames end a multiple of this many samples apart. A timestamp that says otherwise was rounded,
#: as in a file that was converted from Matroska.
_GRAIN = {"vorbis": 64, "opus": 120}
#: A header's duration may include this many seconds of priming and padding.
PADDING = 0.3


def warm_up_seconds(codec: str, rate: int, channels: int) -> float:
    """Return how long a decoder takes to forget that it started in the middle."""
    if codec != "mp3":
        return _BRIEF_WARM_UP if codec in ("vorbis", "flac") else 1.0
    if rate >= 32_000:
        return _BRIEF_WARM_UP
    # A frame may borrow 255 bytes from those before it, and at 8 kbit/s these hold very few.
    room = 576_000 // rate - (15 if channels == 1 else 23)
    return _BRIEF_WARM_UP + 255 / room * 576 / rate


def decoded(
    name: str, parameters: Any, decoding: NamedDecoder | None, packets: Iterable[Any]
) -> Iterator[Any]:
    """Yield torchcodec's `RawAudioSamples`, all in one format."""
    first = None
    for frame in _frames(parameters, decoding, packets):
        shape = frame.sample_rate, frame.num_channels
        if shape != (first := first or shape):
            raise FormatError(
                f"{name} changes from {first[0]} Hz and {first[1]} channels to {shape[0]} Hz and "
                f"{shape[1]} channels at {frame.pts_seconds:.3f} s; convert it to one format "
                "with ffmpeg"
            )
        yield frame


def _frames(
    parameters: Any, decoding: NamedDecoder | None, packets: Iterable[Any]
) -> Iterator[Any]:
    decoder = packet_decoder(parameters, decoding)
    for packet in packets:
        try:
            yield from decoder.decode(packet)
        except RuntimeError:
            # Tags that FFmpeg does not know reach the decoder as packets.
            if parameters.codec != "mp3" or packet.data[:1].tolist() == [0xFF]:
                raise
    yield from decoder.drain()


def start_of(frames: list[Any], zero: float) -> int:
    """Return where consecutive frames start, in samples after the time `zero`."""
    starts: list[int] = []
    count = 0
    for frame in frames:
        if frame.pts is not None:
            starts.append(round((frame.pts_seconds - zero) * frame.sample_rate) - count)
        count += frame.num_samples
    # Single timestamps are off where Vorbis changes its block size.
    return median_low(starts or [0])


class Streamed(Recording):
    """Decodes packet by packet, so that memory stays flat and a read can stop early."""

    def __init__(self, source: Source, header: Header, stream: int | None, exact: bool) -> None:
        self.name, self._source, self._header, self._stream = source.name, source, header, stream
        with source.reading():
            demuxer = self._open()
            self._parameters = parameters = demuxer.streams[0].codec_parameters
            own = demuxer.streams[0].metadata.duration_seconds_from_header
            #: By the header, which may be guessing.
            self.seconds: float = own or demuxer.metadata.duration_seconds_from_header or 0.0
            frames = self._decoded(demuxer)
            if (head := next(frames, None)) is None:
                raise FormatError(f"{self.name} has an audio stream without any samples")
        self.rate, self.channels, self._start = head.sample_rate, len(head.data), head.pts_seconds
        #: The position of the first decoded sample. Ogg hides what lies before time 0.
        self._first = 0
        if header.kind == "ogg" and head.pts is not None and self._start < 0:
            self._first, self._start = round(self._start * self.rate), 0.0
        self._boundary = self._first + head.num_samples
        self._grain = _GRAIN.get(parameters.codec, 1) if exact else 1
        self.origin = Fraction(self._start if header.has_clock else 0)
        is_exact = header.counts_samples and parameters.codec.startswith(_EXACT_AFTER_SEEK)
        is_exact &= (header.kind, parameters.codec) != ("ogg", "flac")  # Mistimed near its end.
        self.seeks = head.pts is not None and (is_exact or not exact)
        self.seeks &= not parameters.codec.startswith(MISTIMED_AFTER_SEEK)
        self._unread: Iterator[Any] | None = chain([head], frames)

    def _open(self) -> Any:
        return open_demuxer(self._source, "audio", self._stream)

    def _decoded(self, packets: Iterable[Any]) -> Iterator[Any]:
        return decoded(self.name, self._parameters, self._source.decoding, packets)

    def length(self) -> int:
        position, frames = self._from(max(int((self.seconds - PADDING) * self.rate), 0))
        return position + sum(block.shape[1] for block in self._checked(position, frames))

    def read(self, first: int, last: int | None) -> Samples:
        return joined(self._between(first, last), self.channels)

    def blocks(self, first: int) -> Iterator[Samples]:
        return self._between(first, None)

    def _between(self, first: int, last: int | None) -> Iterator[Samples]:
        position, frames = self._from(first)
        for block in self._checked(position, frames):
            if (end := position + block.shape[1]) > first:
                yield block[:, max(first - position, 0) : None if last is None else last - position]
            if last is not None and end >= last:
                return
            position = end

    def _checked(self, position: int, frames: Iterator[Any]) -> Iterator[Samples]:
        try:
            with self._source.reading():
                for frame in frames:
                    position += frame.num_samples
                    yield frame.data.numpy()
        except FormatError:
            if not self._header.allows_truncated:
                raise
        if self._header.states_length and position / self.rate + PADDING < self.seconds:
            raise FormatError(
                f"{self.name} is cut off: it has {position / self.rate:.2f} s of the "
                f"{self.seconds:.2f} s that its header promises; fetch it again, or keep what is "
                "there with load_audio(allow_truncated=True)"
            )

    def _from(self, first: int) -> tuple[int, Iterator[Any]]:
        """Return decoded frames that are right from `first` on, and where they start."""
        with self._source.reading():
            if self.seeks and (found := self._seek(first)):
                return found
            unread, self._unread = self._unread, None
            return self._first, unread or self._decoded(self._open())

    def _seek(self, first: int) -> tuple[int, Iterator[Any]] | None:
        warm_up = warm_up_seconds(self._parameters.codec, self.rate, self.channels)
        if first < (warm_up + NEAR_START) * self.rate:
            return None
        if is_joined(self._source, self._header, first / self.rate + _TIMED):
            return None
        demuxer, early, count = self._open(), [], 0
        time = self._start + first / self.rate - warm_up
        tick = time / self._parameters.time_base
        try:
            demuxer.seek(time)
            # Ogg lands at the start of a page, which holds a second.
            packets = dropwhile(lambda each: _ends_before(each, tick), demuxer)
            for frame in (frames := self._decoded(packets)):
                early.append(frame)
                if (count := count + frame.num_samples) >= _TIMED * self.rate:
                    break
        except RuntimeError:  # Not every container can seek, nor every decoder start anywhere.
            return None
        if not early or (early[0].sample_rate, early[0].num_channels) != (self.rate, self.channels):
            return None
        position = start_of(early, self._start)
        if (position + early[0].num_samples - self._boundary) % self._grain:
            return None
        is_early = position <= first - (warm_up - _BRIEF_WARM_UP / 4) * self.rate
        return (position, chain(early, frames)) if is_early else None


def _ends_before(packet: Any, tick: float) -> bool:
    return packet.pts is not None and packet.duration > 0 and packet.pts + packet.duration < tick
