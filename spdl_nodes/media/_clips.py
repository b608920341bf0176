"""Field operations that take a clip from a video."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.seeds import hashes, make_key
from spdl_nodes.io._file import unwrapped
from spdl_nodes.io._gpu import Device
from spdl_nodes.io._image_pipeline import ImagePipeline
from spdl_nodes.io._upload import move_tensor
from spdl_nodes.media._canvas import render, trace
from spdl_nodes.media._decoding import decode_chosen
from spdl_nodes.media._rendering import Rendering, gpu_or_none
from spdl_nodes.media._source import open_source
from spdl_nodes.media._times import Timeline, rate
from spdl_nodes.media._video import open_tracks
from spdl_nodes.nodes.fields.protocol import Decoder, SampleOperation

_OF_THE_START = make_key("clip")


@dataclass(frozen=True)
class _Clip(SampleOperation):
    _decodes: ClassVar[bool] = True

    num_frames: int
    _: KW_ONLY
    #: "cuda" decodes with NVDEC, and gives the batch on that device.
    device: Device = "cpu"

    def __post_init__(self) -> None:
        whole_number("num_frames", self.num_frames, least=1)
        gpu_or_none(self.device)

    @abstractmethod
    def _choose(self, timeline: Timeline, draw: int) -> NDArray[np.int64]:
        """Return the clip's frames, given 64 random bits."""

    @classmethod
    def _fuse(cls, operations: Sequence[SampleOperation]) -> Decoder:
        clip = operations[0] if operations else None
        if not isinstance(clip, _Clip):
            raise TypeError(
                f"{cls.__name__} reads the stored video, so it must be first in its list"
            )
        return _ClipDecoder(_image_decoder(operations[1:]), clip)


@dataclass(frozen=True)
class _EvenClip(_Clip):
    stride: int = 1
    _: KW_ONLY
    #: In place of `stride`, take the frames that are on screen at this rate.
    fps: float | Fraction | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("stride", self.stride, least=1)
        if rate(self.fps) is not None and self.stride != 1:
            raise ValueError("give either stride or fps, but not both")

    @abstractmethod
    def _start(self, starts: int, draw: int) -> int:
        """Pick the first frame from `range(starts)`."""

    def _choose(self, timeline: Timeline, draw: int) -> NDArray[np.int64]:
        steps = self.num_frames - 1
        if (fps := rate(self.fps)) is None:
            start = self._start(max(len(timeline) - steps * self.stride, 1), draw)
            return np.minimum(start + self.stride * np.arange(steps + 1), len(timeline) - 1)
        time_base = timeline.time_base
        too_late = int(timeline.ends[-1]) - math.ceil(steps / fps / time_base)
        start = self._start(max(int(timeline.pts.searchsorted(too_late)), 1), draw)
        origin = int(timeline.pts[start]) * time_base
        return np.array([timeline.shown_at(origin + step / fps) for step in range(steps + 1)])


class RandomClip(_EvenClip):
    """Take `num_frames` frames, `stride` apart, from a random place in a video.

    It starts a field's list, and any image operations may follow: each makes one draw for the
    whole clip. The batch is `(N, T, C, H, W)`. A video that is too short repeats its last frame.

    Args:
        num_frames: `T`.
        stride: The step between them, in frames.
        fps: In place of `stride`, take the frames that are on screen at this rate.
        device: "cuda" decodes with NVDEC, and gives the batch on that device.
    """

    draws = True

    def _start(self, starts: int, draw: int) -> int:
        return draw * starts >> 64


class CenterClip(_EvenClip):
    """Take `num_frames` frames from the middle of a video. The rest is as in `RandomClip`."""

    def _start(self, starts: int, draw: int) -> int:
        return (starts - 1) // 2


class UniformClip(_Clip):
    """Cut a video into `num_frames` equally long parts, and take the middle frame of each.

    In all else it is like `RandomClip`.
    """

    def _choose(self, timeline: Timeline, draw: int) -> NDArray[np.int64]:
        first, parts = int(timeline.pts[0]), 2 * self.num_frames
        length = int(timeline.ends[-1]) - first
        middles = (first + Fraction(length * odd, parts) for odd in range(1, parts, 2))
        return np.array([timeline.shown_at(middle * timeline.time_base) for middle in middles])


def _image_decoder(operations: Sequence[SampleOperation]) -> Any:
    """Return the decoder of `vision`'s operations, which holds their native pipeline."""
    if not operations:
        return None
    decoder = type(operations[0])._fuse(operations)
    if not isinstance(getattr(decoder, "pipeline", None), ImagePipeline):
        raise TypeError(f"{operations[0]!r} is not an image operation, so it cannot act on a clip")
    return decoder


class _FramesDecoder(Decoder):
    """Runs image operations on the frames of a `(T, C, H, W)` tensor."""

    def __init__(self, images: Any) -> None:
        self._images = images
        self._pipeline: ImagePipeline = ImagePipeline() if images is None else images.pipeline
        self.dtype, self.shape = self._pipeline.dtype, None

    def decode(self, value: Any, seed: int) -> Any:
        if not (isinstance(value, torch.Tensor) and value.ndim == 4 and len(value)):
            raise TypeError("image operations on a clip take a (T, C, H, W) tensor")
        pipeline = self._pipeline
        size = trace(pipeline, "the clip", (value.shape[2], value.shape[3]), seed)[-1][3:]
        out = np.empty((len(value), *size, pipeline.result_channels), self.dtype)
        render(pipeline, "the clip", list(value), np.full(len(value), seed, np.uint64), out)
        return out

    def decode_into(
        self, values: Sequence[Any], seeds: NDArray[np.uint64], out: NDArray[Any]
    ) -> dict[int, Exception]:
        errors = {}
        for row, (value, seed) in enumerate(zip(values, seeds.tolist(), strict=True)):
            try:
                self._write(value, seed, out[row])
            except Exception as error:
                errors[row] = error
        return errors

    def _write(self, value: Any, seed: int, out: NDArray[Any]) -> None:
        out[...] = self.decode(value, seed)

    def as_tensor(self, batch: Any) -> torch.Tensor:
        if isinstance(batch, torch.Tensor):
            return batch
        if self._images is None:
            return torch.from_numpy(batch).permute(0, 1, 4, 2, 3)
        frames: torch.Tensor = self._images.as_tensor(batch.reshape(-1, *batch.shape[2:]))
        return frames.view(*batch.shape[:2], *frames.shape[1:])

    def resume(self, operations: Sequence[SampleOperation]) -> Decoder:
        if self._images is None:
            return _FramesDecoder(_image_decoder(operations))
        return _FramesDecoder(self._images.resume(operations))


class _ClipDecoder(_FramesDecoder):
    def __init__(self, images: Any, clip: _Clip) -> None:
        super().__init__(images)
        self._clip, self._device = clip, gpu_or_none(clip.device)
        if self._device is None and images is not None and images.shape is not None:
            self.shape = (clip.num_frames, *images.shape)
        if self._device is not None and self._pipeline.paints:
            raise ValueError("a clip on a GPU cannot be erased as floats; erase before Normalize")

    def decode(self, value: Any, seed: int) -> Any:
        if self._device is None:
            return self._load(value, Rendering(self._pipeline, None, seed))
        rendering = Rendering(self._pipeline._replace(table=None), self._device, seed)
        frames = rendering.as_tensor(self._load(value, rendering))
        if (table := self._pipeline.table) is None:
            return frames
        values = move_tensor(self._images.as_tensor(table.T[None, None])[0, :, 0], self._device)
        return values[torch.arange(len(values), device=frames.device).view(-1, 1, 1), frames.int()]

    def _write(self, value: Any, seed: int, out: NDArray[Any]) -> None:
        self._load(value, Rendering(self._pipeline, None, seed, out))

    def _load(self, value: Any, rendering: Rendering) -> Any:
        draw = hashes(_OF_THE_START, np.array([rendering.seed], np.uint64)).item()
        tracks = open_tracks(open_source(unwrapped(value)), None, rendering)
        return decode_chosen(tracks, lambda t: self._clip._choose(t, draw), rendering.open).frames

    def collate(
        self, name: str, samples: list[Any], empty: Callable[..., NDArray[Any]]
    ) -> tuple[torch.Tensor, dict[str, Any]] | None:
        if self._device is None:
            return None
        if len(sizes := {tuple(clip.shape[2:]) for clip in samples}) > 1:
            raise ValueError(
                f"field {name!r} has the sizes {sorted(sizes)} in one batch; end its list with an "
                "operation that gives one size, or pass stack=False"
            )
        return torch.stack([clip.permute(0, 2, 3, 1) for clip in samples]).permute(
            0, 1, 4, 2, 3
        ), {}
