"""Policies that draw from torchvision's 14 moves."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.vision._affine import Warping
from spdl_nodes.vision._arguments import Fill, Interpolation, check_integers
from spdl_nodes.vision._fusion import Fusion

_MAX_BINS = 1024
_MAX_MOVES = 100


def _line(start: float, end: float, bins: int) -> NDArray[np.float64]:
    """`torch.linspace` as it rounds with fused multiply-adds, but the same on every processor."""
    first, last, places = np.float32(start), np.float32(end), np.arange(bins)
    step = float((last - first) / np.float32(bins - 1))
    values = np.where(places < bins // 2, first + step * places, last - step * places[::-1])
    return values.astype(np.float32).astype(np.float64)


def _magnitudes(
    shifts: NDArray[np.float64], *, shear: float, turn: float, enhance: float, lost_bits: int
) -> NDArray[np.float64]:
    """Return a row for each move, in the order of `Move` in `csrc/image/augment.cpp`."""
    bins = len(shifts)
    unused, shears, factors = np.zeros(bins), _line(0, shear, bins), _line(0, enhance, bins)
    bits = np.round(8 - np.arange(bins, dtype=np.float32) / np.float32((bins - 1) / lost_bits))
    warps = [shears, shears, shifts, shifts, _line(0, turn, bins)]
    return np.stack([unused, *warps, *[factors] * 4, bits, _line(1, 0, bins), unused, unused])


def _check_bins(bins: int) -> int:
    return check_integers("num_magnitude_bins", bins, (1,), 2, _MAX_BINS)[0]


@dataclass(frozen=True)
class RandAugment(Warping):
    """Make `num_ops` random moves of one strength, each in a random direction.

        node.fields(image=[V.RandomResizedCrop(224), V.RandAugment(), V.Normalize(mean, std)])

    Args:
        num_ops: How many moves to make.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: How many strengths there are.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`.
        fill: The level of what is uncovered: one, or one for each channel.
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Fill = None

    def __post_init__(self) -> None:
        super().__post_init__()
        bins = _check_bins(self.num_magnitude_bins)
        self._store(
            num_ops=check_integers("num_ops", self.num_ops, (1,), 0, _MAX_MOVES)[0],
            magnitude=check_integers("magnitude", self.magnitude, (1,), 0, bins - 1)[0],
            num_magnitude_bins=bins,
        )

    def _extend(self, fusion: Fusion) -> Fusion:
        shifts = np.linspace(0, 150 / 331, self.num_magnitude_bins)
        magnitudes = _magnitudes(shifts, shear=0.3, turn=30, enhance=0.9, lost_bits=4)
        table = magnitudes[:, self.magnitude].tobytes()
        operation = ("auto_augment", self.num_ops, table, True, self._sampling(fusion))
        return fusion.then(operation, fusion.size)


@dataclass(frozen=True)
class TrivialAugmentWide(Warping):
    """Make one random move, of a random strength and direction.

        node.fields(image=[V.RandomResizedCrop(176), V.TrivialAugmentWide()])

    Args:
        num_magnitude_bins: How many strengths there are.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`.
        fill: The level of what is uncovered: one, or one for each channel.
    """

    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Fill = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(num_magnitude_bins=_check_bins(self.num_magnitude_bins))

    def _extend(self, fusion: Fusion) -> Fusion:
        shifts = _line(0, 32, self.num_magnitude_bins)
        magnitudes = _magnitudes(shifts, shear=0.99, turn=135, enhance=0.99, lost_bits=6)
        operation = ("auto_augment", 1, magnitudes.tobytes(), False, self._sampling(fusion))
        return fusion.then(operation, fusion.size)
