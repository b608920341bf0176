"""Fuses a field's image operations into one decoder."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.io._image_pipeline import ImagePipeline
from spdl_nodes.nodes.fields.protocol import Decoder, SampleOperation


def to_items(values: torch.Tensor) -> NDArray[Any]:
    """NumPy has no bfloat16, so uint16 holds its bits."""
    values = values.contiguous()
    return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).numpy()


def from_items(items: NDArray[Any]) -> torch.Tensor:
    values = torch.from_numpy(items)
    return values.view(torch.bfloat16) if values.dtype == torch.uint16 else values


@dataclass(frozen=True)
class Fusion:
    """The operations fused so far."""

    pipeline: ImagePipeline
    #: The result's (height, width), or None if it depends on the sample.
    size: tuple[int, int] | None = None
    is_empty: bool = True
    #: The latest operation that made floats, if any has.
    floats_from: str | None = None

    @property
    def channels(self) -> int:
        return self.pipeline.result_channels

    def extended(self, operations: Sequence[Any]) -> "Fusion":
        fusion = self
        for operation in operations:
            if not isinstance(operation, ImageOperation):
                raise TypeError(f"{operation!r} is not an image operation, so it cannot join them")
            fusion = replace(operation._extend(fusion), is_empty=False)
            if fusion.size and fusion.size[0] * fusion.size[1] > fusion.pipeline.max_pixels:
                raise ValueError(
                    f"{operation!r} gives more than the limit of {fusion.pipeline.max_pixels} "
                    "pixels; if that is intended, start with Decode(max_pixels=...)"
                )
        return fusion

    def then(self, native_operation: tuple[Any, ...], size: tuple[int, int] | None) -> Self:
        if self.pipeline.paints and native_operation[0] != "random_erasing":
            raise ValueError("no crop or flip can follow RandomErasing on floats; erase last")
        operations = (*self.pipeline.operations, native_operation)
        return replace(self.with_pipeline(operations=operations), size=size)

    def with_pipeline(self, **changes: Any) -> Self:
        return replace(self, pipeline=self.pipeline._replace(**changes))

    def map_values(self, name: str, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """Change each value by `function`, which is given `(channels, count)` of them."""
        table = self.pipeline.table
        if table is None:
            table = np.tile(np.arange(256, dtype=np.uint8), (self.channels, 1))
        table, *paints = (
            to_items(function(from_items(items))) for items in (table, *self.pipeline.paints)
        )
        return replace(self.with_pipeline(table=table, paints=tuple(paints)), floats_from=name)

    def require_bytes(self, operation: "ImageOperation") -> None:
        """Floats are always made last, so only what moves or erases pixels may follow."""
        if self.floats_from:
            raise ValueError(
                f"{type(operation).__name__} cannot follow {self.floats_from}, as it works on "
                f"bytes; move {self.floats_from} to the end"
            )


class ImageOperation(SampleOperation):
    """The base of the operations, which are frozen dataclasses."""

    @abstractmethod
    def _extend(self, fusion: Fusion) -> Fusion:
        """Return `fusion` followed by this operation."""

    def _store(self, **checked_arguments: object) -> None:
        for name, value in checked_arguments.items():
            object.__setattr__(self, name, value)

    @classmethod
    def _fuse(cls, operations: Sequence[SampleOperation]) -> Decoder:
        return ImageDecoder(Fusion(ImagePipeline()).extended(operations))


class GeometricOperation(ImageOperation):
    def _moves_pixels(self) -> bool:
        return True


class ImageDecoder(Decoder):
    def __init__(self, fusion: Fusion) -> None:
        self.pipeline = fusion.pipeline
        self._floats_from = fusion.floats_from
        self.shape = None if fusion.size is None else (*fusion.size, fusion.channels)
        self.dtype = fusion.pipeline.dtype

    def decode_into(
        self, values: Sequence[Any], seeds: NDArray[np.uint64], out: NDArray[Any]
    ) -> dict[int, Exception]:
        return self.pipeline.decode_into(values, seeds, out)

    def decode(self, value: Any, seed: int) -> NDArray[Any]:
        return self.pipeline.decode(value, int(seed))

    def as_tensor(self, batch: NDArray[Any]) -> torch.Tensor:
        return from_items(batch).permute(0, 3, 1, 2)

    def resume(self, operations: Sequence[SampleOperation]) -> Decoder:
        if self._floats_from:
            raise ValueError(
                f"image operations take bytes, but {self._floats_from} has made floats before "
                f"{list(operations)}; move {self._floats_from} after PerSample or Views"
            )
        channels = self.pipeline.result_channels
        pixels = ImagePipeline(
            channels, max_pixels=self.pipeline.max_pixels, result_channels=channels
        )
        return ImageDecoder(Fusion(pixels, is_empty=False).extended(operations))
