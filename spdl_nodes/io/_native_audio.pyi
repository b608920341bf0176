from typing import Any

import numpy as np
from numpy.typing import NDArray

def convert(
    source: NDArray[Any],
    source_first: int,
    gains: NDArray[np.float32],
    weights: NDArray[np.float32],
    up: int,
    down: int,
    first: int,
    out: NDArray[np.float32],
    /,
) -> None:
    """Mix and resample, without the GIL. `csrc/audio/convert.h` describes `weights`.

    `source` is `(channels, frames)` of int16, int32 or float32, from frame `source_first` of a
    recording on. `out` receives the converted recording from sample `first` on.
    """

def decode_flac(
    frames: memoryview, bits: int, block_size: int, first: int, out: NDArray[np.int32], /
) -> tuple[int, int]:
    """Fill `out` from sample `first` on. Return how many are sound, and the offset reached."""

def decode_mp3(library: int, frames: bytes | memoryview, out: NDArray[np.float32], /) -> bool:
    """Fill `out` from the frames after a Xing frame, by the libavcodec with this `dlopen` handle.

    Return False unless they are sound, of one format, and exactly as long as `out`.
    """

def release_pages(mapping: memoryview, /) -> None:
    """Take a mapped file's pages out of this process. Any other memory would be zeroed."""
