"""torchvision's operations that move pixels, as steps of a plan, with torchvision's own draws.

Each function reads a transform's attributes, and raises `TypeError` or `ValueError` for those that
it cannot match. The planner that it returns adds the steps for one image. Where torchvision would
raise or warn, the planner returns False instead, before it has drawn or added anything.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeAlias

import torch

from spdl_nodes.io._native_image import MAX_SIDE
from spdl_nodes.vision._arguments import (
    INTERPOLATIONS,
    PADDING_MODES,
    check_integers,
    check_interpolation,
    check_numbers,
    check_range,
)
from spdl_nodes.vision._stock.plan import Arithmetic, Border, Plan, pillow_arithmetic


class Draws:
    """The numbers of `torch.rand` and `torch.randint`, without a new tensor for each."""

    def __init__(self) -> None:
        self._real, self._integer = torch.empty(()), torch.empty((), dtype=torch.int64)

    def uniform(self, low: float, high: float) -> float:
        return self._real.uniform_(low, high).item()

    def log_uniform(self, low: float, high: float) -> float:
        # torch's exp, as Python's may round to another float32.
        return self._real.uniform_(low, high).exp_().item()

    def below(self, count: int) -> int:
        return int(self._integer.random_(0, count).item())


Planner: TypeAlias = Callable[[Plan, Draws], bool]


class Form(Enum):
    """What torchvision would be working on."""

    PIL = auto()
    #: A uint8 tensor with the image's own levels.
    BYTES = auto()
    #: A tensor whose values have been changed. Only what copies pixels can go ahead of that change.
    VALUES = auto()


Reader: TypeAlias = Callable[[Any, Form], Planner]


def is_v2(transform: Any) -> bool:
    return ".v2." in type(transform).__module__


def _integers(name: str, value: Any, counts: tuple[int, ...], low: int = 1) -> tuple[int, ...]:
    if not isinstance(value, int | list | tuple):
        raise TypeError(f"its {name} is a {type(value).__name__}")
    return check_integers(name, value, counts, low)


class _Resizer:
    def __init__(self, transform: Any, form: Form, max_size: int | None) -> None:
        interpolation = check_interpolation(transform.interpolation)
        if form is Form.PIL:
            self._arithmetic = pillow_arithmetic()
        elif form is Form.VALUES or not is_v2(transform):
            raise ValueError("it resizes in floating point")
        elif transform.antialias is not True or interpolation == "nearest":
            raise ValueError("it resizes a tensor without antialiasing")
        else:
            self._arithmetic = Arithmetic.TORCH
        self._interpolation = INTERPOLATIONS.index(interpolation)
        self.sides = () if transform.size is None else _integers("size", transform.size, (1, 2))
        self._max_size = None if max_size is None else _integers("max_size", max_size, (1,))[0]
        if self._max_size is None:
            if not self.sides:
                raise ValueError("it has neither size nor max_size")
        elif len(self.sides) == 2 or (self.sides and self._max_size <= self.sides[0]):
            raise ValueError("its max_size does not go with its size")

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        if len(self.sides) == 2:
            return self.sides[0], self.sides[1]
        shorter, longer = min(height, width), max(height, width)
        if self.sides:
            shorter, longer = self.sides[0], self.sides[0] * longer // shorter
        if self._max_size and (not self.sides or longer > self._max_size):
            shorter, longer = self._max_size * shorter // longer, self._max_size
        return (longer, shorter) if width <= height else (shorter, longer)

    def apply(self, plan: Plan) -> None:
        plan.resize(*self.size_for(plan.height, plan.width), self._interpolation, self._arithmetic)


def resize(transform: Any, form: Form) -> Planner:
    resizer = _Resizer(transform, form, transform.max_size)

    def planner(plan: Plan, draws: Draws) -> bool:
        if not plan.can_hold(*resizer.size_for(plan.height, plan.width)):
            return False
        resizer.apply(plan)
        return True

    return planner


def random_resized_crop(transform: Any, form: Form) -> Planner:
    resizer = _Resizer(transform, form, None)
    min_scale, max_scale = check_range("scale", transform.scale)
    min_ratio, max_ratio = check_range("ratio", transform.ratio)
    if min_ratio == 0:
        raise ValueError("its ratio starts at zero")
    # v2 takes the logarithms once, so a later change of `ratio` does not reach its draws.
    logs = transform._log_ratio if is_v2(transform) else torch.log(torch.tensor(transform.ratio))
    min_log, max_log = logs.tolist()

    def planner(plan: Plan, draws: Draws) -> bool:
        height, width = plan.height, plan.width
        box_height, box_width = height, width
        if width / height < min_ratio:
            box_height = round(width / min_ratio)
        elif width / height > max_ratio:
            box_width = round(height * max_ratio)
        longest = resizer.size_for(max(height, width), 1)[0]
        if not (box_height and box_width and longest <= MAX_SIDE):
            return False
        top, left = (height - box_height) // 2, (width - box_width) // 2

        for _ in range(10):
            area = height * width * draws.uniform(min_scale, max_scale)
            ratio = draws.log_uniform(min_log, max_log)
            across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < across <= width and 0 < down <= height:
                box_height, box_width = down, across
                top = draws.below(height - down + 1)
                left = draws.below(width - across + 1)
                break
        plan.crop(top, left, box_height, box_width)
        resizer.apply(plan)
        return True

    return planner


def center_crop(transform: Any, form: Form) -> Planner:
    sides = _integers("size", transform.size, (1, 2))
    height, width = sides[0], sides[-1]

    def planner(plan: Plan, draws: Draws) -> bool:
        down, across = max(height - plan.height, 0), max(width - plan.width, 0)
        if down or across:
            if form is Form.VALUES or not plan.can_hold(plan.height + down, plan.width + across):
                return False
            plan.pad(across // 2, down // 2, (across + 1) // 2, (down + 1) // 2)
        plan.crop(round((plan.height - height) / 2), round((plan.width - width) / 2), height, width)
        return True

    return planner


def _border(transform: Any, form: Form) -> Border:
    mode = transform.padding_mode
    if mode not in PADDING_MODES:
        raise ValueError(f"its padding_mode is {mode!r}")
    if form is Form.VALUES or (form is Form.BYTES and mode not in ("constant", "edge")):
        raise ValueError("it pads a tensor")
    return Border(PADDING_MODES.index(mode), fill_of(transform))


def fill_of(transform: Any) -> tuple[int, ...]:
    fill = transform.fill
    if is_v2(transform):
        if set(transform._fill) != {"others"}:
            raise ValueError("its fill depends on the type")
        fill = transform._fill["others"]
    levels = check_numbers("fill", 0 if fill is None else fill, (1, 3))
    if not all(0 <= level <= 255 for level in levels):
        raise ValueError(f"its fill is {fill!r}")
    return tuple(map(int, levels)) * (3 // len(levels))


def _mirrors_again(plan: Plan, border: Border, down: int, across: int) -> bool:
    """NumPy's releases differ in how they mirror an image more than once."""
    mirrors = PADDING_MODES[border.mode] in ("reflect", "symmetric")
    return mirrors and (down >= plan.height or across >= plan.width)


def pad(transform: Any, form: Form) -> Planner:
    border, padding = (
        _border(transform, form),
        _integers("padding", transform.padding, (1, 2, 4), 0),
    )
    left, top, right, bottom = padding * (4 // len(padding))

    def planner(plan: Plan, draws: Draws) -> bool:
        if not plan.can_hold(top + plan.height + bottom, left + plan.width + right):
            return False
        if _mirrors_again(plan, border, max(top, bottom), max(left, right)):
            return False
        plan.pad(left, top, right, bottom, border)
        return True

    return planner


def random_crop(transform: Any, form: Form) -> Planner:
    height, width = _integers("size", transform.size, (2,))
    v2, pad_if_needed = is_v2(transform), bool(transform.pad_if_needed)
    pads = transform.padding is not None
    border = _border(transform, form) if pads or pad_if_needed else Border()
    padding = _integers("padding", transform.padding if pads else 0, (1, 2, 4), low=0)
    left, top, right, bottom = padding * (4 // len(padding))
    if v2:
        right, top = top, right

    def planner(plan: Plan, draws: Draws) -> bool:
        padded_height, padded_width = top + plan.height + bottom, left + plan.width + right
        down, across = max(height - padded_height, 0), max(width - padded_width, 0)
        if (down or across) and not pad_if_needed:
            return False
        if not plan.can_hold(padded_height + 2 * down, padded_width + 2 * across):
            return False
        if _mirrors_again(plan, border, max(top, bottom) + down, max(left, right) + across):
            return False

        if v2:
            margins = (left + across, top + down, right + across, bottom + down)
            if any(margins):
                plan.pad(*margins, border)
        else:
            if pads:
                plan.pad(left, top, right, bottom, border)
            if across or down:
                plan.pad(across, down, across, down, border)

        # v1 draws both coordinates or neither; v2 draws each that has room to vary.
        spare_down, spare_across = plan.height - height, plan.width - width
        draws_both = not v2 and (spare_down or spare_across)
        y = draws.below(spare_down + 1) if spare_down or draws_both else 0
        x = draws.below(spare_across + 1) if spare_across or draws_both else 0
        plan.crop(y, x, height, width)
        return True

    return planner


def chance(transform: Any, as_double: bool = False) -> float:
    """Return `p`. torchvision mostly compares it in the precision of the draw."""
    if not isinstance(transform.p, int | float) or not 0 <= transform.p <= 1:
        raise ValueError(f"its p is {transform.p!r}")
    return float(transform.p) if as_double else torch.tensor(float(transform.p)).item()


def _random_flip(direction: str) -> Reader:
    def read(transform: Any, form: Form) -> Planner:
        probability = chance(transform)

        def planner(plan: Plan, draws: Draws) -> bool:
            if draws.uniform(0, 1) < probability:
                plan.flip(direction)
            return True

        return planner

    return read


#: By the name of torchvision's class.
GEOMETRY: dict[str, Reader] = {
    "Resize": resize,
    "CenterCrop": center_crop,
    "Pad": pad,
    "RandomCrop": random_crop,
    "RandomResizedCrop": random_resized_crop,
    "RandomHorizontalFlip": _random_flip("horizontal"),
    "RandomVerticalFlip": _random_flip("vertical"),
}
