"""Operations that turn, shear, scale and shift an image. Angles are in degrees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spdl_nodes.io._native_image import MAX_SIDE
from spdl_nodes.vision._arguments import (
    INTERPOLATIONS,
    Fill,
    Interpolation,
    check_fill,
    check_flag,
    check_interpolation,
    check_numbers,
    native_fill,
)
from spdl_nodes.vision._fusion import Fusion, GeometricOperation

#: Far past any use, and small enough that no coordinate overflows.
_LARGEST = 16 * MAX_SIDE


class Warping(GeometricOperation):
    """An operation that samples the image through an affine map."""

    draws = True
    interpolation: Interpolation
    fill: Fill

    def __post_init__(self) -> None:
        interpolation = check_interpolation(self.interpolation, INTERPOLATIONS[:3])
        self._store(interpolation=interpolation, fill=check_fill(self.fill))

    def _sampling(self, fusion: Fusion) -> tuple[Any, ...]:
        fusion.require_bytes(self)
        return INTERPOLATIONS.index(self.interpolation), native_fill(self.fill, fusion.channels)


def _check_bounded(name: str, value: Any, counts: tuple[int, ...]) -> tuple[float, ...]:
    numbers = check_numbers(name, value, counts)
    if max(map(abs, numbers)) > _LARGEST:
        raise ValueError(f"{name} must be from {-_LARGEST} to {_LARGEST}, got {value!r}")
    return numbers


def _check_angles(name: str, value: Any, counts: tuple[int, ...] = (1, 2)) -> tuple[float, ...]:
    """Return one (min, max), or two in a row."""
    angles = _check_bounded(name, value, counts)
    if len(angles) == 1:
        angles = (0 - angles[0], angles[0])
    if angles[0] > angles[1] or angles[-2] > angles[-1]:
        raise ValueError(f"{name} must be a number from 0 up, or (min, max), got {value!r}")
    return angles


def _check_center(center: Any) -> tuple[float, ...] | None:
    return None if center is None else _check_bounded("center", center, (2,))


@dataclass(frozen=True)
class RandomRotation(Warping):
    """Turn anticlockwise by a random angle.

        node.fields(image=[V.Resize((64, 64)), V.RandomRotation(15, "bilinear")])

    Args:
        degrees: The angle's `(min, max)`, or how far it may be from 0.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`.
        expand: Grow the result to hold the corners, so that its size varies.
        center: The `(x, y)` to turn about, by default the middle.
        fill: The level of what is uncovered: one, or one for each channel.
    """

    degrees: float | Sequence[float]
    interpolation: Interpolation = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Fill = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(
            degrees=_check_angles("degrees", self.degrees),
            expand=check_flag("expand", self.expand),
            center=_check_center(self.center),
        )

    def _extend(self, fusion: Fusion) -> Fusion:
        arguments = (self.degrees, self.expand, self.center, self._sampling(fusion))
        return fusion.then(("random_rotation", *arguments), None if self.expand else fusion.size)


@dataclass(frozen=True)
class RandomAffine(Warping):
    """Turn clockwise, shift, scale and shear by random amounts. The size stays.

        node.fields(image=[V.Resize((64, 64)), V.RandomAffine(10, (0.1, 0.1), (0.8, 1.2))])

    Args:
        degrees: The angle's `(min, max)`, or how far it may be from 0.
        translate: The longest shifts across and down, as fractions of the width and the height.
        scale: The factor's `(min, max)`.
        shear: The angle along x, like `degrees`, or `(min x, max x, min y, max y)`.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`.
        fill: The level of what is uncovered: one, or one for each channel.
        center: The `(x, y)` that stays in place before the shift, by default the middle.
    """

    degrees: float | Sequence[float]
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: float | Sequence[float] | None = None
    interpolation: Interpolation = "nearest"
    fill: Fill = 0
    center: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(
            degrees=_check_angles("degrees", self.degrees), center=_check_center(self.center)
        )
        if self.translate is not None:
            translate = check_numbers("translate", self.translate, (2,))
            if not all(0 <= fraction <= 1 for fraction in translate):
                raise ValueError(f"translate must be from 0 to 1, got {self.translate!r}")
            self._store(translate=translate)
        if self.scale is not None:
            low, high = _check_bounded("scale", self.scale, (2,))
            if not 1 / _LARGEST <= low <= high:
                raise ValueError(f"scale must be (min, max), above zero, got {self.scale!r}")
            self._store(scale=(low, high))
        if self.shear is not None:
            self._store(shear=_check_angles("shear", self.shear, (1, 2, 4)))

    def _extend(self, fusion: Fusion) -> Fusion:
        shear = (*(self.shear if isinstance(self.shear, tuple) else ()), 0, 0, 0, 0)
        ranges = (self.degrees, self.translate or (0, 0), self.scale or (1, 1))
        operation = ("random_affine", *ranges, shear[:2], shear[2:4], self.center)
        return fusion.then((*operation, self._sampling(fusion)), fusion.size)
