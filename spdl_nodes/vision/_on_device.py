"""Moving a batch to its device, and the operations that can then run there."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from spdl_nodes.io._gpu import as_device
from spdl_nodes.io._upload import move_tensor
from spdl_nodes.nodes.fields.operation import FieldOperation, Rows, SampleSpec


class ToDevice(FieldOperation):
    """Move the batch, so that the rest of the list runs on the device and bytes cross the bus.

        node.fields(image=[V.RandomResizedCrop(224), V.ToDevice("cuda"), V.Normalize(mean, std)])

    Args:
        device: Without an index, it is the current device of the thread that loops over the graph.
    """

    draws = allocates = False
    _device: torch.device

    def __init__(self, device: torch.device | str | int) -> None:
        self._device = as_device(device)

    def __repr__(self) -> str:
        return f"ToDevice({str(self._device)!r})"

    def declare(self, given: SampleSpec) -> SampleSpec:
        return SampleSpec(given.shape, given.dtype, self._device)

    def apply(self, batch: torch.Tensor, out: None, rows: Rows) -> torch.Tensor:
        return move_tensor(batch, self._device)


class _Pointwise(FieldOperation):
    """It needs nothing but the images, so `.map` can call it too."""

    draws = False

    def __call__(self, images: Any) -> Any:
        if isinstance(images, list):  # Views, or samples that are not stacked.
            return [self(each) for each in images]
        if not isinstance(images, torch.Tensor):
            raise TypeError(
                f"this operation takes a tensor, not a {type(images).__name__}; put it in a "
                "field's list, or name the field, like .map(V.Normalize(mean, std), key='image')"
            )
        spec = self.declare(SampleSpec(images.shape[-3:], images.dtype, images.device))
        self.apply(images, out := torch.empty_like(images, dtype=spec.dtype))
        return out

    @abstractmethod
    def declare(self, given: SampleSpec) -> SampleSpec: ...

    @abstractmethod
    def apply(self, batch: torch.Tensor, out: torch.Tensor, rows: Rows | None = None) -> None: ...


@dataclass(frozen=True)
class ConvertBatch(_Pointwise):
    """`V.ToDtype` on a batch."""

    dtype: torch.dtype
    scale: bool = False

    def declare(self, given: SampleSpec) -> SampleSpec:
        to_floats = given.dtype == torch.uint8 or given.dtype.is_floating_point
        if given.dtype != self.dtype and not (to_floats and self.dtype.is_floating_point):
            raise TypeError(
                f"ToDtype turns uint8 or floats into floats, got {given} to {self.dtype}"
            )
        return SampleSpec(given.shape, self.dtype, given.device)

    def apply(self, batch: torch.Tensor, out: torch.Tensor, rows: Rows | None = None) -> None:
        if self.scale and batch.dtype == torch.uint8 != self.dtype:
            torch.div(batch, 255, out=out)
        else:
            out.copy_(batch)


@dataclass(frozen=True)
class NormalizeBatch(_Pointwise):
    """`V.Normalize` on a batch, in one pass. As in torchvision, floats are not scaled first."""

    mean: Sequence[float]
    std: Sequence[float]
    #: None gives float32 for bytes, and keeps the type of floats.
    dtype: torch.dtype | None = None

    def declare(self, given: SampleSpec) -> SampleSpec:
        if len(given.shape) < 3 or not {len(self.mean), len(self.std)} <= {1, given.shape[-3]}:
            raise ValueError(
                f"Normalize has {len(self.mean)} mean(s) and {len(self.std)} deviation(s), and "
                f"takes (C, H, W) images with one for each channel, got {given.shape}"
            )
        if given.dtype != torch.uint8 and not given.dtype.is_floating_point:
            raise TypeError(f"Normalize takes uint8 or floats, got {given.dtype}")
        kept = given.dtype if given.dtype.is_floating_point else torch.float32
        return SampleSpec(given.shape, self.dtype or kept, given.device)

    def apply(self, batch: torch.Tensor, out: torch.Tensor, rows: Rows | None = None) -> None:
        levels = 255 if batch.dtype == torch.uint8 else 1
        scale, shift = _line(tuple(self.mean), tuple(self.std), levels, batch.device)
        if batch.is_cpu and out.dtype == torch.float32:
            # torch's CPU loops are quick only on one type, and along more than a pixel's channels.
            batch = out.copy_(batch)
            line = out[(0,) * (out.ndim - 3)][:, :1]
            scale, shift = (torch.empty_like(line).copy_(each) for each in (scale, shift))
        torch.addcmul(shift, batch, scale, out=out)


@lru_cache(maxsize=64)  # A copy to the device for each batch would wait for the device.
def _line(
    mean: tuple[float, ...], std: tuple[float, ...], levels: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    means, deviations = (
        torch.tensor(each, dtype=torch.float64, device="cpu").view(-1, 1, 1) for each in (mean, std)
    )
    scale, shift = 1 / (levels * deviations), -means / deviations
    return scale.float().to(device), shift.float().to(device)
