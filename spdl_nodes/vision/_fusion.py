"""Fuses a field's image operations into one decoder."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.io._image_pipeline import ImagePipeline
from spdl_nodes.nodes.field_protocol import Decoder, SampleOperation


@dataclass(frozen=True)
class Fusion:
    """The operations fused so far."""

    pipeline: ImagePipeline
    #: The result's (height, width), or None if it depends on the sample.
    size: tuple[int, int] | None = None
    is_empty: bool = True

    def then(self, native_operation: tuple[Any, ...], size: tuple[int, int] | None) -> Self:
        operations = (*self.pipeline.operations, native_operation)
        return replace(self, pipeline=self.pipeline._replace(operations=operations), size=size)

    def require_bytes(self, operation: "ImageOperation") -> None:
        """Normalize always runs last, so what only moves pixels may follow it, and nothing else."""
        if self.pipeline.table is not None:
            name = type(operation).__name__
            raise ValueError(f"{name} cannot follow Normalize; normalize once, at the end")


class ImageOperation(SampleOperation):
    """The base of the operations, which are frozen dataclasses."""

    @abstractmethod
    def _extend(self, fusion: Fusion) -> Fusion:
        """Return `fusion` followed by this operation."""

    def _store(self, **checked_arguments: object) -> None:
        for name, value in checked_arguments.items():
            object.__setattr__(self, name, value)

    @classmethod
    def fuse(cls, operations: Sequence[SampleOperation]) -> Decoder:
        fusion = Fusion(ImagePipeline())
        for operation in operations:
            if not isinstance(operation, ImageOperation):
                raise TypeError(f"{operation!r} is not an image operation, so it cannot join them")
            fusion = replace(operation._extend(fusion), is_empty=False)
            if fusion.size and fusion.size[0] * fusion.size[1] > fusion.pipeline.max_pixels:
                raise ValueError(
                    f"{operation!r} gives more than the limit of {fusion.pipeline.max_pixels} "
                    "pixels; if that is intended, start with Decode(max_pixels=...)"
                )
        return ImageDecoder(fusion)


class ImageDecoder(Decoder):
    def __init__(self, fusion: Fusion) -> None:
        self._pipeline = fusion.pipeline
        self.shape = None if fusion.size is None else (*fusion.size, fusion.pipeline.channels)
        self.dtype = fusion.pipeline.dtype

    def decode_into(
        self, values: Sequence[Any], seeds: NDArray[np.uint64], out: NDArray[Any]
    ) -> dict[int, Exception]:
        return self._pipeline.decode_into(values, seeds, out)

    def decode(self, value: Any, seed: int) -> NDArray[Any]:
        return self._pipeline.decode(value, int(seed))

    def as_tensor(self, batch: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(batch).permute(0, 3, 1, 2)
