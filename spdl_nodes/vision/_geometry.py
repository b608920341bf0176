"""Operations that move pixels. Sizes are (height, width), as in torchvision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from spdl_nodes.vision._arguments import (
    INTERPOLATIONS,
    PADDING_MODES,
    Fill,
    Interpolation,
    check_antialias,
    check_fill,
    check_flag,
    check_integers,
    check_interpolation,
    check_numbers,
    check_padding,
    check_probability,
    check_range,
    check_ratio,
    check_size,
    native_fill,
)
from spdl_nodes.vision._fusion import Fusion, GeometricOperation

PaddingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]


def _native_border(mode: PaddingMode, fill: Fill, fusion: Fusion) -> tuple[Any, ...]:
    return PADDING_MODES.index(mode), native_fill(fill, fusion.channels)


def _native_filter(interpolation: Interpolation, antialias: bool | None) -> tuple[int, bool]:
    return INTERPOLATIONS.index(interpolation), bool(antialias)


@dataclass(frozen=True)
class Resize(GeometricOperation):
    """Resize to `(height, width)`, or bring the shorter side to `size` and keep the aspect ratio.

        node.fields(image=[V.Resize(256), V.CenterCrop(224)])

    Args:
        size: `(height, width)`, the shorter side, or None to go by `max_size` alone.
        interpolation: `"nearest"`, `"bilinear"`, `"bicubic"`, `"lanczos"`, `"box"` or
            `"hamming"`, or the same as a torchvision `InterpolationMode` or a Pillow constant.
        max_size: The most that the longer side may be.
        antialias: True gives Pillow's pixels. False gives those of torch without antialiasing.
    """

    size: int | Sequence[int] | None
    interpolation: Interpolation = "bilinear"
    max_size: int | None = None
    antialias: bool | None = True

    def __post_init__(self) -> None:
        sides = () if self.size is None else check_integers("size", self.size, (1, 2), low=1)
        if self.max_size is not None:
            (max_size,) = check_integers("max_size", self.max_size, (1,), low=1)
            if len(sides) == 2 or (sides and max_size <= sides[0]):
                raise ValueError(
                    f"max_size={max_size} needs size to be one smaller integer or None, "
                    f"got {self.size!r}"
                )
            self._store(max_size=max_size)
        elif not sides:
            raise ValueError("size=None needs max_size")
        interpolation = check_interpolation(self.interpolation)
        self._store(
            size=sides[0] if len(sides) == 1 else sides or None,
            interpolation=interpolation,
            antialias=check_antialias(self.antialias, interpolation),
        )

    def _extend(self, fusion: Fusion) -> Fusion:
        fusion.require_bytes(self)
        native_filter = _native_filter(self.interpolation, self.antialias)
        if isinstance(self.size, Sequence):
            return fusion.then(("resize", self.size, native_filter), check_size(self.size))
        bounds = (self.size or 0, self.max_size or 0)
        size = fusion.size and _fit(fusion.size, *bounds)
        return fusion.then(("resize_to_fit", *bounds, native_filter), size)


def _fit(size: tuple[int, int], short_side: int, max_long_side: int) -> tuple[int, int]:
    """The size that the native `ResizeToFit` gives."""
    shorter, longer = sorted(size)
    if short_side:
        shorter, longer = short_side, longer * short_side // shorter
    if max_long_side and (not short_side or longer > max_long_side):
        shorter, longer = max(1, shorter * max_long_side // longer), max_long_side
    return (longer, shorter) if size[1] <= size[0] else (shorter, longer)


@dataclass(frozen=True)
class CenterCrop(GeometricOperation):
    """Keep the centre. An image that is too small is padded with zeros.

        node.fields(image=[V.Resize(256), V.CenterCrop(224)])

    Args:
        size: `(height, width)`, or the side of a square.
    """

    size: int | Sequence[int]

    def __post_init__(self) -> None:
        self._store(size=check_size(self.size))

    def _extend(self, fusion: Fusion) -> Fusion:
        height, width = check_size(self.size)
        if fusion.size is None or fusion.size[0] < height or fusion.size[1] < width:
            fusion.require_bytes(self)
        return fusion.then(("center_crop", self.size), (height, width))


@dataclass(frozen=True)
class RandomCrop(GeometricOperation):
    """Pad if asked to, then crop at a uniformly random place.

        node.fields(image=[V.RandomCrop(32, padding=4), V.RandomHorizontalFlip()])

    Args:
        size: `(height, width)`, or the side of a square.
        padding: For all sides, `(left and right, top and bottom)` or `(left, top, right, bottom)`.
        pad_if_needed: Pad an image that is too small, which is otherwise an error.
        fill: The level of constant padding: one, or one for each channel.
        padding_mode: `"constant"`, `"edge"`, `"reflect"` or `"symmetric"`.
    """

    draws = True

    size: int | Sequence[int]
    padding: int | Sequence[int] | None = None
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: PaddingMode = "constant"

    def __post_init__(self) -> None:
        padding = check_padding(0 if self.padding is None else self.padding, self.padding_mode)
        self._store(
            size=check_size(self.size),
            padding=padding if any(padding) else None,
            pad_if_needed=check_flag("pad_if_needed", self.pad_if_needed),
            fill=check_fill(self.fill),
        )

    def _extend(self, fusion: Fusion) -> Fusion:
        if self.padding_mode == "constant" and (self.padding or self.pad_if_needed):
            fusion.require_bytes(self)
        operation = ("random_crop", self.size, self.padding or (0, 0, 0, 0), self.pad_if_needed)
        border = _native_border(self.padding_mode, self.fill, fusion)
        return fusion.then((*operation, border), check_size(self.size))


@dataclass(frozen=True)
class Pad(GeometricOperation):
    """Add a border.

        node.fields(image=[V.Pad(4, padding_mode="reflect"), V.RandomCrop(32)])

    Args:
        padding: As for `RandomCrop`.
        fill: Likewise.
        padding_mode: Likewise.
    """

    padding: int | Sequence[int]
    fill: Fill = 0
    padding_mode: PaddingMode = "constant"

    def __post_init__(self) -> None:
        padding = check_padding(self.padding, self.padding_mode)
        self._store(padding=padding, fill=check_fill(self.fill))

    def _extend(self, fusion: Fusion) -> Fusion:
        if self.padding_mode == "constant":
            fusion.require_bytes(self)
        left, top, right, bottom = check_padding(self.padding, self.padding_mode)
        size = fusion.size and (top + fusion.size[0] + bottom, left + fusion.size[1] + right)
        border = _native_border(self.padding_mode, self.fill, fusion)
        return fusion.then(("pad", self.padding, border), size)


@dataclass(frozen=True)
class CenterSquare(GeometricOperation):
    """FFCV's centre crop: the square whose side is `ratio` times the shorter one."""

    ratio: float

    def __post_init__(self) -> None:
        (ratio,) = check_numbers("ratio", self.ratio, (1,))
        if not 0 < ratio <= 1:
            raise ValueError(f"ratio must be above 0 and at most 1, got {self.ratio!r}")
        self._store(ratio=ratio)

    def _extend(self, fusion: Fusion) -> Fusion:
        size = fusion.size and check_size(max(1, int(self.ratio * min(fusion.size))))
        return fusion.then(("center_square", self.ratio), size)


@dataclass(frozen=True)
class RandomResizedCrop(GeometricOperation):
    """Crop a box of random area and aspect ratio, and resize it.

        node.fields(image=[V.RandomResizedCrop(224), V.RandomHorizontalFlip()])

    Args:
        size: The result's `(height, width)`, or the side of a square.
        scale: The range of the box's area, as a fraction of the image's.
        ratio: The range of the box's width over its height.
        interpolation: As for `Resize`.
        antialias: As for `Resize`.
    """

    draws = True

    size: int | Sequence[int]
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        interpolation = check_interpolation(self.interpolation)
        self._store(
            size=check_size(self.size),
            scale=check_range("scale", self.scale),
            ratio=check_ratio(self.ratio),
            interpolation=interpolation,
            antialias=check_antialias(self.antialias, interpolation),
        )

    def _extend(self, fusion: Fusion) -> Fusion:
        fusion.require_bytes(self)
        native_filter = _native_filter(self.interpolation, self.antialias)
        operation = ("random_resized_crop", self.size, self.scale, self.ratio, native_filter)
        return fusion.then(operation, check_size(self.size))


@dataclass(frozen=True)
class RandomHorizontalFlip(GeometricOperation):
    """Mirror left to right with probability `p`.

    For example: `node.fields(image=[V.RandomResizedCrop(224), V.RandomHorizontalFlip()])`.
    """

    draws = True

    p: float = 0.5

    def __post_init__(self) -> None:
        self._store(p=check_probability(self.p))

    def _extend(self, fusion: Fusion) -> Fusion:
        return fusion.then(("random_horizontal_flip", self.p), fusion.size)


@dataclass(frozen=True)
class RandomVerticalFlip(GeometricOperation):
    """Mirror top to bottom with probability `p`.

    For example: `node.fields(image=[V.RandomCrop(256), V.RandomVerticalFlip()])`.
    """

    draws = True

    p: float = 0.5

    def __post_init__(self) -> None:
        self._store(p=check_probability(self.p))

    def _extend(self, fusion: Fusion) -> Fusion:
        return fusion.then(("random_vertical_flip", self.p), fusion.size)
