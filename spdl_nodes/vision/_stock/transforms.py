"""Splits a torchvision transform into the operations that fuse, and the rest."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from spdl_nodes.vision._stock.augment import AUGMENTATIONS
from spdl_nodes.vision._stock.checks import stock_transform_name
from spdl_nodes.vision._stock.geometry import GEOMETRY, Draws, Form, Planner, chance, is_v2
from spdl_nodes.vision._stock.plan import Plan
from spdl_nodes.vision._stock.trials import Transform, apply_all, settings, try_out

_TO_TENSOR = ("ToTensor", "PILToTensor", "ToImage")
#: In each of these, a pixel's new value depends only on its level and its channel.
_POINTWISE = (*_TO_TENSOR, "ToDtype", "ConvertImageDtype", "Normalize", "ToPureTensor")
_READERS = GEOMETRY | AUGMENTATIONS
_FUSIBLE = frozenset([*_READERS, *_POINTWISE, "RandomApply"])
#: A blur may be a level off, and none of these makes more of that.
_KEEP_ERRORS_SMALL = frozenset(
    [
        *(GEOMETRY.keys() - {"Resize", "RandomResizedCrop"}),
        *_POINTWISE,
        *("Grayscale", "RandomGrayscale", "RandomInvert", "RandomErasing"),
    ]
)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Entry(NamedTuple):
    planner: Planner
    #: What is left to run on a PIL image, should the planner decline one.
    remainder: list[Transform]
    #: For a `RandomApply`, whose planner tells whether to apply: how many entries it holds.
    held: int | None = None


def take_apart(transform: Any) -> tuple[list[Transform], list[Any]]:
    """Return the operations, and what changes whenever they would have to be fused anew."""
    parts = list(_flatten(transform))
    return [operation for operation, _ in parts], [torch.get_default_dtype(), *_state(parts)]


def _state(parts: Iterable[tuple[Transform, str | None]]) -> Iterator[Any]:
    for operation, name in parts:
        yield id(operation), settings(operation) if name in _FUSIBLE else None
        if name == "RandomApply":
            yield list(_state(_applied_by(operation)))


def _applied_by(random_apply: Any) -> list[tuple[Transform, str | None]]:
    if type(random_apply.transforms) not in (list, tuple, torch.nn.ModuleList):
        return [(random_apply.transforms, None)]
    return [part for transform in random_apply.transforms for part in _flatten(transform)]


def erase(image: torch.Tensor, plan: Plan) -> None:
    for top, left, height, width, values in plan.erasures:
        image[:, top : top + height, left : left + width] = values


def _flatten(transform: Any) -> Iterator[tuple[Transform, str | None]]:
    name = stock_transform_name(transform)
    if name == "Sequential":
        parts = list(transform)
    elif name == "Compose" and type(transform.transforms) in (list, tuple) and transform.transforms:
        parts = transform.transforms
    else:
        yield transform, name
        return
    for part in parts:
        yield from _flatten(part)


def _name(operation: Any) -> str:
    return str(getattr(operation, "__name__", type(operation).__name__))


class Levels:
    """What the pointwise operations make of each level, as torchvision itself computes it."""

    def __init__(self, operations: Sequence[Transform]) -> None:
        levels = np.arange(256, dtype=np.uint8)
        # Two rows, so that the strides show which layout torchvision gives.
        result = apply_all(operations, Image.fromarray(levels.repeat(3).reshape(2, 128, 3)))
        self.kind: type[torch.Tensor] = type(result)
        self.dtype: torch.dtype = result.dtype
        self._is_planar = result.is_contiguous()
        if result.shape != (3, 2, 128) or result.requires_grad or result.itemsize > 8:
            raise ValueError("it does not give a plain image")
        self.table = result.reshape(3, 256).contiguous().view(_INTEGERS[result.itemsize]).numpy()
        is_unchanged = self.dtype == torch.uint8 and (self.table == levels).all()
        self.form = Form.BYTES if is_unchanged else Form.VALUES

    def as_tensor(self, items: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(items)
        return tensor if tensor.dtype == self.dtype else tensor.view(self.dtype)

    def render(self, plan: Plan) -> torch.Tensor:
        size = (plan.height, plan.width)
        out = np.empty((3, *size) if self._is_planar else (*size, 3), self.table.dtype)
        plan.render(out, self.table, self._is_planar)
        tensor = self.as_tensor(out if self._is_planar else out.transpose(2, 0, 1))
        erase(tensor, plan)
        return tensor if self.kind is torch.Tensor else tensor.as_subclass(self.kind)


class FusedTransform:
    """The operations' longest beginning that fuses, and the rest."""

    def __init__(self, operations: Sequence[Transform]) -> None:
        self._operations = operations
        self._pointwise: list[Transform] = []
        self._entries: list[_Entry] = []
        self._erases = False
        #: None if the fused operations give a PIL image.
        self.levels: Levels | None = None
        self.fused_count = 0
        self._obstacle = ""
        for operation in operations:
            try:
                self._add(operation)
            except Exception as error:  # If torchvision raised it, it will again, for the user.
                self._obstacle = f"{_name(operation)} does not fuse, as {error}"
                break
            self.fused_count += 1
        self.rest = operations[self.fused_count :]

    def describe(self) -> str:
        if not self.fused_count:
            return self._obstacle
        fused = ", ".join(map(_name, self._operations[: self.fused_count]))
        if not self.rest:
            return f"fused decoding, {fused}"
        rest = ", ".join(map(_name, self.rest))
        return f"fused decoding, {fused}; run as they are: {rest} ({self._obstacle})"

    @property
    def _form(self) -> Form:
        return self.levels.form if self.levels else Form.PIL

    def _add(self, operation: Any) -> None:
        name = self._fusible_name(operation)
        if name not in _POINTWISE:
            self._entries += self._plan(operation, self._operations[self.fused_count + 1 :])
            return
        if self.levels is None and name not in _TO_TENSOR:
            raise TypeError("it is given a PIL image")
        if name == "Normalize" and not _is_per_channel(operation.mean, operation.std):
            raise ValueError("its mean or std varies across the image")
        self.levels = Levels([*self._pointwise, operation])
        self._pointwise.append(operation)

    def _fusible_name(self, operation: Any) -> str:
        name = stock_transform_name(operation)
        if name is None:
            raise TypeError("it is not torchvision's own, or is subclassed, patched or hooked")
        if name not in _FUSIBLE:
            raise TypeError("it has no native form")
        if self._erases and name not in ("RandomErasing", "ToPureTensor"):
            raise TypeError("it follows RandomErasing")
        return name

    def _plan(self, operation: Any, later: Sequence[Transform]) -> list[_Entry]:
        name = self._fusible_name(operation)
        if name == "RandomApply":
            return self._plan_random_apply(operation, later)
        if name in _POINTWISE:
            raise TypeError("it changes the type")
        if self.levels and self.levels.kind is not torch.Tensor and not is_v2(operation):
            raise TypeError("it is from v1 and is given a tv_tensors.Image")
        if name == "GaussianBlur" and not {*map(stock_transform_name, later)} <= _KEEP_ERRORS_SMALL:
            raise ValueError("it may be a level off, and a later operation could make more of that")
        planner = _READERS[name](operation, self._form)
        try_out(operation, _READERS[name], self._form, self._pointwise, self._render)
        self._erases |= name == "RandomErasing"
        return [_Entry(planner, [*self._pointwise, operation, *later])]

    def _plan_random_apply(self, operation: Any, later: Sequence[Transform]) -> list[_Entry]:
        parts = [part for part, _ in _applied_by(operation)]
        entries = []
        for place, part in enumerate(parts):
            try:
                entries += self._plan(part, [*parts[place + 1 :], *later])
            except Exception as error:
                raise ValueError(f"it holds {_name(part)}, and {error}") from error
        probability, v2 = chance(operation), is_v2(operation)

        def applies(plan: Plan, draws: Draws) -> bool:
            draw = draws.uniform(0, 1)
            return draw < probability if v2 else draw <= probability

        return [_Entry(applies, [], len(entries)), *entries]

    def _render(self, plan: Plan) -> Any:
        return self.levels.render(plan) if self.levels else plan.to_pil()

    def draw(self, plan: Plan, draws: Draws) -> Sequence[Transform] | None:
        """Plan the fused operations. If one declines, return what is to run on `plan.to_pil()`."""
        if plan.is_decoded and self.levels is None:
            return self._operations  # Copying out of Pillow and back would cost what it gains.
        entries = iter(self._entries)
        for planner, remainder, held in entries:
            if planner(plan, draws):
                continue
            if held is None:
                return remainder
            for _ in range(held):
                next(entries)
        return None

    def finish(self, plan: Plan, remainder: Sequence[Transform] | None) -> Any:
        if remainder is None:
            return apply_all(self.rest, self._render(plan))
        return apply_all(remainder, plan.to_pil())


def _is_per_channel(*statistics: Any) -> bool:
    shapes = (torch.as_tensor(values).shape for values in statistics)
    return all(len(shape) <= 1 or shape[-2:] == (1, 1) for shape in shapes)
