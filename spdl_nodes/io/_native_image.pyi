from collections.abc import Sequence
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

# The fields of `_image_pipeline.ImagePipeline`.
_Pipeline: TypeAlias = tuple[Any, ...]
# A path, an encoded image, contiguous uint8 (height, width, 1 to 4 channels), or a `Picture`.
_Input: TypeAlias = str | memoryview | NDArray[np.uint8] | tuple[Any, ...]
# What is wrong with the image, an errno, or None if another decoder has to read the format.
_Failure: TypeAlias = str | int | None

LIBJPEG_VERSION: Final[str | None]
SIMD: Final[str]
MAX_FILE_BYTES: Final[int]
MAX_SIDE: Final[int]

def decode_into(
    pipeline: _Pipeline,
    inputs: tuple[_Input | None, ...],
    seeds: NDArray[np.uint64],
    out: NDArray[Any],
    /,
) -> dict[int, _Failure]:
    """Write each input that is not None to its row of `out`, without the GIL."""

def decode(
    pipeline: _Pipeline, input: _Input, seed: int, /
) -> tuple[object, int, int, int] | _Failure:
    """Return the owner of the new pixels, their address, height and width."""

def libav_version(library: int, /) -> int:
    """Return the version of the libavcodec behind a `dlopen` handle, or 0 if it is not usable."""

def decode_runs(
    pipeline: _Pipeline,
    seed: int,
    decoder: tuple[int, str, bytes, tuple[tuple[str, str], ...]],
    orientation: int,
    size: tuple[int, int],
    runs: tuple[Sequence[tuple[Any, ...]], ...],
    rows: dict[int, int],
    out: NDArray[Any],
    /,
) -> bool:
    """Decode runs of a video's packets, and write the frame of each pts in `rows`, without the GIL.

    `decoder` is a dlopen handle that reaches libavcodec, a codec, its extradata and its options.
    Return False if anything is amiss.
    """

def measure(pipeline: _Pipeline, input: _Input, /) -> tuple[int, int] | _Failure:
    """Return the height and width that the operations start from, without decoding."""

def follow_mask(
    pipeline: _Pipeline, mask: NDArray[np.uint8], seed: int, fill: bytes, /
) -> tuple[object, int, int, int] | _Failure:
    """Like `decode`, but only move the pixels, whose channels are the bytes of one id."""

def follow_boxes(
    pipeline: _Pipeline, corners: NDArray[np.float64], size: tuple[int, int], seed: int, /
) -> tuple[int, int] | _Failure:
    """Move and clip `(K, 4)` corners in place. Return the result's height and width."""

def trace(
    pipeline: _Pipeline, size: tuple[int, int], seed: int, /
) -> list[tuple[str, int, int, int, int]] | _Failure:
    """Return the steps for an image of this size: a name, and the top, left, height and width.

    The names are "crop", "resize" (bilinear), "flip_horizontal", "flip_vertical" and "other".
    """

def jpeg_orientation(file: memoryview, /) -> int:
    """Return a JPEG's orientation, 1 to 8."""

def open_jpeg(path: str, max_pixels: int, /) -> tuple[object, int, int, bytes, bool] | None:
    """Read a JPEG that Pillow would decode alike, or return None, whatever the reason.

    The result is a handle, the height, the width, the header and whether that holds metadata.
    """

def render_steps(
    source: object,
    steps: tuple[tuple[Any, ...], ...],
    table: NDArray[Any] | None,
    planar: bool,
    out: NDArray[Any],
    /,
) -> bool:
    """Write the RGB result of the steps, on a JPEG's handle or on pixels, without the GIL.

    Return False if the JPEG turns out to be damaged.
    """
