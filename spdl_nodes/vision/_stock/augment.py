"""torchvision's augmentations as steps of a plan. `geometry.py` describes the functions.

The native steps give Pillow's bytes, so most fuse only on a PIL image: on a tensor, torchvision
rounds otherwise.
"""

import math
from functools import lru_cache
from typing import Any

import torch

from spdl_nodes import vision as V
from spdl_nodes.vision._arguments import (
    INTERPOLATIONS,
    Adjustment,
    check_interpolation,
    check_numbers,
)
from spdl_nodes.vision._stock.checks import is_own
from spdl_nodes.vision._stock.geometry import Draws, Form, Planner, Reader, chance, fill_of, is_v2
from spdl_nodes.vision._stock.plan import Plan

_ENHANCEMENTS = {
    "Brightness": Adjustment.BRIGHTNESS,
    "Color": Adjustment.SATURATION,
    "Contrast": Adjustment.CONTRAST,
    "Sharpness": Adjustment.SHARPNESS,
}
_LEVEL_MOVES = {
    "Posterize": Adjustment.POSTERIZE,
    "Solarize": Adjustment.SOLARIZE,
    "AutoContrast": Adjustment.AUTOCONTRAST,
    "Equalize": Adjustment.EQUALIZE,
}
_WARP_MOVES = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_MOVES = frozenset(["Identity", *_WARP_MOVES, *_ENHANCEMENTS, *_LEVEL_MOVES])
_EXACT_ON_TENSORS = (
    Adjustment.POSTERIZE,
    Adjustment.SOLARIZE,
    Adjustment.EQUALIZE,
    Adjustment.INVERT,
)


def _require_pil(form: Form) -> None:
    if form is not Form.PIL:
        raise ValueError("it is given a tensor; put it before the conversion from PIL")


def _checked(transform: Any, *names: str) -> Any:
    """Return our operation of the same name and arguments, which refuses those out of range."""
    return getattr(V, type(transform).__name__)(**{n: getattr(transform, n) for n in names})


def _stand_in(plan: Plan) -> torch.Tensor:
    """Shows torchvision the image's size."""
    return torch.empty(()).expand(3, plan.height, plan.width)


def _adjustment(kind: Adjustment, argument: str | None = None) -> Reader:
    def read(transform: Any, form: Form) -> Planner:
        if form is not Form.BYTES or kind not in _EXACT_ON_TENSORS:
            _require_pil(form)
        amount = getattr(_checked(transform, argument), argument) if argument else 0
        if kind is Adjustment.SOLARIZE and not 0 <= amount <= 255:
            raise ValueError(f"its threshold is {amount}")
        is_double = not is_v2(transform) and kind is not Adjustment.SATURATION
        probability = chance(transform, as_double=is_double)

        def planner(plan: Plan, draws: Draws) -> bool:
            if draws.uniform(0, 1) < probability:
                plan.adjust(kind, amount)
                if kind is Adjustment.SATURATION:
                    plan.drop_info()
            return True

        return planner

    return read


def grayscale(transform: Any, form: Form) -> Planner:
    _require_pil(form)
    if transform.num_output_channels != 3:
        raise ValueError("it gives one channel")

    def planner(plan: Plan, draws: Draws) -> bool:
        plan.adjust(Adjustment.SATURATION, 0)
        plan.drop_info()
        return True

    return planner


def color_jitter(transform: Any, form: Form) -> Planner:
    _require_pil(form)
    names = ("brightness", "contrast", "saturation", "hue")
    _checked(transform, *names)
    ranges = [getattr(transform, name) for name in names]

    def planner(plan: Plan, draws: Draws) -> bool:
        order = torch.randperm(4).tolist()
        amounts = [None if each is None else draws.uniform(*each) for each in ranges]
        for kind in order:
            if amounts[kind] is not None:
                plan.adjust(Adjustment(kind), amounts[kind])
        return True

    return planner


def gaussian_blur(transform: Any, form: Form) -> Planner:
    if form is Form.VALUES:
        raise ValueError("it blurs in floating point")
    ours = _checked(transform, "kernel_size", "sigma")

    def planner(plan: Plan, draws: Draws) -> bool:
        if ours.kernel_size[0] // 2 >= plan.width or ours.kernel_size[1] // 2 >= plan.height:
            return False
        plan.blur(ours.kernel_size, draws.uniform(*ours.sigma))
        return True

    return planner


class _Warper:
    def __init__(self, transform: Any, form: Form) -> None:
        from torchvision.transforms import functional
        from torchvision.transforms.v2.functional import _geometry

        _require_pil(form)
        interpolation = check_interpolation(transform.interpolation, INTERPOLATIONS[:3])
        self._sampling = INTERPOLATIONS.index(interpolation), (*fill_of(transform), 0)
        # v1 and v2 round differently, which decides ties.
        self._matrix = (_geometry if is_v2(transform) else functional)._get_inverse_affine_matrix

    def affine(
        self,
        plan: Plan,
        angle: float = 0.0,
        translate: Any = (0, 0),
        scale: float = 1.0,
        shear: Any = (0.0, 0.0),
        center: Any = None,
    ) -> None:
        center = center or (plan.width * 0.5, plan.height * 0.5)
        plan.warp(self._matrix(center, angle, translate, scale, shear), self._sampling)

    def rotate(self, plan: Plan, angle: float, center: Any = None) -> None:
        plan.rotate(angle, center, self._sampling)

    def move(self, plan: Plan, name: str, magnitude: float) -> None:
        """Make one of a policy's moves."""
        if name in _ENHANCEMENTS:
            plan.adjust(_ENHANCEMENTS[name], 1 + magnitude)
        elif name in _LEVEL_MOVES:
            plan.adjust(_LEVEL_MOVES[name], magnitude)
        elif name == "Rotate":
            self.rotate(plan, magnitude)
        elif name.startswith("Shear"):
            angle = math.degrees(math.atan(magnitude))
            self.affine(plan, shear=(angle, 0) if name[-1] == "X" else (0, angle), center=(0, 0))
        elif name.startswith("Translate"):
            shift = int(magnitude)
            self.affine(plan, translate=(shift, 0) if name[-1] == "X" else (0, shift))


def random_rotation(transform: Any, form: Form) -> Planner:
    warper, ours = _Warper(transform, form), _checked(transform, "degrees", "center")
    if transform.expand:
        raise ValueError("it expands the image")

    def planner(plan: Plan, draws: Draws) -> bool:
        warper.rotate(plan, draws.uniform(*ours.degrees), ours.center)
        return True

    return planner


def random_affine(transform: Any, form: Form) -> Planner:
    warper = _Warper(transform, form)
    ours = _checked(transform, "degrees", "translate", "scale", "shear", "center")

    def planner(plan: Plan, draws: Draws) -> bool:
        angle, shifts, shear = draws.uniform(*ours.degrees), [0, 0], [0.0, 0.0]
        if ours.translate:
            longest = (ours.translate[0] * plan.width, ours.translate[1] * plan.height)
            shifts = [round(draws.uniform(-most, most)) for most in longest]
        scale = draws.uniform(*ours.scale) if ours.scale else 1.0
        for axis in range(len(ours.shear or ()) // 2):
            shear[axis] = draws.uniform(*ours.shear[2 * axis : 2 * axis + 2])
        warper.affine(plan, angle, shifts, scale, shear, ours.center)
        return True

    return planner


def policy(transform: Any, form: Form) -> Planner:
    """RandAugment or TrivialAugmentWide."""
    warper, v2 = _Warper(transform, form), is_v2(transform)
    is_trivial = type(transform).__name__ == "TrivialAugmentWide"
    ours = _checked(
        transform, "num_magnitude_bins", *([] if is_trivial else ["num_ops", "magnitude"])
    )
    bins = ours.num_magnitude_bins

    @lru_cache(maxsize=64)
    def moves(height: int, width: int) -> list[tuple[str, list[float] | None, bool]]:
        if v2:
            space = transform._AUGMENTATION_SPACE.items()
            made = [(name, make(bins, height, width), signed) for name, (make, signed) in space]
        else:
            space = transform._augmentation_space(bins, *([] if is_trivial else [(height, width)]))
            made = [(name, *entry) for name, entry in space.items()]
        return [(n, None if m is None or not m.ndim else m.tolist(), s) for n, m, s in made]

    makers = [make for make, _ in transform._AUGMENTATION_SPACE.values()] if v2 else []
    if not all(is_own(make, "torchvision") for make in makers):
        raise ValueError("it has magnitudes of its own")
    if not {name for name, _, _ in moves(1, 1)} <= _MOVES:
        raise ValueError("it has moves of its own")

    def planner(plan: Plan, draws: Draws) -> bool:
        options = moves(plan.height, plan.width)
        for _ in range(1 if is_trivial else ours.num_ops):
            name, magnitudes, signed = options[draws.below(len(options))]
            magnitude = 0.0
            if magnitudes is not None:
                magnitude = magnitudes[draws.below(bins) if is_trivial else ours.magnitude]
                if signed and (draws.uniform(0, 1) <= 0.5 if v2 else draws.below(2)):
                    magnitude = -magnitude
            warper.move(plan, name, 255 * magnitude if v2 and name == "Solarize" else magnitude)
        return True

    return planner


def random_erasing(transform: Any, form: Form) -> Planner:
    if form is Form.PIL:
        raise ValueError("it is given a PIL image")
    probability, value = chance(transform), transform.value
    _checked(transform, "scale", "ratio")
    value = None if value in (None, "random") else list(check_numbers("value", value, (1, 3)))

    def planner(plan: Plan, draws: Draws) -> bool:
        if draws.uniform(0, 1) < probability:
            image = _stand_in(plan)
            if is_v2(transform):
                *box, values = map(transform.make_params([image]).get, "ijhwv")
            else:
                *box, values = transform.get_params(image, transform.scale, transform.ratio, value)
            if values is not None and values is not image:
                plan.erasures.append((*box, values))
        return True

    return planner


#: By the name of torchvision's class.
AUGMENTATIONS: dict[str, Reader] = {
    "ColorJitter": color_jitter,
    "GaussianBlur": gaussian_blur,
    "Grayscale": grayscale,
    "RandAugment": policy,
    "RandomAdjustSharpness": _adjustment(Adjustment.SHARPNESS, "sharpness_factor"),
    "RandomAffine": random_affine,
    "RandomAutocontrast": _adjustment(Adjustment.AUTOCONTRAST),
    "RandomEqualize": _adjustment(Adjustment.EQUALIZE),
    "RandomErasing": random_erasing,
    "RandomGrayscale": _adjustment(Adjustment.SATURATION),
    "RandomInvert": _adjustment(Adjustment.INVERT),
    "RandomPosterize": _adjustment(Adjustment.POSTERIZE, "bits"),
    "RandomRotation": random_rotation,
    "RandomSolarize": _adjustment(Adjustment.SOLARIZE, "threshold"),
    "TrivialAugmentWide": policy,
}
