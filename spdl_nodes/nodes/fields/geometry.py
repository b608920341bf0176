"""Finds the steps that would move an image away from the mask or boxes that follow it."""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from inspect import getattr_static
from types import FunctionType, ModuleType
from typing import Any

import torch

from spdl_nodes.nodes.fields.operation import FieldOperation
from spdl_nodes.nodes.fields.protocol import Following, SampleFunction, SampleOperation

#: Parts of the names of torchvision's and Pillow's transforms, in lower case.
_MOVING = (
    *("flip", "mirror", "transpose", "affine", "rotat", "perspective", "elastic", "deform"),
    *("augment", "augmix", "resizedcrop"),
)
_RESIZING = ("crop", "resize", "pad", "zoomout", "scalejitter", "shortestsize")
#: The classes of torchvision's `tv_tensors` that mark places in an image, and what follows for us.
_FOLLOWERS = {"Mask": "V.Mask", "BoundingBoxes": "V.Boxes"}


def check_followable(name: str, leader: str, steps: list[Any]) -> None:
    """Raise if one of the leader's `steps` is known to move pixels where `name` cannot follow."""
    for step in steps:
        if isinstance(step, FieldOperation) and step._mixes_samples:
            raise ValueError(
                f"field {name!r} cannot follow {type(step).__name__} in field {leader!r}; mix both "
                "in an sn.FieldOperation of your own, with other_fields"
            )
        for kind, library in _foreign_moves(step):
            has_twin = hasattr(sys.modules.get("spdl_nodes.vision"), kind)
            native = f"V.{kind}" if has_twin else "the crops, flips, warps and policies of V"
            raise ValueError(
                f"field {name!r} cannot follow {kind} from {library} in field {leader!r}; use "
                f"{native}, or move both fields yourself, in a .map() before .batch() or in an "
                "sn.FieldOperation with other_fields"
            )


def moves_pixels(step: Any) -> bool:
    if isinstance(step, SampleOperation):
        return step._moves_pixels()
    return any(_foreign_moves(step))


def left_behind(sample: Mapping[Any, Any], named: Collection[str], leader: str) -> Iterator[str]:
    """Describe the fields that torchvision's transforms would move with `leader`, and we do not."""
    if (types := sys.modules.get("torchvision.tv_tensors")) is None:
        return
    for name, value in sample.items():
        # torchvision's detection datasets keep theirs in a dict.
        is_nested = isinstance(value, Mapping)
        values = value.values() if is_nested else [value]
        fix = "Make that a field of its own, with " if is_nested else f"Pass {name}="
        for kind, follower in _FOLLOWERS.items():
            marks = getattr(types, kind, ())  # A worker may be importing the module just now.
            if name not in named and any(isinstance(each, marks) for each in values):
                yield (
                    f"field {name!r} holds torchvision's {kind}, which stays where it is while the "
                    f"pixels of {leader!r} move. {fix}[{follower}(like={leader!r})]; or pass "
                    f"{name}=[] to keep it so."
                )


def _foreign_moves(step: Any) -> Iterator[tuple[str, str]]:
    function = step.fn if isinstance(step, SampleFunction) else step
    return _geometric(function, _MOVING + _RESIZING, set())


def _geometric(step: Any, parts: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, str]]:
    """Yield the name and library of each transform in `step` whose name has one of `parts`."""
    if id(step) in seen or not callable(step):
        return
    seen.add(id(step))
    own_class = step if isinstance(step, type) else type(step)
    kinds = [step] if isinstance(step, FunctionType) else own_class.__mro__
    for kind in kinds:
        if (library := (kind.__module__ or "").partition(".")[0]) in ("torchvision", "PIL"):
            name = kind.__name__.lower().replace("_", "")
            if name != "exiftranspose" and any(part in name for part in parts):
                yield kind.__name__, library
            break
    else:
        if isinstance(step, FunctionType):
            # It may well restore the size, and a size that stays changed shows when it runs.
            for named in _named_by(step):
                yield from _geometric(named, _MOVING, seen)
    inner = getattr(step, "transforms", None)
    if not isinstance(inner, list | tuple):
        inner = list(step.children()) if isinstance(step, torch.nn.Module) else []
    # Statically, since a proxy would answer with another proxy for ever.
    wrapped = step.func if isinstance(step, partial) else getattr_static(step, "lambd", None)
    for each in (*inner, wrapped):
        yield from _geometric(each, parts, seen)


def _named_by(function: FunctionType) -> Iterator[Any]:
    """Yield what a function names, directly or through the modules of torchvision and Pillow."""
    if (function.__module__ or "").partition(".")[0] in ("torch", "numpy", "spdl_nodes"):
        return
    names = function.__code__.co_names
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            values.append(cell.cell_contents)
    modules = set()
    for value in values:  # It grows.
        if not isinstance(value, ModuleType):
            yield value
        elif value.__name__.startswith(("torchvision", "PIL")) and value not in modules:
            modules.add(value)
            values += [vars(value)[name] for name in names if name in vars(value)]


def is_left_to_user(name: str, own: list[Any], leaders: list[Any]) -> bool:
    """Whether the user's code has the follower `name` in hand, and may resize it to match."""
    if any(isinstance(step, FieldOperation) and name in step.other_fields for step in leaders):
        return True
    return any(
        not isinstance(step, Following) and getattr(step, "_device", None) is None for step in own
    )


def image_sizes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(image_sizes, value))
    return tuple(value.shape) if isinstance(value, torch.Tensor) else ()


def check_sizes_kept(name: str, before: Any, after: Any) -> None:
    """Compare `image_sizes`. Padding a list into a batch, or another layout, moves no pixel."""
    if isinstance(after, list):
        befores = before if isinstance(before, list) else [before] * len(after)
        for old, new in zip(befores, after, strict=False):
            check_sizes_kept(name, old, new)
    elif isinstance(before, tuple) and len(before) == len(after) >= 3:
        is_same_layout = after[-3] == before[-3] or after[-3] in (1, 3, 4)
        if is_same_layout and after[-2:] != before[-2:] and after[-3:-1] != before[-2:]:
            raise ValueError(
                f"field {name!r} follows only native operations, but a step on the batch has "
                f"changed the image's size from {before[-2:]} to {after[-2:]}; use V.Resize, or "
                "resize both in an sn.FieldOperation with other_fields"
            )
