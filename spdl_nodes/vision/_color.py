"""Operations on the colours of pixels. All but `GaussianBlur` and `Grayscale` leave alpha alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from spdl_nodes.vision._arguments import (
    Adjustment,
    check_integers,
    check_numbers,
    check_probability,
)
from spdl_nodes.vision._fusion import Fusion, ImageOperation

Spread: TypeAlias = float | Sequence[float] | None

MAX_KERNEL_SIDE = 1023


def _check_spread(
    name: str, value: Any, neutral: float, bounds: tuple[float, float]
) -> tuple[float, float] | None:
    """Return (min, max), or None if it changes nothing."""
    given = check_numbers(name, 0 if value is None else value, (1, 2))
    low, high = given if len(given) == 2 else (neutral - given[0], neutral + given[0])
    if len(given) == 1 and bounds[0] == 0:
        low = max(low, 0.0)
    if not bounds[0] <= low <= high <= bounds[1]:
        raise ValueError(
            f"{name} must be a number from 0 up, or (min, max), that stays within {bounds}, "
            f"got {value!r}"
        )
    return None if low == high == neutral else (low, high)


@dataclass(frozen=True)
class ColorJitter(ImageOperation):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

        V.RandomApply([V.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)

    Args:
        brightness: The factor's `(min, max)`, or how far it may be from 1.
        contrast: Likewise.
        saturation: Likewise.
        hue: The turn's `(min, max)` within -0.5 to 0.5, or how far it may be from 0.
    """

    draws = True

    brightness: Spread = None
    contrast: Spread = None
    saturation: Spread = None
    hue: Spread = None

    def __post_init__(self) -> None:
        for name in ("brightness", "contrast", "saturation"):
            self._store(**{name: _check_spread(name, getattr(self, name), 1.0, (0, math.inf))})
        self._store(hue=_check_spread("hue", self.hue, 0.0, (-0.5, 0.5)))

    def _extend(self, fusion: Fusion) -> Fusion:
        fusion.require_bytes(self)
        ranges = (self.brightness, self.contrast, self.saturation, self.hue)
        return fusion.then(("color_jitter", *ranges), fusion.size)


@dataclass(frozen=True)
class Grayscale(ImageOperation):
    """Keep only the luma, in 1 channel or in 3 equal ones. Alpha is dropped.

    For example: `node.fields(image=[V.Resize((28, 28)), V.Grayscale()])`.
    """

    num_output_channels: int = 1

    def __post_init__(self) -> None:
        if self.num_output_channels not in (1, 3):
            raise ValueError(
                f"num_output_channels must be 1 or 3, got {self.num_output_channels!r}"
            )
        self._store(num_output_channels=int(self.num_output_channels))

    def _extend(self, fusion: Fusion) -> Fusion:
        fusion.require_bytes(self)
        for channels in (1, self.num_output_channels):
            if channels != fusion.channels:
                fusion = fusion.then(("convert_channels", fusion.channels), fusion.size)
                fusion = fusion.with_pipeline(result_channels=channels)
        return fusion


@dataclass(frozen=True)
class GaussianBlur(ImageOperation):
    """Blur with a random standard deviation. The image is reflected at its edges.

        V.RandomApply([V.GaussianBlur(23)], p=0.5)

    Args:
        kernel_size: An odd number, or `(width, height)`.
        sigma: The standard deviation in pixels, or its `(min, max)`.
    """

    draws = True

    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        sides = check_integers("kernel_size", self.kernel_size, (1, 2), 1, MAX_KERNEL_SIDE)
        if not all(side % 2 for side in sides):
            raise ValueError(f"kernel_size must be odd, got {self.kernel_size!r}")
        sigma = check_numbers("sigma", self.sigma, (1, 2))
        if not 0 < sigma[0] <= sigma[-1]:
            raise ValueError(f"sigma must be above zero, or such a (min, max), got {self.sigma!r}")
        self._store(kernel_size=(sides[0], sides[-1]), sigma=(sigma[0], sigma[-1]))

    def _extend(self, fusion: Fusion) -> Fusion:
        fusion.require_bytes(self)
        return fusion.then(("gaussian_blur", self.kernel_size, self.sigma), fusion.size)


class _RandomAdjustment(ImageOperation):
    """One fixed adjustment, made with probability `p`."""

    draws = True
    p: float

    def __post_init__(self) -> None:
        self._store(p=check_probability(self.p))

    def _adjust(self, fusion: Fusion, kind: Adjustment, amount: float = 0) -> Fusion:
        fusion.require_bytes(self)
        return fusion.then(("random_adjustment", int(kind), amount, self.p), fusion.size)


@dataclass(frozen=True)
class RandomGrayscale(_RandomAdjustment):
    """With probability `p`, give every colour channel the luma: `V.RandomGrayscale(0.2)`."""

    p: float = 0.1

    def _extend(self, fusion: Fusion) -> Fusion:
        return self._adjust(fusion, Adjustment.SATURATION, 0)


@dataclass(frozen=True)
class RandomInvert(_RandomAdjustment):
    """With probability `p`, take each level from 255: `V.RandomInvert(0.1)`."""

    p: float = 0.5

    def _extend(self, fusion: Fusion) -> Fusion:
        return self._adjust(fusion, Adjustment.INVERT)


@dataclass(frozen=True)
class RandomSolarize(_RandomAdjustment):
    """With probability `p`, invert the levels from `threshold` to 255: `V.RandomSolarize(128)`."""

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(threshold=check_numbers("threshold", self.threshold, (1,))[0])

    def _extend(self, fusion: Fusion) -> Fusion:
        return self._adjust(fusion, Adjustment.SOLARIZE, self.threshold)


@dataclass(frozen=True)
class RandomPosterize(_RandomAdjustment):
    """With probability `p`, keep only each level's highest `bits`: `V.RandomPosterize(4)`."""

    bits: int
    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(bits=check_integers("bits", self.bits, (1,), 0, 8)[0])

    def _extend(self, fusion: Fusion) -> Fusion:
        return self._adjust(fusion, Adjustment.POSTERIZE, self.bits)


@dataclass(frozen=True)
class RandomAutocontrast(_RandomAdjustment):
    """With probability `p`, stretch each channel to span 0 to 255: `V.RandomAutocontrast()`."""

    p: float = 0.5

    def _extend(self, fusion: Fusion) -> Fusion:
        return self._adjust(fusion, Adjustment.AUTOCONTRAST)


@dataclass(frozen=True)
class RandomEqualize(_RandomAdjustment):
    """With probability `p`, flatten each channel's histogram: `V.RandomEqualize()`."""

    p: float = 0.5

    def _extend(self, fusion: Fusion) -> Fusion:
        return self._adjust(fusion, Adjustment.EQUALIZE)


@dataclass(frozen=True)
class RandomAdjustSharpness(_RandomAdjustment):
    """With probability `p`, blur (a factor under 1) or sharpen: `V.RandomAdjustSharpness(2)`."""

    sharpness_factor: float
    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        (factor,) = check_numbers("sharpness_factor", self.sharpness_factor, (1,))
        if factor < 0:
            raise ValueError(f"sharpness_factor must be 0 or more, got {self.sharpness_factor!r}")
        self._store(sharpness_factor=factor)

    def _extend(self, fusion: Fusion) -> Fusion:
        return self._adjust(fusion, Adjustment.SHARPNESS, self.sharpness_factor)
