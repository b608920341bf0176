"""WAV files, as views."""

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import _native_formats as native
from spdl_nodes.io._buffers import as_bytes

_dtype = cache(np.dtype)


@dataclass(frozen=True, slots=True)
class WavHeader:
    """The format and length of a WAV file, as `parse_wav` gives them."""

    sample_rate: int
    num_channels: int
    num_frames: int
    #: The bits that count. They are the top ones of a PCM sample.
    bits_per_sample: int
    encoding: Literal["pcm", "float", "alaw", "ulaw"]
    #: That of `load_wav`'s array.
    dtype: np.dtype[Any]


def parse_wav(buf: Any, *, allow_truncated: bool = False) -> WavHeader:
    """Return the header of a WAV file. The arguments are those of `load_wav`."""
    rate, channels, frames, bits, encoding, code = native.wav_header(as_bytes(buf), allow_truncated)
    return WavHeader(rate, channels, frames, bits, encoding, _dtype(code))


def load_wav(buf: Any, *, allow_truncated: bool = False) -> NDArray[Any]:
    """Return a WAV file's samples as `(frames, channels)`, in the file's own sample type.

    The array is a view, which is read-only if `buf` is. Two kinds are copied: 24-bit samples
    widen to the top of int32 (40 to 56 bits to the top of int64), and A-law and µ-law to int16.

    >>> import io, wave
    >>> with wave.open(file := io.BytesIO(), "wb") as wav:
    ...     wav.setparams((2, 2, 16_000, 0, "NONE", ""))
    ...     wav.writeframes(bytes([1, 0, 2, 0]))
    >>> sn.io.load_wav(file.getvalue())
    array([[1, 2]], dtype=int16)

    Args:
        allow_truncated: Return the whole frames of a file that is shorter than its header says,
            instead of raising. Files that were written to a pipe do not need it.
    """
    return wav_frames(as_bytes(buf), 0, sys.maxsize, allow_truncated)


def wav_frames(file: memoryview, first: int, last: int, allow_truncated: bool) -> NDArray[Any]:
    """Return `load_wav(file)[first:last]`, widening only those frames."""
    samples, code, shape = native.wav_samples(file, allow_truncated, first, last)
    array: NDArray[Any] = np.frombuffer(samples, _dtype(code))
    return array.reshape(shape)
