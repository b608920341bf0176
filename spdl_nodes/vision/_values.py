"""Operations that turn bytes into floats. They fold into one table of 256 values a channel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from spdl_nodes.nodes.fields.operation import FieldOperation
from spdl_nodes.vision._arguments import check_flag, check_numbers, per_channel
from spdl_nodes.vision._fusion import Fusion, ImageOperation
from spdl_nodes.vision._on_device import ConvertBatch, NormalizeBatch

_DTYPES = (torch.uint8, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Normalize(ImageOperation):
    """Scale bytes to 0..1, subtract `mean` and divide by `std`, giving float32.

    It equals torchvision's `ToTensor()` followed by `Normalize(mean, std)`. After `ToDtype`, it
    takes the floats as they are and keeps their type.

        V.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

    Args:
        mean: One number, or one for each channel.
        std: Likewise; none may be zero.
        inplace: Has no effect.
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]
    inplace: bool = False

    def __post_init__(self) -> None:
        std = check_numbers("std", self.std, (1, 3, 4))
        if 0 in std:
            raise ValueError(f"std must not hold a zero, but is {self.std!r}")
        self._store(mean=check_numbers("mean", self.mean, (1, 3, 4)), std=std)
        self._store(inplace=check_flag("inplace", self.inplace))

    def _extend(self, fusion: Fusion) -> Fusion:
        if fusion.floats_from == "Normalize":
            raise ValueError("Normalize cannot follow Normalize; normalize once")
        statistics = [
            per_channel("mean", self.mean, fusion.channels),
            per_channel("std", self.std, fusion.channels),
        ]

        def normalize(values: torch.Tensor) -> torch.Tensor:
            if values.dtype == torch.uint8:
                values = values.float() / 255
            mean, std = values.new_tensor(statistics)[:, :, None]
            return values.sub(mean).div(std)

        return fusion.map_values("Normalize", normalize)

    def _on_batch(self) -> FieldOperation:
        mean, std = (check_numbers("", each, (1, 3, 4)) for each in (self.mean, self.std))
        return NormalizeBatch(mean, std)


@dataclass(frozen=True)
class ToDtype(ImageOperation):
    """Give the result another type.

        node.fields(image=[V.Resize((64, 64)), V.Normalize(mean, std), V.ToDtype(torch.bfloat16)])

    Args:
        dtype: `torch.float32`, `torch.float16` or `torch.bfloat16`. Bytes may stay `torch.uint8`.
        scale: Bring bytes to 0..1. Floats are never scaled.
    """

    dtype: torch.dtype
    scale: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype) or self.dtype not in _DTYPES:
            raise ValueError(f"dtype must be one of {_DTYPES}, got {self.dtype!r}")
        self._store(scale=check_flag("scale", self.scale))

    def _extend(self, fusion: Fusion) -> Fusion:
        if self.dtype == torch.uint8:
            fusion.require_bytes(self)
            return fusion

        def convert(values: torch.Tensor) -> torch.Tensor:
            scales = self.scale and values.dtype == torch.uint8
            return values.to(self.dtype) * (1 / 255) if scales else values.to(self.dtype)

        return fusion.map_values(fusion.floats_from or "ToDtype", convert)

    def _on_batch(self) -> FieldOperation:
        return ConvertBatch(self.dtype, self.scale)
