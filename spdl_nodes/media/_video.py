"""Frames of a video, in one call or step by step."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.errors import describe
from spdl_nodes.io import _native_image
from spdl_nodes.io._gpu import Device
from spdl_nodes.io._image_pipeline import ImagePipeline
from spdl_nodes.media._audio_native import refuse_incomplete
from spdl_nodes.media._canvas import BILINEAR, Raw, RawCanvas, render, trace
from spdl_nodes.media._decoding import Choose, Chosen, decode_chosen
from spdl_nodes.media._demux import Demuxed, Packets, packets_of, read_window, whole
from spdl_nodes.media._demuxers import open_demuxer
from spdl_nodes.media._mp4 import open_mp4
from spdl_nodes.media._rendering import Rendering, gpu_or_none
from spdl_nodes.media._source import Source, open_source
from spdl_nodes.media._times import Seconds, Span, Timeline, rate, window
from spdl_nodes.media._tracks import HeldTrack, ScannedTrack, Track
from spdl_nodes.storage import StorageOptions

Indices = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class _Timed:
    #: int64 `(T,)`: each frame's own timestamp, in units of `time_base` seconds.
    pts: torch.Tensor
    #: The unit of `pts`, in seconds.
    time_base: Fraction
    #: float64 `(T,)`: how long each frame is on screen in the file.
    duration_seconds: torch.Tensor

    @property
    def pts_seconds(self) -> torch.Tensor:
        """float64 `(T,)`: when each frame appears, on the file's clock."""
        return self.pts.double() * self.time_base.numerator / self.time_base.denominator

    def __len__(self) -> int:
        return len(self.pts)


@dataclass(frozen=True, eq=False)
class Video(_Timed):
    """RGB frames and their times. `len()` is the number of frames."""

    #: uint8 `(T, 3, H, W)`, in channels-last memory.
    data: torch.Tensor

    def __repr__(self) -> str:
        return f"Video(data={tuple(self.data.shape)}, pts_seconds={self.pts_seconds.numpy()})"


@dataclass(frozen=True, eq=False)
class RawVideo(_Timed):
    """Decoded frames that `convert_video` has yet to turn into RGB. It pickles."""

    #: The file, for messages.
    name: str
    #: The upright (height, width).
    size: tuple[int, int]
    _frames: list[Raw] = field(repr=False)


def load_video(
    src: Any,
    indices: Indices | None = None,
    size: Sequence[int] | None = None,
    *,
    start: Seconds | None = None,
    stop: Seconds | None = None,
    fps: float | Fraction | None = None,
    crop: Sequence[int] | None = None,
    device: Device = "cpu",
    stream: int | None = None,
    **options: Unpack[StorageOptions],
) -> Video:
    """Decode a video's frames, upright and as RGB: all of them, some by number, or a window.

        clip = load_video("dive.mp4", [0, 8, 16], size=(112, 112)).data

    Args:
        src: A path, URL, `sn.File`, buffer, binary file object or `Input`.
        indices: Frame numbers, in any order and with repeats. Negative ones count from the end.
        size: `(height, width)`, after the crop. The filter is bilinear, with antialiasing.
        start, stop: In place of `indices`, the frames that start in `[start, stop)`, in seconds on
            the file's clock.
        fps: Take the frames of the window that are on screen at this rate.
        crop: `(top, left, height, width)` in the upright frame.
        device: "cuda" decodes with NVDEC.
        stream: The stream's index in the file. FFmpeg's choice by default.
        options: The storage options, for a URL.
    """
    span = Span(*window(start, stop), rate(fps))
    choose = _chooser(indices, span)
    rendering = Rendering(geometry(size, crop), gpu_or_none(device))
    tracks = open_tracks(open_source(src, **options), stream, rendering, span)
    chosen = decode_chosen(tracks, choose, rendering.open)
    return Video(rendering.as_tensor(chosen.frames), **_times_of(chosen))


def decode_video(packets: Packets | Demuxed, *, fps: float | Fraction | None = None) -> RawVideo:
    """Decode the window that `demux` has read: all its frames, or those on screen at `fps`."""
    held = whole(packets_of("video", packets, "decode_video"), "stream_video")
    track, span = HeldTrack(held), Span(held.start, held.stop, rate(fps))
    if not held.packets:
        raise span.empty(held.name)
    chosen = decode_chosen([track], _chooser(None, span), lambda coding, _: RawCanvas(coding))
    return RawVideo(held.name, track.coding.size, chosen.frames, **_times_of(chosen))


def convert_video(
    raw: RawVideo, size: Sequence[int] | None = None, *, crop: Sequence[int] | None = None
) -> Video:
    """Crop, resize and convert what `decode_video` gave, as `load_video` does."""
    if not isinstance(raw, RawVideo):
        raise TypeError(f"convert_video takes what decode_video gives, got {describe(raw)}")
    pipeline = geometry(size, crop)
    out = np.empty((len(raw), *trace(pipeline, raw.name, raw.size, 0)[-1][3:], 3), np.uint8)
    render(pipeline, raw.name, raw._frames, np.zeros(len(raw), np.uint64), out)
    data = Rendering(pipeline).as_tensor(out)
    return Video(data, pts=raw.pts, time_base=raw.time_base, duration_seconds=raw.duration_seconds)


def open_tracks(
    source: Source, stream: int | None, rendering: Rendering, span: Span | None = None
) -> Iterator[Track]:
    """Yield the ways to read a file, the quickest first."""
    refuse_incomplete(source)
    # NVDEC needs the pixel format and the colours up front, which only FFmpeg finds.
    if stream is None and rendering.device is None and (plain := open_mp4(source)):
        yield plain
    if span is None or (span.start is None and span.stop is None):
        yield ScannedTrack(source, stream)
        return
    held = read_window(source, open_demuxer(source, "video", stream), span.start, span.stop)[
        "video"
    ]
    # Without packets the window is empty, and the error should say where the frames are.
    yield HeldTrack(held) if held.packets else ScannedTrack(source, stream)


def geometry(size: Any, crop: Any) -> ImagePipeline:
    """Check a user's `size` and `crop`."""
    operations: list[tuple[Any, ...]] = []
    if crop is not None:
        operations.append(
            ("crop", *checked_sides("crop", crop, "(top, left, height, width)", 0, 0, 1, 1))
        )
    if size is not None:
        operations.append(
            ("resize", checked_sides("size", size, "(height, width)", 1, 1), BILINEAR)
        )
    return ImagePipeline(operations=tuple(operations))


def checked_sides(name: str, given: Any, meaning: str, *least: int) -> tuple[int, ...]:
    message = f"{name} must be {meaning} in whole pixels, got {given!r}"
    try:
        sides = tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(message) from None
    fits = (low <= side <= _native_image.MAX_SIDE for low, side in zip(least, sides, strict=False))
    if len(sides) != len(least) or not all(fits):
        raise ValueError(message)
    return sides


def _chooser(indices: Any, span: Span) -> Choose:
    if indices is None:
        return partial(Timeline.during, span=span)
    if span != Span():
        raise ValueError("give either indices, or start, stop and fps, but not both")
    array = indices.numpy(force=True) if isinstance(indices, torch.Tensor) else np.asarray(indices)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise TypeError(f"indices must be a list of frame numbers, like [0, 8], got {indices!r}")
    return partial(Timeline.at, indices=array.astype(np.int64))


def times(pts: Any, ends: Any, time_base: Fraction) -> dict[str, Any]:
    """Return the fields of a `Video` for frames that are on screen from `pts` to `ends`."""
    pts = np.asarray(pts, np.int64)
    durations = (ends - pts) * float(time_base.numerator) / time_base.denominator
    return {
        "pts": torch.from_numpy(pts),
        "time_base": time_base,
        "duration_seconds": torch.from_numpy(durations),
    }


def _times_of(chosen: Chosen) -> dict[str, Any]:
    timeline, positions = chosen.timeline, chosen.positions
    return times(timeline.pts[positions], timeline.ends[positions], timeline.time_base)
