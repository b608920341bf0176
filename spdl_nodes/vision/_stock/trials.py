"""Tries a planner against the installed torchvision and Pillow, whatever their release."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image

from spdl_nodes.engine.seeded import seeded
from spdl_nodes.vision._stock.geometry import Draws, Form, Reader
from spdl_nodes.vision._stock.plan import Plan, noise

Transform: TypeAlias = Callable[[Any], Any]

_SETTINGS = frozenset(
    [
        *("size", "max_size", "interpolation", "antialias", "scale", "ratio", "_log_ratio", "p"),
        *("padding", "pad_if_needed", "fill", "_fill", "padding_mode", "dtype", "mean", "std"),
        *("brightness", "contrast", "saturation", "hue", "sharpness_factor", "bits", "threshold"),
        *("degrees", "translate", "shear", "center", "expand", "kernel_size", "sigma", "value"),
        *("num_output_channels", "num_ops", "magnitude", "num_magnitude_bins"),
        *("_parameters", "_buffers"),  # Where a module may keep any of these.
    ]
)
_SCALARS = frozenset([int, float, bool, str, type(None), torch.dtype])
#: (height, width): larger and smaller than a trial's result, tall, and equal on one side.
_IMAGES = ((27, 38), (61, 17), (10, 19), (7, 9))
#: Enough for a policy to make each of its moves.
_ROUNDS = {"RandAugment": 6, "TrivialAugmentWide": 12}

#: The operations that have passed their trial in this process, which takes some milliseconds.
_tried: deque[Any] = deque(maxlen=64)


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


def settings(operation: Any) -> list[Any]:
    """Return what changes whenever the operation would have to be read anew."""
    values = [_frozen(value) for name, value in vars(operation).items() if name in _SETTINGS]
    is_policy = hasattr(type(operation), "_AUGMENTATION_SPACE")
    # v2's policies share a dict of moves, which users edit in place.
    return [*values, *(operation._AUGMENTATION_SPACE.items() if is_policy else ())]


def apply_all(operations: Sequence[Transform], image: Any) -> Any:
    for operation in operations:
        image = operation(image)
    return image


def try_out(
    operation: Any,
    read: Reader,
    form: Form,
    before: Sequence[Transform],
    render: Callable[[Plan], Any],
) -> None:
    """Raise unless the planner gives the pixels and makes the draws that `operation` does."""
    small, name = _small_copy(operation), type(operation).__name__
    trial = (type(small), settings(small), form, [*map(type, before)])
    if trial in list(_tried):
        return
    planner = read(small, form)

    def ours(image: Image.Image) -> Any:
        plan = Plan(None, lambda _: image)
        return render(plan) if planner(plan, Draws()) else None

    for seed, size in enumerate(_IMAGES * _ROUNDS.get(name, 1)):
        image = noise(*size)
        result, our_draw = _outcome(ours, image, seed)
        if result is None:
            continue
        expected, their_draw = _outcome(partial(apply_all, [*before, small]), image, seed)
        if our_draw != their_draw or not _agree(result, expected, name == "GaussianBlur"):
            raise ValueError("this torchvision or Pillow gives other results for it")
    _tried.append(trial)


def _small_copy(operation: Any) -> Any:
    """Keep the form of each argument, make the sizes small, and leave no chance of skipping."""
    small = copy.copy(operation)
    size = getattr(operation, "size", None)
    if isinstance(size, int):
        small.size = 10
    elif size is not None:
        small.size = (list if isinstance(size, list) else tuple)((10, 14)[: len(size)])
    if getattr(operation, "max_size", None) is not None:
        small.max_size = 20
    if hasattr(operation, "p"):
        small.p = 1.0
    return small


def _outcome(transform: Transform, image: Image.Image, seed: int) -> tuple[Any, float]:
    """Return the result and the draw that follows it, leaving every generator as it was."""

    def run(image: Image.Image) -> tuple[Any, float]:
        return transform(image), torch.rand(1).item()

    outcome: tuple[Any, float] = seeded(run)(image, np.random.default_rng(seed))
    return outcome


def _agree(ours: Any, theirs: Any, within_a_level: bool) -> bool:
    if type(ours) is not type(theirs):
        return False
    first, second = (
        each.contiguous().view(torch.uint8).numpy() if torch.is_tensor(each) else np.asarray(each)
        for each in (ours, theirs)
    )
    return first.shape == second.shape and abs(first.astype(int) - second).max() <= within_a_level
