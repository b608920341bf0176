"""Chooses where frames are decoded and converted, and carries a pipeline's geometry to the GPU."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.io._gpu import Device, as_device
from spdl_nodes.io._image_pipeline import ImagePipeline
from spdl_nodes.io._upload import move_tensor
from spdl_nodes.media._canvas import MATRICES, Canvas, CpuCanvas, Step, is_full_range, trace
from spdl_nodes.media._nvdec import open_decoder
from spdl_nodes.media._tracks import Coding

#: Anticlockwise, for the orientations that hold no mirror.
_QUARTER_TURNS = {1: 0, 8: 1, 3: 2, 6: 3}


def gpu_or_none(device: Device) -> torch.device | None:
    """Check a user's `device`, and return None for the CPU."""
    checked = as_device(device)
    if checked.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or a CUDA device, got {device!r}")
    return None if checked.type == "cpu" else checked


@dataclass(frozen=True)
class Rendering:
    """What becomes of each frame. On a GPU the pipeline must give bytes."""

    pipeline: ImagePipeline
    device: torch.device | None = None
    seed: int = 0
    #: Memory for the result, on the CPU.
    out: NDArray[Any] | None = None

    def open(self, coding: Coding, may_use_gpu: Callable[[], bool]) -> Canvas:
        # Opened even if it is not used, for its one clear error where there is no GPU.
        decoder = None if self.device is None else open_decoder(coding.codec, self.device)
        if decoder is not None:
            with ExitStack() as unused:
                unused.callback(decoder.close)
                cut = _Cut.of(trace(self.pipeline, coding.name, coding.size, self.seed))
                fits = coding.orientation in _QUARTER_TURNS and coding.codec.color_space in MATRICES
                if fits and cut is not None and coding.decoding is None and may_use_gpu():
                    unused.pop_all()
                    return _GpuCanvas(coding, decoder, cut)
        return CpuCanvas(coding, self.pipeline, self.seed, self.out)

    def as_tensor(self, frames: NDArray[Any] | torch.Tensor) -> torch.Tensor:
        """Return `(T, C, H, W)` on the device, for what a canvas gave."""
        if isinstance(frames, torch.Tensor):
            return frames
        tensor = torch.from_numpy(frames).permute(0, 3, 1, 2)
        return tensor if self.device is None else move_tensor(tensor, self.device)


@dataclass
class _Cut:
    """Crops and flips around at most one resize, as a crop, the resize, a crop and flips."""

    box: list[int]
    size: Sequence[int]
    window: list[int]
    #: Vertical, then horizontal.
    flips: list[bool]

    @classmethod
    def of(cls, steps: list[Step]) -> "_Cut | None":
        box = current = list(steps[0][1:])
        size, flips = None, [False, False]
        for kind, *step in steps[1:]:
            if kind == "crop":
                for axis, is_flipped in enumerate(flips):
                    spare = current[axis + 2] - step[axis + 2]
                    current[axis] += spare - step[axis] if is_flipped else step[axis]
                current[2:] = step[2:]
            elif kind == "resize" and size is None:
                size, current = step[2:], [0, 0, *step[2:]]
            elif kind.startswith("flip"):
                flips[kind == "flip_horizontal"] ^= True
            else:
                return None
        if size is None:
            return cls(box, box[2:], [0, 0, *box[2:]], flips)
        return cls(box, size, current, flips)


class _GpuCanvas(Canvas):
    def __init__(self, coding: Coding, decoder: Any, cut: _Cut) -> None:
        self._coding, self.decoder, self._cut = coding, decoder, cut
        codec = coding.codec
        self._options = {
            "matrix": MATRICES[codec.color_space],
            "full_range": is_full_range(codec.pixel_format, codec.color_range),
            "quarter_turns": _QUARTER_TURNS[coding.orientation],
            "flip": cut.flips[1],
        }

    def begin(self, count: int) -> None:
        self._frames: torch.Tensor = self.decoder.empty(count, *self._cut.size)
        self._kept: list[tuple[torch.Tensor, Sequence[int]]] = []

    def keep(self, frame: Any) -> torch.Tensor:
        kept: torch.Tensor = self.decoder.empty(1, *self._cut.size)
        self._convert(frame, kept[0])
        return kept

    def put(self, frame: Any, slots: Sequence[int]) -> None:
        if isinstance(frame, torch.Tensor):
            self._kept.append((frame, slots))  # Copied in `finish`, on the caller's stream.
            return
        for slot in slots:
            self._convert(frame, self._frames[slot])

    def finish(self) -> torch.Tensor:
        frames: torch.Tensor = self.decoder.finish(self._frames)
        for kept, slots in self._kept:
            for slot in slots:
                frames[slot] = self.decoder.finish(kept)[0]
        top, left, height, width = self._cut.window
        if self._cut.flips[1]:
            left = self._cut.size[1] - left - width
        frames = frames[:, :, top : top + height, left : left + width]
        frames = frames.flip(2) if self._cut.flips[0] else frames
        return frames.contiguous(memory_format=torch.channels_last)

    def close(self) -> None:
        self.decoder.close()

    def _convert(self, frame: Any, out: torch.Tensor) -> None:
        size = (frame.height, frame.width)[:: -1 if self._coding.orientation > 4 else 1]
        box = self._cut.box
        if size != self._coding.size:  # The stream has changed its size.
            scales = np.divide(size, self._coding.size)
            start = np.floor(box[:2] * scales)
            end = np.minimum(np.ceil(np.add(box[:2], box[2:]) * scales), size)
            box = [int(value) for value in (*start, *(end - start))]
        self.decoder.convert(frame, out, crop=tuple(box), **self._options)
