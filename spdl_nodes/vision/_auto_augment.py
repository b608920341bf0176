"""Policies that draw from torchvision's 14 moves."""

from dataclasses import dataclass

import torch

from spdl_nodes.vision._affine import Warping
from spdl_nodes.vision._arguments import Fill, Interpolation, check_integers
from spdl_nodes.vision._fusion import Fusion

_MAX_BINS = 1024
_MAX_MOVES = 100


def _magnitudes(
    bins: int, *, shear: float, shift: float, turn: float, enhance: float, lost_bits: int
) -> torch.Tensor:
    """Return a row of `bins` for each move, in the order of `Move` in `csrc/image/augment.cpp`."""

    def line(start: float, end: float) -> torch.Tensor:
        return torch.linspace(start, end, bins, dtype=torch.float32, device="cpu").double()

    unused = line(0, 0)
    steps = torch.arange(bins, dtype=torch.float32, device="cpu")
    bits = (8 - steps / ((bins - 1) / lost_bits)).round().double()
    shifts = steps.double() * shift / (bins - 1)  # Exact, as they are cut to whole pixels.
    warps = [line(0, shear), line(0, shear), shifts, shifts, line(0, turn)]
    return torch.stack([unused, *warps, *[line(0, enhance)] * 4, bits, line(1, 0), unused, unused])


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
        magnitudes = _magnitudes(
            self.num_magnitude_bins, shear=0.3, shift=150 / 331, turn=30, enhance=0.9, lost_bits=4
        )
        table = magnitudes[:, self.magnitude].numpy().tobytes()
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
        magnitudes = _magnitudes(
            self.num_magnitude_bins, shear=0.99, shift=32, turn=135, enhance=0.99, lost_bits=6
        )
        operation = ("auto_augment", 1, magnitudes.numpy().tobytes(), False, self._sampling(fusion))
        return fusion.then(operation, fusion.size)
