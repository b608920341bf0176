"""Brings decoded samples to float32 at another rate and channel count, any stretch at a time."""

import math
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.engine.errors import whole_number
from spdl_nodes.io import FormatError
from spdl_nodes.io import _native_audio as native

#: `(channels, frames)` with any strides. Whole numbers fill their type's range.
Samples: TypeAlias = NDArray[Any]

MAX_SAMPLE_RATE = 1_536_000
MAX_CHANNELS = 1024
#: A larger rise in rate comes from a damaged header, and would fill the memory.
_MOST_UPSAMPLING = 1024
# A Kaiser-windowed sinc with the width, cut-off and shape that FFmpeg's resampler has by default.
_ZERO_CROSSINGS, _CUTOFF, _KAISER_BETA = 32, 0.97, 9.0
#: Rates with a ratio of large numbers use the nearest of these phases, which errs by under -80 dB.
_MOST_PHASES = 16384
_TAPS_MULTIPLE = 8
_NATIVE_TYPES = frozenset(map(np.dtype, (np.int16, np.int32, np.float32)))
_SIDE = math.sqrt(0.5)
#: The left channel's share of 5.1 and 7.1, after ITU-R BS.775. The bass channel has none.
_TO_LEFT = {6: (1, 0, _SIDE, 0, _SIDE, 0), 8: (1, 0, _SIDE, 0, _SIDE, 0, _SIDE, 0)}
_MIRRORED = [1, 0, 2, 3, 5, 4, 7, 6]


def checked_rate(sample_rate: Any) -> int:
    return _within("sample_rate", sample_rate, MAX_SAMPLE_RATE)


def checked_format(sample_rate: Any, channels: Any) -> tuple[int | None, int | None]:
    """Check the two arguments of that name, where None keeps the file's own."""
    return (
        None if sample_rate is None else checked_rate(sample_rate),
        None if channels is None else _within("channels", channels, MAX_CHANNELS),
    )


def _within(name: str, value: Any, most: int) -> int:
    if (number := whole_number(name, value, 1)) > most:
        raise ValueError(f"{name} must be at most {most}, got {number}")
    return number


def reach_seconds(to_rate: int | None) -> float:
    """Return how far past a window the resampler may look, in a file of 1 kHz or more."""
    return _ZERO_CROSSINGS / min(to_rate or 1000, 1000)


class Conversion:
    """From one recording's format to another. Sample 0 of both lies at the same time."""

    def __init__(
        self, name: str, rate: int, channels: int, to_rate: int | None, to_channels: int | None
    ) -> None:
        self.rate, self.channels = to_rate or rate, to_channels or channels
        if rate > MAX_SAMPLE_RATE or self.rate > rate * _MOST_UPSAMPLING:
            raise FormatError(f"{name} claims {rate} Hz, which cannot be brought to {self.rate} Hz")
        common = math.gcd(rate, self.rate)
        self._up, self._down = self.rate // common, rate // common
        self._weights = _weights(self._up, self._down)
        if (gains := _gains(channels, self.channels)) is None:
            raise ValueError(
                f"{name} has {channels} channels, and there is no standard way to make "
                f"{self.channels} of them; pass channels=1, or None and mix them yourself"
            )
        self._gains = gains

    def length(self, frames: int) -> int:
        """Return how many samples a recording of `frames` becomes."""
        return -(-frames * self._up // self._down)

    def needs(self, first: int, last: int) -> tuple[int, int]:
        """Return the range of frames that the samples from `first` to before `last` depend on."""
        reach = self._weights.shape[1] // 2
        low, high = (sample * self._down // self._up for sample in (first, last - 1))
        return max(low - max(reach - 1, 0), 0), high + reach + 1

    def write(self, frames: Samples, offset: int, first: int, out: NDArray[np.float32]) -> None:
        """Fill `out` from sample `first` on, given the recording's frames from `offset` on."""
        frames = in_native_type(frames)
        native.convert(frames, offset, self._gains, self._weights, self._up, self._down, first, out)


def in_native_type(frames: Samples) -> Samples:
    """Return int16, int32 or float32 of the same loudness."""
    if frames.dtype in _NATIVE_TYPES:
        return frames
    floats = frames.astype(np.float32)
    if frames.dtype.kind != "f":
        floats *= 2.0 ** (1 - 8 * frames.itemsize)
        floats -= frames.dtype.kind == "u"
    return floats


@lru_cache(maxsize=32)
def _weights(up: int, down: int) -> NDArray[np.float32]:
    if up == down:
        return np.empty((0, 0), np.float32)
    bandwidth = min(_CUTOFF * up / down, 1.0)
    reach = math.ceil(_ZERO_CROSSINGS / 2 / bandwidth)
    taps = -(-2 * reach // _TAPS_MULTIPLE) * _TAPS_MULTIPLE
    phases = min(up, math.ceil(_MOST_PHASES * bandwidth))
    distance = np.arange(taps) - (taps // 2 - 1) - np.arange(phases + 1)[:, None] / phases
    inside = np.maximum(1 - (distance / reach) ** 2, 0)
    weights = np.sinc(distance * bandwidth) * np.i0(_KAISER_BETA * np.sqrt(inside)) * (inside > 0)
    table: NDArray[np.float32] = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return table


@lru_cache(maxsize=32)
def _gains(given: int, wanted: int) -> NDArray[np.float32] | None:
    """A row for each output channel. Each sums to one, so that no mix clips."""
    if given > MAX_CHANNELS:
        return None
    if given == wanted:
        shares = np.eye(given)
    elif 1 in (given, wanted):
        shares = np.ones((wanted, given))
    elif wanted == 2 and given in _TO_LEFT:
        left = np.array(_TO_LEFT[given])
        shares = np.stack([left, left[_MIRRORED[:given]]])
    else:
        return None
    gains: NDArray[np.float32] = (shares / shares.sum(1, keepdims=True)).astype(np.float32)
    return gains
