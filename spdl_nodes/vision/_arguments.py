"""Checks torchvision-style arguments and brings each to one form, so that reprs are stable."""

import math
import numbers
from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import Any, TypeAlias

import numpy as np

from spdl_nodes.io._native_image import MAX_SIDE

Interpolation: TypeAlias = str | int | Enum
Fill: TypeAlias = float | Sequence[float] | None

# The native module knows these by position.
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
PADDING_MODES = ("constant", "edge", "reflect", "symmetric")

_PILLOW_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


class Adjustment(IntEnum):
    """A change of colour. The native module knows these by number."""

    BRIGHTNESS = 0
    CONTRAST = 1
    SATURATION = 2
    HUE = 3
    SHARPNESS = 4
    POSTERIZE = 5
    SOLARIZE = 6
    AUTOCONTRAST = 7
    EQUALIZE = 8
    INVERT = 9


def _as_tuple(name: str, value: Any, kind: type, noun: str, counts: tuple[int, ...]) -> Any:
    plain = value.tolist() if hasattr(value, "tolist") else value
    items = tuple(plain) if isinstance(plain, list | tuple) else (plain,)
    if not all(isinstance(item, kind) and not isinstance(item, bool) for item in items):
        raise TypeError(f"{name} takes {noun}, got {value!r}")
    if len(items) not in counts:
        allowed = " or ".join(map(str, counts))
        raise ValueError(f"{name} takes {allowed} {noun}, got {value!r}")
    return items


def check_integers(
    name: str, value: Any, counts: tuple[int, ...], low: int, high: int = MAX_SIDE
) -> tuple[int, ...]:
    items = _as_tuple(name, value, numbers.Integral, "integers", counts)
    if not all(low <= item <= high for item in items):
        raise ValueError(f"{name} must be from {low} to {high}, got {value!r}")
    return tuple(map(int, items))


def check_numbers(name: str, value: Any, counts: tuple[int, ...]) -> tuple[float, ...]:
    items = _as_tuple(name, value, numbers.Real, "numbers", counts)
    if not all(map(math.isfinite, items)):
        raise ValueError(f"{name} must be finite, got {value!r}")
    return tuple(map(float, items))


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_size(size: Any) -> tuple[int, int]:
    """Return (height, width). One integer means a square."""
    sides = check_integers("size", size, (1, 2), low=1)
    return sides[0], sides[-1]


def check_range(name: str, value: Any) -> tuple[float, float]:
    low, high = check_numbers(name, value, (2,))
    if not 0 <= low <= high or high == 0:
        raise ValueError(f"{name} must be (min, max) with 0 <= min <= max, 0 < max, got {value!r}")
    return low, high


def check_ratio(ratio: Any) -> tuple[float, float]:
    low, high = check_range("ratio", ratio)
    if low == 0:
        raise ValueError(f"ratio must be above zero, got {ratio!r}")
    return low, high


def check_probability(p: Any) -> float:
    (probability,) = check_numbers("p", p, (1,))
    if not 0 <= probability <= 1:
        raise ValueError(f"p must be from 0 to 1, got {p!r}")
    return probability


def check_fill(fill: Any) -> int | tuple[int, ...]:
    levels = check_numbers("fill", 0 if fill is None else fill, (1, 3, 4))
    if not all(0 <= level <= 255 and level.is_integer() for level in levels):
        raise ValueError(f"fill must be from 0 to 255, in whole levels, got {fill!r}")
    return int(levels[0]) if len(levels) == 1 else tuple(map(int, levels))


def check_padding(padding: Any, mode: Any) -> tuple[int, ...]:
    """Return (left, top, right, bottom)."""
    if mode not in PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {PADDING_MODES}, got {mode!r}")
    sides = check_integers("padding", padding, (1, 2, 4), low=0)
    return sides * (4 // len(sides))


def check_interpolation(value: Any, allowed: tuple[str, ...] = INTERPOLATIONS) -> str:
    """Accept a name, torchvision's `InterpolationMode` or a Pillow constant."""
    name = value.value if isinstance(value, Enum) else value
    if type(name) is int and 0 <= name < len(_PILLOW_INTERPOLATIONS):
        name = _PILLOW_INTERPOLATIONS[name]
    if name == "nearest-exact":  # Pillow's nearest, which is ours, is the exact one.
        name = "nearest"
    if name not in allowed:
        raise ValueError(f"interpolation must be one of {allowed}, got {value!r}")
    return str(name)


def check_antialias(antialias: Any, interpolation: str) -> bool:
    if antialias is None:  # For a PIL image, torchvision takes this as True.
        return True
    if not check_flag("antialias", antialias) and interpolation not in INTERPOLATIONS[:3]:
        raise ValueError(
            f"antialias=False needs one of {INTERPOLATIONS[:3]}, got {interpolation!r}"
        )
    return bool(antialias)


def per_channel(name: str, value: Any, channels: int) -> tuple[Any, ...]:
    """Spread checked values over the image's channels."""
    items = value if isinstance(value, tuple) else (value,)
    if len(items) not in (1, channels):
        raise ValueError(
            f"{name} has {len(items)} values for an image with {channels} channel(s); "
            "give one for each, or change Decode's mode"
        )
    return items * (channels // len(items))


def native_fill(fill: Any, channels: int, name: str = "fill") -> tuple[int, ...]:
    """Return a checked fill as the four bytes that the native module takes."""
    return (*per_channel(name, fill, channels), 0, 0, 0)[:4]
