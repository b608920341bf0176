from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes import beton
from spdl_nodes import vision as V
from spdl_nodes.ffcv.fields.base import Decoder, Field
from spdl_nodes.ffcv.pipeline._as_numba import as_under_numba
from spdl_nodes.ffcv.pipeline._built_in import Fusing
from spdl_nodes.ffcv.pipeline._images import StoredImages
from spdl_nodes.ffcv.pipeline.operation import AllocationQuery, Code, Declaration, Operation, State
from spdl_nodes.nodes.fields.protocol import SampleOperation
from spdl_nodes.vision._geometry import CenterSquare


class SimpleRGBImageDecoder(Decoder, Fusing):
    """Gives uint8 `(N, H, W, 3)` as stored, so all images must have one size."""

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        shape, dtype = (*self._size(), 3), np.dtype(np.uint8)
        state = replace(previous_state, jit_mode=True, shape=shape, dtype=dtype)
        return state, AllocationQuery(shape, dtype)

    def _size(self) -> tuple[int, int]:
        heights, widths = self.metadata["height"], self.metadata["width"]
        if (odd := np.flatnonzero((heights != heights[0]) | (widths != widths[0]))).size:
            raise TypeError(
                f"SimpleRGBImageDecoder needs images of one size, but sample 0 is {widths[0]}x"
                f"{heights[0]} and sample {odd[0]} is {widths[odd[0]]}x{heights[odd[0]]}; start "
                "the pipeline with RandomResizedCropRGBImageDecoder or CenterCropRGBImageDecoder"
            )
        return int(heights[0]), int(widths[0])

    def _native(self, given: State) -> list[SampleOperation] | None:
        return []

    def generate_code(self) -> Code:
        """For a subclass that wraps it. A loader has its workers do the same."""
        operations, shape = self._native(State(True, "cpu", (), np.uint8)), (*self._size(), 3)

        def decode(
            ids: NDArray[Any], out: NDArray[Any], entries: NDArray[Any], storage: Any
        ) -> Any:
            return StoredImages(storage, entries, operations or [], shape).decode_batch(ids, out)

        return decode


class ResizedCropRGBImageDecoder(SimpleRGBImageDecoder):
    """Resizes a box of each image to `output_size`, which may change between epochs.

    A subclass has a property `get_crop_generator`: a function of `(height, width, self.scale,
    self.ratio)` that gives the box's top, left, height and width.
    """

    scale: Any = None
    ratio: Any = None

    def __init__(self, output_size: Sequence[int]) -> None:
        self.output_size = output_size

    def _size(self) -> tuple[int, int]:
        if np.shape(self.output_size) != (2,):
            raise TypeError(f"output_size must be (height, width), got {self.output_size!r}")
        return int(self.output_size[0]), int(self.output_size[1])

    def generate_code(self) -> Code:
        if not hasattr(self, "get_crop_generator"):
            if self._native(State(True, "cpu", (), np.uint8)):
                return super().generate_code()
            raise TypeError(f"{type(self).__name__} must define get_crop_generator")
        choose, scale, ratio = as_under_numba(self.get_crop_generator), self.scale, self.ratio
        resize = V.Decode._fuse([V.Resize(self._size())])

        def decode(
            ids: NDArray[Any], out: NDArray[Any], entries: NDArray[Any], storage: Any
        ) -> Any:
            images = StoredImages(storage, entries, [], None)
            for row, sample in zip(out, ids.tolist(), strict=True):
                image = images.decode(sample, 0)
                top, left, height, width = choose(*image.shape[:2], scale, ratio)
                row[:] = resize.decode(image[top : top + height, left : left + width], 0)
            return out

        return decode


class RandomResizedCropRGBImageDecoder(ResizedCropRGBImageDecoder):
    """The box has a random share `scale` of the area, and a random width over height `ratio`."""

    def __init__(
        self,
        output_size: Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
    ) -> None:
        super().__init__(output_size)
        self.scale, self.ratio = scale, ratio

    def _native(self, given: State) -> list[SampleOperation] | None:
        return [V.RandomResizedCrop(self._size(), tuple(self.scale), tuple(self.ratio))]


class CenterCropRGBImageDecoder(ResizedCropRGBImageDecoder):
    """The box is the central square whose side is `ratio` times the image's shorter one."""

    def __init__(self, output_size: Sequence[int], ratio: float) -> None:
        super().__init__(output_size)
        self.ratio = ratio

    def _native(self, given: State) -> list[SampleOperation] | None:
        return [CenterSquare(self.ratio), V.Resize(self._size())]


class RGBImageField(beton.RGBImageField, Field):
    """`sn.beton.RGBImageField`, but raw by default."""

    _type_id = beton.RGBImageField._type_id

    def __init__(self, write_mode: str = "raw", *arguments: Any, **options: Any) -> None:
        super().__init__(write_mode, *arguments, **options)

    def get_decoder_class(self) -> type[Operation]:
        return SimpleRGBImageDecoder
