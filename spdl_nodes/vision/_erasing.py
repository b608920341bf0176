"""Operations that paint over a part of the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from spdl_nodes.vision._arguments import (
    Fill,
    check_fill,
    check_flag,
    check_integers,
    check_numbers,
    check_probability,
    check_range,
    check_ratio,
    native_fill,
    per_channel,
)
from spdl_nodes.vision._fusion import Fusion, ImageOperation, from_items, to_items

#: Noise is drawn from this many equally likely values of the normal distribution.
_QUANTILES = 4096


@dataclass(frozen=True)
class RandomErasing(ImageOperation):
    """With probability `p`, paint over a rectangle of random area and aspect ratio.

        node.fields(image=[..., V.Normalize(mean, std), V.RandomErasing(0.25, value="random")])

    Args:
        p: The probability.
        scale: The range of the rectangle's area, as a fraction of the image's.
        ratio: The range of its height over its width.
        value: One value, one for each channel, or `"random"` for standard normal noise. Before
            `Normalize` or `ToDtype`, only levels from 0 to 255.
        inplace: Has no effect. The field's own value is never written to.
    """

    draws = True

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: float | Sequence[float] | Literal["random"] = 0.0
    inplace: bool = False

    def __post_init__(self) -> None:
        scale = check_range("scale", self.scale)
        if scale[1] > 1:
            raise ValueError(f"scale must be from 0 to 1, got {self.scale!r}")
        if not isinstance(self.value, str):
            self._store(value=check_numbers("value", self.value, (1, 3, 4)))
        elif self.value != "random":
            raise ValueError(f"value must be numbers or 'random', got {self.value!r}")
        self._store(
            p=check_probability(self.p),
            scale=scale,
            ratio=check_ratio(self.ratio),
            inplace=check_flag("inplace", self.inplace),
        )

    def _extend(self, fusion: Fusion) -> Fusion:
        operation = ("random_erasing", self.p, self.scale, self.ratio)
        table, paints = fusion.pipeline.table, fusion.pipeline.paints
        if table is None:
            return fusion.then((*operation, self._fill(fusion.channels), -1), fusion.size)
        paint = to_items(self._paint(fusion.channels).to(from_items(table).dtype))
        fusion = fusion.then((*operation, (0, 0, 0, 0), len(paints)), fusion.size)
        return fusion.with_pipeline(paints=(*paints, paint))

    def _fill(self, channels: int) -> tuple[int, ...]:
        try:
            levels = check_fill(self.value)
        except (TypeError, ValueError):
            raise ValueError(
                f"RandomErasing has value={self.value!r}, but the image is still bytes; give "
                "levels from 0 to 255, or move it after Normalize"
            ) from None
        return native_fill(levels, channels, "value")

    def _paint(self, channels: int) -> torch.Tensor:
        if self.value != "random":
            values = per_channel("value", self.value, channels)
            return torch.tensor(values, dtype=torch.float32, device="cpu")[:, None]
        shares = (torch.arange(_QUANTILES, dtype=torch.float64, device="cpu") + 0.5) / _QUANTILES
        quantiles: torch.Tensor = torch.special.ndtri(shares)
        return quantiles.float().expand(channels, -1)


@dataclass(frozen=True)
class Cutout(ImageOperation):
    """FFCV's: fill a square at a uniformly random place wholly inside the image."""

    draws = True

    size: int
    fill: Fill = 0

    def __post_init__(self) -> None:
        self._store(size=check_integers("size", self.size, (1,), 0)[0], fill=check_fill(self.fill))

    def _extend(self, fusion: Fusion) -> Fusion:
        fusion.require_bytes(self)
        if fusion.size and self.size > min(fusion.size):
            raise ValueError(f"a square of {self.size} does not fit in an image of {fusion.size}")
        fill = native_fill(self.fill, fusion.channels)
        return fusion.then(("cutout", self.size, fill), fusion.size)
