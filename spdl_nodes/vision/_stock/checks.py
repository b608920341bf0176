"""Tells whether torchvision's objects are as it ships them. Imports none of them."""

import sys
from types import FunctionType
from typing import Any

import torch
from torch.utils.data import Subset

_FOLDER = "torchvision.datasets.folder"
_V1 = "torchvision.transforms"
_V2 = "torchvision.transforms.v2"
_GEOMETRY = "resize resized_crop crop center_crop pad affine rotate"
_COLORS = (
    "adjust_brightness adjust_contrast adjust_saturation adjust_hue adjust_sharpness "
    "posterize solarize autocontrast equalize invert"
)
_AUGMENTATIONS = f"{_COLORS} rgb_to_grayscale gaussian_blur erase"

#: What the fused code stands in for, besides the classes' own methods.
_FUNCTIONS = {
    _FOLDER: "default_loader pil_loader",
    f"{_V1}.functional": f"{_GEOMETRY} hflip vflip get_dimensions to_tensor pil_to_tensor "
    f"convert_image_dtype normalize {_AUGMENTATIONS}",
    f"{_V1}._functional_pil": f"resize crop pad hflip vflip affine rotate {_COLORS}",
    f"{_V1}._functional_tensor": "crop pad hflip vflip convert_image_dtype normalize",
    f"{_V2}.functional": f"{_GEOMETRY} horizontal_flip vertical_flip to_image pil_to_tensor "
    f"to_dtype normalize {_AUGMENTATIONS}",
    f"{_V1}.autoaugment": "_apply_op",
    "PIL.Image": "open Image.convert Image.crop Image.resize Image.transpose "
    "blend Image.filter Image.point Image.rotate Image.transform",
}
_TRANSFORM_METHODS = (
    "__call__",
    "forward",
    "get_params",
    "make_params",
    "transform",
    "check_inputs",
    "_augmentation_space",
    "_apply_image_or_video_transform",
    "_get_random_item",
)
_DATASET_METHODS = ("__getitem__", "__getitems__")


class NotStock(Exception):
    """Says why nothing can be fused."""


def is_own(function: Any, *packages: str) -> bool:
    """Tell by where the code lives, which `functools.wraps` does not hide."""
    if type(function) is not FunctionType:
        return False
    return function.__globals__.get("__name__", "").partition(".")[0] in packages


def patched_function() -> str | None:
    """Return the name of a function of torchvision or Pillow that has been replaced."""
    for module_name, names in _FUNCTIONS.items():
        if (module := sys.modules.get(module_name)) is None:
            continue
        for name in names.split():
            function = module
            for part in name.split("."):
                function = getattr(function, part)
            package = module_name.partition(".")[0]
            if not is_own(function, package) or function.__name__ != part:
                return f"{module_name}.{name}"
    return None


def _is_class_of(value: Any, *module_names: str) -> bool:
    kind: type = type(value)
    if not kind.__module__.startswith("torchvision."):
        return False
    return any(getattr(sys.modules.get(name), kind.__name__, None) is kind for name in module_names)


def _has_own_methods(value: Any, names: tuple[str, ...]) -> bool:
    for name in names:
        method = getattr(type(value), name, None)
        if method is not None and not is_own(method, "torch", "torchvision"):
            return False
    own: dict[str, Any] = vars(value)
    return own.keys().isdisjoint(names)


def unwrap_folder(dataset: Any) -> tuple[list[Any], Any]:
    """Return the `Subset`s, the outermost first, and the stock folder inside them."""
    subsets = []
    while type(dataset) is Subset and _has_own_methods(dataset, _DATASET_METHODS):
        subsets.append(dataset)
        dataset = dataset.dataset
    name = type(dataset).__name__
    if not _is_class_of(dataset, _FOLDER) or name not in ("ImageFolder", "DatasetFolder"):
        raise NotStock(f"{name} is not torchvision's own ImageFolder")
    if not _has_own_methods(dataset, _DATASET_METHODS):
        raise NotStock(f"{name} has been patched")
    module = sys.modules[_FOLDER]
    if dataset.loader is not module.pil_loader:
        if dataset.loader is not module.default_loader:
            raise NotStock("the dataset has its own loader")
        if (backend := sys.modules["torchvision"].get_image_backend()) != "PIL":
            raise NotStock(f"the image backend is {backend}")
    return subsets, dataset


def stock_transform_name(transform: Any) -> str | None:
    """Return the class's name, unless it is foreign, subclassed, patched or hooked."""
    if not (_is_class_of(transform, _V1, _V2) or type(transform) is torch.nn.Sequential):
        return None
    if isinstance(transform, torch.nn.Module):
        everywhere = torch.nn.modules.module
        if transform._forward_hooks or transform._forward_pre_hooks:
            return None
        if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
            return None
    return type(transform).__name__ if _has_own_methods(transform, _TRANSFORM_METHODS) else None
