"""Explains the steps that cannot stand where they do in a field's list."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from spdl_nodes.engine.errors import describe
from spdl_nodes.nodes.fields.operation import FieldOperation
from spdl_nodes.nodes.fields.protocol import (
    Branching,
    Following,
    From,
    SampleFunction,
    SampleOperation,
)

_STEPS = SampleOperation | SampleFunction | FieldOperation | Following | Branching
_RANDOM_NAMES = (
    "Rand",
    "ColorJitter",
    "AutoAugment",
    "TrivialAugment",
    "AugMix",
    "ElasticTransform",
    "GaussianBlur",
    "ScaleJitter",
    "JPEG",
)


def torchvision_names(step: Any) -> Iterator[str]:
    """Yield the class of each torchvision transform in `step`, however it is nested."""
    kinds = (kind for kind in type(step).__mro__ if kind.__module__.startswith("torchvision."))
    if (kind := next(kinds, None)) is not None:
        yield kind.__name__
    parts = getattr(step, "transforms", None)
    if not isinstance(parts, list | tuple):
        parts = list(step.children()) if isinstance(step, torch.nn.Module) else []
    for part in parts:
        yield from torchvision_names(part)


def as_function(step: Any) -> Any:
    """Return what `map` calls. Of a field's steps, it takes those that need only the batch."""
    if not isinstance(step, _STEPS):
        return step
    function = step._on_batch() if isinstance(step, SampleOperation) else step
    if not callable(function):
        raise TypeError(f"{step!r} goes in a field's list: .batch(n).fields(image=[...])")
    return function


def check_not_first(name: str, step: Any) -> None:
    """Raise if `step`, which is not the first of its list, has to be."""
    if isinstance(step, From | Following) or (isinstance(step, SampleOperation) and step._decodes):
        raise ValueError(
            f"in field {name!r}, {type(step).__name__} must be the first of a field's operations, "
            "and appear once"
        )


def refuse_after_batch(name: str, step: Any, earlier: Any) -> NoReturn:
    if isinstance(earlier, FieldOperation) and earlier._device is not None:
        raise TypeError(
            f"in field {name!r}, {step!r} runs on the CPU, but follows {earlier!r}; move it before "
            "that"
        )
    is_operation = isinstance(earlier, FieldOperation)
    other_way = "give that per_sample = True" if is_operation else "wrap that in V.PerSample"
    raise TypeError(
        f"in field {name!r}, {step!r} acts on each sample, but follows {describe(earlier)}, which "
        f"acts on the whole batch; move it before that, or {other_way}"
    )


def check_batch_callable(name: str, step: Any) -> None:
    if isinstance(step, type) or not callable(step):
        raise TypeError(
            f"in field {name!r}, {describe(step)} is neither an operation nor a function on the "
            "batch; an operation is written with its brackets, like V.RandomHorizontalFlip()"
        )
    names = list(torchvision_names(step))
    if mixing := next((each for each in names if each in ("MixUp", "CutMix")), None):
        raise TypeError(
            f"in field {name!r}, torchvision's {mixing} would not see the labels; use V.{mixing}"
        )
    if drawing := next((each for each in names if each.startswith(_RANDOM_NAMES)), None):
        raise TypeError(
            f"in field {name!r}, torchvision's {drawing} would draw once for the whole batch. Wrap "
            "it in V.PerSample(...), unless spdl_nodes.vision has an operation of that name."
        )
    if "ToTensor" in names:
        raise TypeError(
            f"in field {name!r}, the batch is a tensor already; V.Normalize(mean, std) does the "
            "work of torchvision's ToTensor and Normalize"
        )


def check_channels_first(step: Any, batch: Any) -> None:
    """torchvision would take a stack of `(H, W, 3)` arrays for images that are 3 pixels wide."""
    is_bytes = isinstance(batch, torch.Tensor) and batch.dtype == torch.uint8 and batch.ndim == 4
    is_last = is_bytes and batch.shape[3] == 3 and batch.shape[1] > 4
    if is_last and (name := next(torchvision_names(step), None)):
        raise TypeError(
            f"torchvision's {name} takes (N, C, H, W), but would get {tuple(batch.shape)}; start "
            "the field's list with V.Decode()"
        )
