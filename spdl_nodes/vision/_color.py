"""Operations on the values of pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spdl_nodes.vision._arguments import check_numbers, per_channel
from spdl_nodes.vision._fusion import Fusion, ImageOperation


@dataclass(frozen=True)
class Normalize(ImageOperation):
    """Scale to 0..1, subtract `mean` and divide by `std`, giving float32.

    It equals torchvision's `ToTensor()` followed by `Normalize(mean, std)`.

        V.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

    Args:
        mean: One number, or one for each channel.
        std: Likewise; none may be zero.
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]

    def __post_init__(self) -> None:
        std = check_numbers("std", self.std, (1, 3, 4))
        if 0 in std:
            raise ValueError(f"std must not hold a zero, but is {self.std!r}")
        self._store(mean=check_numbers("mean", self.mean, (1, 3, 4)), std=std)

    def _extend(self, fusion: Fusion) -> Fusion:
        fusion.require_bytes(self)
        channels = fusion.pipeline.channels
        mean = np.array(per_channel("mean", self.mean, channels), np.float32)
        std = np.array(per_channel("std", self.std, channels), np.float32)
        levels = np.arange(256, dtype=np.float32) / np.float32(255)
        table = np.divide(levels - mean[:, None], std[:, None], dtype=np.float32)
        return replace(fusion, pipeline=fusion.pipeline._replace(table=table))
