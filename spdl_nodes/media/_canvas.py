"""Where decoded frames go: a decoder, and the memory that its frames are converted into."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import FormatError, _native_image
from spdl_nodes.io._image_pipeline import ImagePipeline
from spdl_nodes.io._picture import Picture
from spdl_nodes.media._forced import ForcedFrame, packet_decoder
from spdl_nodes.media._libav import newest_library
from spdl_nodes.media._source import naming
from spdl_nodes.media._tracks import Coded, Coding

#: Planes, or for the rarer pixel formats upright `(H, W, 3)` RGB.
Raw: TypeAlias = Picture | NDArray[np.uint8]
Step: TypeAlias = tuple[str, int, int, int, int]

_PLANAR = re.compile(r"(yuv[aj]?4(44|22|20|40)p|gray)(\d+le)?")
#: FFmpeg, too, takes a stream that names no matrix for BT.601.
MATRICES = {
    **dict.fromkeys((None, "unknown", "reserved", "bt470bg", "smpte170m"), "bt601"),
    "bt709": "bt709",
    "bt2020nc": "bt2020",
}


@cache
def _is_planar(pixel_format: str) -> bool:
    return _PLANAR.fullmatch(pixel_format) is not None


def is_full_range(pixel_format: str | None, color_range: str | None) -> bool:
    return color_range == "pc" or (pixel_format or "").startswith(("yuvj", "gray"))


def cpu_decoder(coding: Coding) -> Any:
    with naming(coding.name):
        return packet_decoder(coding.codec, coding.decoding)


def trace(pipeline: ImagePipeline, name: str, size: tuple[int, int], seed: int) -> list[Step]:
    """Return what the pipeline does to frames of this size."""
    for kind, *box in pipeline.operations:
        if kind == "crop" and (box[0] + box[2] > size[0] or box[1] + box[3] > size[1]):
            raise ValueError(
                f"crop={tuple(box)} reaches outside {name}, whose frames have the height and "
                f"width {size}; it is (top, left, height, width)"
            )
    steps = _native_image.trace(pipeline, size, seed)
    if not isinstance(steps, list):
        raise FormatError(f"Cannot transform {name}: {steps}")
    return [("crop", 0, 0, *size), *steps]


class Canvas(ABC):
    """Collects one batch of frames after another."""

    #: Like torchcodec's `VideoPacketDecoder`. Its frames last until it is next called.
    decoder: Any

    @abstractmethod
    def begin(self, count: int) -> None: ...

    @abstractmethod
    def put(self, frame: Any, slots: Sequence[int]) -> None:
        """Write a frame of the decoder's, or what `keep` has made of one."""

    @abstractmethod
    def finish(self) -> Any: ...

    def put_runs(self, runs: Iterable[Iterable[Coded]], slots: Mapping[int, list[int]]) -> bool:
        """Decode and write all frames at once, given their slots by timestamp, if it can."""
        return False

    def keep(self, frame: Any) -> Any:
        """Return what stands for the frame once the decoder has moved on."""
        return frame

    def close(self) -> None:
        return


class RawCanvas(Canvas):
    """Gives a list of frames that are not converted."""

    def __init__(self, coding: Coding) -> None:
        self._coding = coding
        self._converter: Any = None

    @cached_property
    def decoder(self) -> Any:
        return cpu_decoder(self._coding)

    def begin(self, count: int) -> None:
        self._frames: Any = [None] * count

    def put(self, frame: Any, slots: Sequence[int]) -> None:
        raw = self._raw(frame)
        for slot in slots:
            self._frames[slot] = raw

    def finish(self) -> Any:
        return self._frames

    def _raw(self, frame: Any) -> Raw:
        pixel_format, matrix = frame.pixel_format, MATRICES.get(frame.color_space)
        if matrix is None or not _is_planar(pixel_format):
            return self._rgb(frame)
        try:
            luma, *chroma = (plane.numpy() for plane in frame.planes[:3])
        except RuntimeError:  # Its rows run from the bottom up.
            return self._rgb(frame)
        if not chroma:
            row = np.full(frame.width, 1 << (frame.bit_depth - 1), luma.dtype)
            chroma = [np.broadcast_to(row, luma.shape)] * 2
        full_range, coding = is_full_range(pixel_format, frame.color_range), self._coding
        return Picture(
            (luma, *chroma), frame.bit_depth, matrix, full_range, coding.orientation, coding.size
        )

    def _rgb(self, frame: Any) -> NDArray[np.uint8]:
        from torchcodec.decoders import ColorConverter

        with naming(self._coding.name):
            if isinstance(frame, ForcedFrame):
                pixels = frame.rgb()
            else:
                self._converter = self._converter or ColorConverter("cpu")
                pixels = self._converter.convert(frame).data.permute(1, 2, 0).numpy()
        orientation, size = self._coding.orientation, self._coding.size
        if orientation > 4:
            pixels = pixels.transpose(1, 0, 2)
        pixels = pixels[:: -1 if orientation in (3, 4, 7, 8) else 1]
        pixels = pixels[:, :: -1 if orientation in (2, 3, 6, 7) else 1]
        if pixels.shape[:2] != size:
            return ImagePipeline(operations=(("resize", size, BILINEAR),)).decode(pixels)
        return np.ascontiguousarray(pixels)


#: The native form of an antialiased bilinear filter.
BILINEAR = (1, True)


class CpuCanvas(RawCanvas):
    """Gives a `(T, H, W, C)` array of frames that have been through a pipeline, all by one seed."""

    def __init__(
        self, coding: Coding, pipeline: ImagePipeline, seed: int, out: NDArray[Any] | None = None
    ) -> None:
        self._size = trace(pipeline, coding.name, coding.size, seed)[-1][3:]
        super().__init__(coding)
        self._pipeline, self._seeds, self._out = pipeline, np.array([seed], np.uint64), out

    def begin(self, count: int) -> None:
        shape = (count, *self._size, self._pipeline.result_channels)
        self._frames = np.empty(shape, self._pipeline.dtype) if self._out is None else self._out

    def put(self, frame: Any, slots: Sequence[int]) -> None:
        first, *others = slots
        out = self._frames[first : first + 1]
        render(self._pipeline, self._coding.name, [self._raw(frame)], self._seeds, out)
        if others:
            self._frames[others] = out

    def put_runs(self, runs: Iterable[Iterable[Coded]], slots: Mapping[int, list[int]]) -> bool:
        """torchcodec takes the GIL five times a packet, which costs a fifth of a small clip."""
        if (library := newest_library()) is None:
            return False
        coding, codec = self._coding, self._coding.codec
        options = {
            "threads": 1,
            "has_b_frames": codec.video_delay,
            "colorspace": codec.color_space,
            "color_range": codec.color_range,
            "log_level_offset": 64,  # Silent.
        }
        pairs = tuple((name, str(value)) for name, value in options.items() if value is not None)
        is_done = _native_image.decode_runs(
            self._pipeline,
            int(self._seeds[0]),
            (library, codec.codec, codec.extradata, pairs),
            coding.orientation,
            coding.size,
            tuple(map(list, runs)),
            {pts: first for pts, (first, *_) in slots.items()},
            self._frames,
        )
        for first, *others in slots.values() if is_done else ():
            if others:
                self._frames[others] = self._frames[first]
        return is_done


def render(
    pipeline: ImagePipeline,
    name: str,
    frames: Sequence[Any],
    seeds: NDArray[np.uint64],
    out: NDArray[Any],
) -> None:
    for error in pipeline.decode_into(frames, seeds, out).values():
        error.add_note(f"It is a frame of {name}.")
        raise error
