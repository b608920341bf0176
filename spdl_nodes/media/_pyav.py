"""What the users of PyAV share."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import FormatError
from spdl_nodes.io._extras import require
from spdl_nodes.media._audio_native import refuse_incomplete
from spdl_nodes.media._source import Cursor, Source

#: FFmpeg's name for pixels of so many channels and bytes a sample.
_PIXELS = {
    (1, 1): "gray",
    (3, 1): "rgb24",
    (4, 1): "rgba",
    (1, 2): "gray16le",
    (3, 2): "rgb48le",
    (4, 2): "rgba64le",
}


def pyav(needed_by: str) -> Any:
    return require("av", "av", needed_by)


@contextmanager
def explained(av: Any, failure: str, kind: type[Exception] = ValueError) -> Iterator[None]:
    """Put `failure` before FFmpeg's few words. A full disk stays an `OSError`."""
    try:
        yield
    except av.FFmpegError as error:
        # FFmpeg's plain -1 reads as EPERM.
        if error.errno != errno.EPERM and isinstance(error, OSError | MemoryError):
            error.add_note(failure)
            raise
        raise kind(f"{failure}: {error.strerror}") from error


def open_container(av: Any, source: Source) -> Any:
    format, options = source.demuxing or (None, None)
    is_plain_path = isinstance(source.content, str) and source.demuxing is None
    file = source.content if is_plain_path else Cursor(source)
    failure = f"{source.name} cannot be read as {format} with the options {options}"
    with explained(av, failure, FormatError) if format else unreadable(av, source):
        return av.open(
            file, "r", format, container_options=options, metadata_errors="surrogateescape"
        )


def open_whole(av: Any, source: Source) -> Any:
    """Open a file that must not be cut off."""
    refuse_incomplete(source)
    return open_container(av, source)


def unreadable(av: Any, source: Source) -> Any:
    return explained(av, f"{source.name} is damaged, cut off or in an unknown format", FormatError)


def video_frame(av: Any, image: NDArray[Any]) -> Any:
    """Wrap a copy of `(C, H, W)` pixels."""
    if image.dtype.kind != "u" or (format := _PIXELS.get((len(image), image.itemsize))) is None:
        raise TypeError(
            "pixels must be uint8 or uint16, with 1, 3 or 4 channels before the height and width, "
            f"got {image.dtype} {image.shape}"
        )
    rows = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(rows), format=format)


def audio_frame(av: Any, samples: NDArray[np.float32], rate: int) -> Any:
    """Wrap a copy of `(channels, samples)`. They are interleaved: PyAV takes only 8 planes."""
    layout = f"{len(samples)}c" if len(samples) <= 8 else f"{len(samples)} channels"
    frame = av.AudioFrame.from_ndarray(samples.T.reshape(1, -1).copy(), "flt", layout)
    frame.sample_rate = rate
    return frame
