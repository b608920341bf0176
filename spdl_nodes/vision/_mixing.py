"""Operations that mix each sample of a batch with the one before it, labels included."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.nodes.fields.operation import FieldOperation, Rows, SampleSpec
from spdl_nodes.vision._arguments import check_numbers

# Bytes are mixed as floats, this many at a time on the CPU, so that those stay in its cache.
_CACHED_VALUES = 1 << 19


@dataclass(kw_only=True)
class _Mixing(FieldOperation):
    alpha: float = 1.0
    num_classes: int | None = None
    labels_getter: str = "default"

    _mixes_samples = True

    def __post_init__(self) -> None:
        (self.alpha,) = check_numbers("alpha", self.alpha, (1,))
        if self.alpha <= 0:
            raise ValueError(f"alpha must be above 0, got {self.alpha!r}")
        if self.num_classes is not None:
            self.num_classes = whole_number("num_classes", self.num_classes, least=1)
        if not isinstance(self.labels_getter, str):
            raise TypeError(
                "labels_getter takes the name of the labels' field, like 'cls', got "
                f"{describe(self.labels_getter)}"
            )
        self.other_fields = ("label" if self.labels_getter == "default" else self.labels_getter,)

    @abstractmethod
    def _mix(self, batch: torch.Tensor, out: Any, share: float, rows: Rows) -> float:
        """Mix the images, and return the share of itself that each has kept."""

    def apply(self, batch: torch.Tensor, out: Any, rows: Rows) -> None:
        (name,) = self.other_fields
        labels = self._soft(name, rows.fields[name], len(rows))
        share = self._mix(batch, out, rows.rng.beta(self.alpha, self.alpha), rows)
        rows.fields[name] = torch.lerp(labels.roll(1, 0), labels, share)

    def _soft(self, name: str, labels: Any, count: int) -> torch.Tensor:
        """Return `(N, classes)` floats."""
        kind, classes = type(self).__name__, self.num_classes
        if (
            not isinstance(labels, torch.Tensor)
            or labels.ndim not in (1, 2)
            or len(labels) != count
        ):
            found = tuple(labels.shape) if isinstance(labels, torch.Tensor) else describe(labels)
            raise ValueError(f"{kind} needs field {name!r} to be (N,) or (N, classes), got {found}")
        if labels.ndim == 2:
            if classes not in (None, labels.shape[1]):
                raise ValueError(
                    f"{kind} has num_classes={classes}, but field {name!r} has "
                    f"{labels.shape[1]} columns; for class numbers, make it (N,)"
                )
            return labels if labels.is_floating_point() else labels.float()
        if classes is None or labels.is_floating_point():
            raise ValueError(
                f"field {name!r} is (N,), so {kind} needs whole class numbers and num_classes=; "
                "to mix any other target, give it a second dimension"
            )
        # Looking at labels on a device would wait for that device.
        if labels.is_cpu and (odd := labels[(labels < 0) | (labels.long() >= classes)]).numel():
            raise ValueError(f"{kind} has num_classes={classes}, but got the label {int(odd[0])}")
        soft = torch.zeros((count, classes), dtype=torch.float32, device=labels.device)
        return soft.scatter_(1, labels.long()[:, None], 1.0)


class MixUp(_Mixing):
    """Blend each image and label with the one before it, by one Beta(alpha, alpha) draw a batch.

    The labels become float `(N, num_classes)`. Bytes are rounded to the nearest.

        node.fields(image=[V.RandomResizedCrop(224), V.MixUp(alpha=0.2, num_classes=1000)])

    Args:
        alpha: Of the Beta distribution.
        num_classes: Needed if the labels are class numbers, not `(N, classes)`.
        labels_getter: The name of the labels' field. The default is `"label"`.
    """

    def declare(self, given: SampleSpec) -> SampleSpec:
        if given.dtype != torch.uint8 and not given.dtype.is_floating_point:
            raise TypeError(f"MixUp takes uint8 or floats, got {given.dtype}")
        return given

    def _mix(self, batch: torch.Tensor, out: torch.Tensor, share: float, rows: Rows) -> float:
        _blend(batch[-1:], batch[:1], share, out[:1])
        _blend(batch[:-1], batch[1:], share, out[1:])
        return share


def _blend(other: torch.Tensor, own: torch.Tensor, share: float, out: torch.Tensor) -> None:
    if own.is_floating_point():
        torch.lerp(other, own, share, out=out)
        return
    fitting = _CACHED_VALUES // max(math.prod(own.shape[1:]), 1)
    step = max(fitting if own.is_cpu else len(own), 1)
    for start in range(0, len(own), step):
        part = slice(start, start + step)
        out[part] = other[part].float().lerp_(own[part].float(), share).round_()


class CutMix(_Mixing):
    """Paste one box a batch into each image from the one before it, and mix labels by its area.

        node.fields(image=[V.RandomResizedCrop(224), V.CutMix(num_classes=1000)])

    The arguments are those of `MixUp`.
    """

    allocates = False

    def declare(self, given: SampleSpec) -> SampleSpec:
        if len(given.shape) < 2 or 0 in given.shape:
            raise ValueError(f"CutMix takes images, not samples of shape {given.shape}")
        return given

    def _mix(self, batch: torch.Tensor, out: None, share: float, rows: Rows) -> float:
        half = 0.5 * math.sqrt(1 - share)
        box = []
        for side in batch.shape[-2:]:
            centre, reach = int(rows.rng.integers(side)), int(half * side)
            box.append(slice(max(centre - reach, 0), min(centre + reach, side)))
        inside = batch[..., box[0], box[1]]
        pasted = inside.clone()
        inside[1:], inside[:1] = pasted[:-1], pasted[-1:]
        return 1 - math.prod(inside.shape[-2:]) / math.prod(batch.shape[-2:])


class RandomChoice(FieldOperation):
    """Apply one of several operations on the batch, drawn anew for each batch.

        V.RandomChoice([V.MixUp(alpha=0.2, num_classes=1000), V.CutMix(num_classes=1000)])

    Args:
        transforms: `MixUp`, `CutMix` or `sn.FieldOperation`s, which must declare the same output.
        p: Their weights, equal by default.
    """

    allocates = False

    def __init__(
        self, transforms: Sequence[FieldOperation], p: Sequence[float] | None = None
    ) -> None:
        if not isinstance(transforms, list | tuple) or not transforms:
            raise TypeError(f"RandomChoice takes a list of operations, got {describe(transforms)}")
        for each in transforms:
            if not isinstance(each, FieldOperation) or each.per_sample or each._device:
                raise TypeError(
                    f"RandomChoice draws once a batch, among operations like V.MixUp, got "
                    f"{each!r}. To choose for each sample, use V.RandomApply, or torchvision's "
                    "RandomChoice in V.PerSample."
                )
        count = len(transforms)
        weights = np.array([1.0] * count if p is None else check_numbers("p", p, (count,)))
        if weights.min() < 0 or not weights.any():
            raise ValueError(f"p must hold no negative weight and not be all zero, but is {p!r}")
        self.transforms: list[FieldOperation] = list(transforms)
        self.p: list[float] = (weights / weights.sum()).tolist()
        self.needs_ids = any(each.needs_ids for each in transforms)
        self._mixes_samples = any(each._mixes_samples for each in transforms)
        self.other_fields = sorted({name for each in transforms for name in each.other_fields})

    def __repr__(self) -> str:
        return f"RandomChoice({self.transforms}, p={self.p})"

    def declare(self, given: SampleSpec) -> SampleSpec | None:
        specs = {each.declare(given) for each in self.transforms}
        if len(specs) > 1:
            raise ValueError(
                f"the operations of RandomChoice must give the same, got {sorted(map(str, specs))}"
            )
        return specs.pop()

    def apply(self, batch: torch.Tensor, out: None, rows: Rows) -> torch.Tensor | None:
        chosen = self.transforms[rows.rng.choice(len(self.p), p=self.p)]
        spec = chosen.declare(SampleSpec(batch.shape[1:], batch.dtype, batch.device))
        memory = rows.empty(spec) if spec and chosen.allocates else None
        result = chosen.apply(batch, memory, rows)
        return memory if result is None else result
