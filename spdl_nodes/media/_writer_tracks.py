"""The encoded streams of a `Writer`, which check what they are given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from spdl_nodes.engine.errors import describe, one_of
from spdl_nodes.media._arrays import as_float_samples, as_frames, as_tensor

if TYPE_CHECKING:
    from spdl_nodes.media._writer import Writer


class Track(ABC):
    """One stream of a `Writer`."""

    #: Why its encoder may refuse to open.
    _hint = ""

    def __init__(self, writer: Writer, settings: dict[str, Any]) -> None:
        self._writer, self._settings, self._count = writer, settings, 0
        self._stream: Any = None

    def write(self, data: Any, pts: Any = None) -> None:
        """Append frames or samples. Any error ends the file, which would have a gap.

        `pts` is each frame's timestamp, for a video with a `time_base`.
        """
        with self._writer._encoding():
            if (pts is None) == ("time_base" in self._settings):
                raise ValueError("add_video(time_base=...) and write(frames, pts) need each other")
            self._writer._start()
            self._count += self._append(data, pts)

    @abstractmethod
    def _open(self, encoder: Any) -> None: ...

    @abstractmethod
    def _append(self, data: Any, pts: Any) -> int: ...


class VideoTrack(Track):
    def __init__(self, writer: Writer, settings: dict[str, Any], yuv: bool) -> None:
        super().__init__(writer, settings)
        height, width = settings["height"], settings["width"]
        self._yuv, self._shape, self._latest = yuv, (3, height, width), -1
        if height % 2 or width % 2:
            self._hint = "; yuv420p needs even sides, so crop, or pass pixel_format='yuv444p'"
        if yuv and (format := settings["pixel_format"]) != "yuv444p":
            one_of("with yuv=True, pixel_format", format, ("yuv420p", "nv12", "yuv444p"))
            if self._hint:
                raise ValueError(f"{format} needs even sides, got {(height, width)}")
            self._shape = (1, height * 3 // 2, width)
        if "time_base" in settings:
            self._hint += "; not every codec takes every time_base, but libx264 does"

    def _open(self, encoder: Any) -> None:
        self._stream = encoder.add_video(**self._settings)

    def _append(self, data: Any, pts: Any) -> int:
        frames = as_frames(data)
        if self._yuv:  # as_frames has made three channels of one.
            frames = frames[:, : as_tensor(data).shape[-3]]
        if frames.shape[1:] != self._shape:
            raise ValueError(
                f"the stream takes frames of {self._shape}, got {(*frames.shape[1:],)}"
            )
        extras: dict[str, Any] = {"yuv": True} if self._yuv else {}
        if pts is not None:
            extras["pts"] = self._checked(pts, len(frames))
        if len(frames):
            self._stream.add_frames(frames.to(self._settings["device"]).contiguous(), **extras)
        return len(frames)

    def _checked(self, pts: Any, count: int) -> list[int]:
        array = np.atleast_1d(pts.numpy(force=True) if isinstance(pts, torch.Tensor) else pts)
        if array.shape != (count,) or (count and array.dtype.kind not in "iu"):
            raise TypeError(
                f"pts must be {count} whole numbers in units of time_base, got {describe(pts)}"
            )
        stamps: list[int] = array.tolist()
        for before, stamp in pairwise([self._latest, *stamps]):
            if stamp <= before:
                after = f" after {before}" if before >= 0 else ""
                raise ValueError(f"pts must rise, from 0 or later, got {stamp}{after}")
            self._latest = stamp
        return stamps


class AudioTrack(Track):
    def _open(self, encoder: Any) -> None:
        self._stream = encoder.add_audio(**self._settings)

    def _append(self, data: Any, pts: Any) -> int:
        samples, _ = as_float_samples(data, self._settings["sample_rate"])
        if len(samples) != (channels := self._settings["num_channels"]):
            raise ValueError(f"the stream has {channels} channels, got {samples.shape}")
        if samples.shape[1]:
            self._stream.add_samples(torch.from_numpy(samples))
        return int(samples.shape[1])
