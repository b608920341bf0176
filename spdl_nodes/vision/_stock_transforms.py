"""Splits a torchvision transform into the operations that fuse, and the rest."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from spdl_nodes.engine.seeded import seeded
from spdl_nodes.vision._stock_checks import stock_transform_name
from spdl_nodes.vision._stock_geometry import GEOMETRY, Draws, Form, Planner, is_v2
from spdl_nodes.vision._stock_plan import Plan, noise

Transform: TypeAlias = Callable[[Any], Any]

_TO_TENSOR = ("ToTensor", "PILToTensor", "ToImage")
#: In each of these, a pixel's new value depends only on its level and its channel.
_POINTWISE = (*_TO_TENSOR, "ToDtype", "ConvertImageDtype", "Normalize", "ToPureTensor")
_FUSIBLE = frozenset([*GEOMETRY, *_POINTWISE])
_SETTINGS = frozenset(
    [
        *("size", "max_size", "interpolation", "antialias", "scale", "ratio", "_log_ratio", "p"),
        *("padding", "pad_if_needed", "fill", "_fill", "padding_mode", "dtype", "mean", "std"),
        *("_parameters", "_buffers"),  # Where a module may keep any of these.
    ]
)
_SCALARS = frozenset([int, float, bool, str, type(None), torch.dtype])
#: (height, width): larger and smaller than a trial's result, tall, and equal on one side.
_TRIAL_IMAGES = ((27, 38), (61, 17), (10, 19), (7, 9))
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


#: The operations that have passed their trial in this process, which takes a millisecond or two.
_tried: deque[Any] = deque(maxlen=64)


def take_apart(transform: Any) -> tuple[list[Transform], list[Any]]:
    """Return the operations, and what changes whenever they would have to be fused anew."""
    operations: list[Transform] = []
    state: list[Any] = [torch.get_default_dtype()]
    for operation, name in _flatten(transform):
        operations.append(operation)
        state.append((id(operation), _settings(operation) if name in _FUSIBLE else None))
    return operations, state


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


def _frozen(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return kind, value
    if hasattr(value, "tolist"):
        return kind, value.tolist()
    if isinstance(value, dict):
        return kind, [(key, _frozen(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return kind, [_frozen(item) for item in value]
    return kind, copy.copy(value)


def _settings(operation: Any) -> list[Any]:
    return [_frozen(value) for name, value in vars(operation).items() if name in _SETTINGS]


def _apply(operations: Sequence[Transform], image: Any) -> Any:
    for operation in operations:
        image = operation(image)
    return image


def _name(operation: Any) -> str:
    return str(getattr(operation, "__name__", type(operation).__name__))


class Levels:
    """What the pointwise operations make of each level, as torchvision itself computes it."""

    def __init__(self, operations: Sequence[Transform]) -> None:
        levels = np.arange(256, dtype=np.uint8)
        # Two rows, so that the strides show which layout torchvision gives.
        result = _apply(operations, Image.fromarray(levels.repeat(3).reshape(2, 128, 3)))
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
        return tensor if self.kind is torch.Tensor else tensor.as_subclass(self.kind)


class FusedTransform:
    """The operations' longest beginning that fuses, and the rest."""

    def __init__(self, operations: Sequence[Transform]) -> None:
        self._operations = operations
        self._pointwise: list[Transform] = []
        #: Each with what is left to run on a PIL image, should it decline one.
        self._planners: list[tuple[Planner, list[Transform]]] = []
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
        name = stock_transform_name(operation)
        if name is None:
            raise TypeError("it is not torchvision's own, or is subclassed, patched or hooked")
        if name not in _FUSIBLE:
            raise TypeError("it has no native form")
        if name in _POINTWISE:
            if self.levels is None and name not in _TO_TENSOR:
                raise TypeError("it is given a PIL image")
            if name == "Normalize" and not _is_per_channel(operation.mean, operation.std):
                raise ValueError("its mean or std varies across the image")
            self.levels = Levels([*self._pointwise, operation])
            self._pointwise.append(operation)
            return
        if self.levels and self.levels.kind is not torch.Tensor and not is_v2(operation):
            raise TypeError("it is from v1 and is given a tv_tensors.Image")
        planner = GEOMETRY[name](operation, self._form)
        self._try_out(operation)
        self._planners.append((planner, [*self._pointwise, *self._operations[self.fused_count :]]))

    def _try_out(self, operation: Any) -> None:
        """Compare pixels and draws with the installed libraries', whatever their release."""
        small = _small_copy(operation)
        trial = (type(small), _settings(small), self._form, [*map(type, self._pointwise)])
        if trial in list(_tried):
            return
        planner = GEOMETRY[_name(small)](small, self._form)

        def ours(image: Image.Image) -> Any:
            plan = Plan(None, lambda _: image)
            return self._render(plan) if planner(plan, Draws()) else None

        for seed, size in enumerate(_TRIAL_IMAGES):
            image = noise(*size)
            if (result := _outcome(ours, image, seed)) is None:
                continue
            if result != _outcome(partial(_apply, [*self._pointwise, small]), image, seed):
                raise ValueError("this torchvision or Pillow gives other results for it")
        _tried.append(trial)

    def _render(self, plan: Plan) -> Any:
        return self.levels.render(plan) if self.levels else plan.to_pil()

    def draw(self, plan: Plan, draws: Draws) -> Sequence[Transform] | None:
        """Plan the fused operations. If one declines, return what is to run on `plan.to_pil()`."""
        if plan.is_decoded and self.levels is None:
            return self._operations  # Copying out of Pillow and back would cost what it gains.
        for planner, remainder in self._planners:
            if not planner(plan, draws):
                return remainder
        return None

    def finish(self, plan: Plan, remainder: Sequence[Transform] | None) -> Any:
        if remainder is None:
            return _apply(self.rest, self._render(plan))
        return _apply(remainder, plan.to_pil())


def _is_per_channel(*statistics: Any) -> bool:
    shapes = (torch.as_tensor(values).shape for values in statistics)
    return all(len(shape) <= 1 or shape[-2:] == (1, 1) for shape in shapes)


def _small_copy(operation: Any) -> Any:
    """Keep the form of each argument, and make the sizes small."""
    small = copy.copy(operation)
    size = getattr(operation, "size", None)
    if isinstance(size, int):
        small.size = 10
    elif size is not None:
        small.size = (list if isinstance(size, list) else tuple)((10, 14)[: len(size)])
    if getattr(operation, "max_size", None) is not None:
        small.max_size = 20
    return small


def _outcome(transform: Transform, image: Image.Image, seed: int) -> tuple[Any, ...] | None:
    """Return the result and the draw that follows it, leaving every generator as it was."""

    def run(image: Image.Image) -> tuple[Any, float]:
        return transform(image), torch.rand(1).item()

    result, next_draw = seeded(run)(image, np.random.default_rng(seed))
    if result is None:
        return None
    if isinstance(result, torch.Tensor):
        pixels = result.contiguous().view(torch.uint8).numpy().tobytes()
        return type(result), result.shape, pixels, next_draw
    return type(result), result.size, result.tobytes(), next_draw
