"""A recording at the rate and channels asked for, whose samples are found by time."""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.media._audio_convert import Conversion, Samples
from spdl_nodes.media._audio_recording import Recording, joined
from spdl_nodes.media._times import Span

#: Eight days at the highest rate, and nine months at 48 kHz.
_LAST_SAMPLE = (1 << 40) - 1


def nearest_sample(seconds: Fraction, rate: int) -> int:
    return math.floor(seconds * rate + Fraction(1, 2))


class Converted:
    def __init__(self, recording: Recording, rate: int | None, channels: int | None) -> None:
        self._recording = recording
        self._conversion = conversion = Conversion(
            recording.name, recording.rate, recording.channels, rate, channels
        )
        self.rate, self.channels = conversion.rate, conversion.channels
        #: The timestamp of sample 0, in samples.
        self.pts = nearest_sample(recording.origin, self.rate)

    def length(self) -> int:
        return self._conversion.length(self._recording.length())

    def span(self, start: Fraction | None, stop: Fraction | None) -> tuple[int, int | None]:
        """Return the samples from `start` to before `stop`."""
        return (
            0 if start is None else self._sample_at(start),
            None if stop is None else self._sample_at(stop),
        )

    def _sample_at(self, seconds: Fraction) -> int:
        return min(max(nearest_sample(seconds, self.rate) - self.pts, 0), _LAST_SAMPLE)

    def empty_window(self, start: Fraction | None, stop: Fraction | None) -> ValueError:
        held = self.pts / self.rate, (self.pts + self.length()) / self.rate
        return Span(start, stop).empty(self._recording.name, held, "audio")

    def read(
        self, first: int, last: int | None, out: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]:
        """Return the samples from `first` to before `last`, or as many of them as there are."""
        if last is not None and last <= first:
            return np.empty((self.channels, 0), np.float32)
        low, high = self._conversion.needs(first, last or first + 1)
        return self._render(self._recording.read(low, last and high), low, first, last, out)

    def chunks(self, first: int, last: int | None, size: int) -> Iterator[NDArray[np.float32]]:
        """Yield what `read` returns, `size` samples at a time."""
        offset = end = self._conversion.needs(first, first + 1)[0]
        blocks, held = self._recording.blocks(offset), []
        for start in range(first, _LAST_SAMPLE if last is None else last, size):
            stop = start + size if last is None else min(start + size, last)
            low, high = self._conversion.needs(start, stop)
            while end < high and (block := next(blocks, None)) is not None:
                held.append(block)
                end += block.shape[1]
            frames = joined(held, self._recording.channels)[:, low - offset :]
            held, offset = [frames], low
            if not (chunk := self._render(frames, low, start, stop)).shape[1]:
                return
            yield chunk

    def _render(
        self,
        frames: Samples,
        offset: int,
        first: int,
        last: int | None,
        out: NDArray[np.float32] | None = None,
    ) -> NDArray[np.float32]:
        end = self._conversion.length(offset + frames.shape[1]) if frames.shape[1] else first
        count = max((end if last is None else min(last, end)) - first, 0)
        out = np.empty((self.channels, count), np.float32) if out is None else out[:, :count]
        if count:
            self._conversion.write(frames, offset, first, out)
        return out
