"""What the users of PyAV share."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import FormatError
from spdl_nodes.io._extras import require
from spdl_nodes.media._audio_headers import read_header, refuse_missing_end
from spdl_nodes.media._source import Source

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


def as_options(options: Mapping[str, Any] | None) -> dict[str, str]:
    return {str(key): str(value) for key, value in (options or {}).items()}


@contextmanager
def explained(av: Any, failure: str, kind: type[ValueError] = ValueError) -> Iterator[None]:
    """Put `failure` before FFmpeg's few words. A full disk stays an `OSError`."""
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, OSError | MemoryError):
            error.add_note(failure)
            raise
        raise kind(f"{failure}: {error.strerror}") from error


@contextmanager
def opened(av: Any, source: Source) -> Iterator[Any]:
    refuse_missing_end(source, read_header(source, allow_truncated=False))
    file = source.content if isinstance(source.content, str) else _SourceFile(source)
    with unreadable(av, source):
        container = av.open(file, metadata_errors="surrogateescape")
    with container:
        yield container


def unreadable(av: Any, source: Source) -> Any:
    return explained(av, f"{source.name} is damaged, cut off or in an unknown format", FormatError)


class _SourceFile(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._source.read_at(self._position, self._source.size if size < 0 else size)
        self._position += len(data)
        return bytes(data)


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
