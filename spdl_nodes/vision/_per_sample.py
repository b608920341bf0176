"""`PerSample`: any callable, on each sample, under that sample's seed."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from spdl_nodes.engine.errors import describe
from spdl_nodes.engine.seeded import OwnGenerator
from spdl_nodes.nodes.fields.checks import torchvision_names
from spdl_nodes.nodes.fields.protocol import SampleFunction
from spdl_nodes.vision._arguments import check_flag


class PerSample(SampleFunction):
    """Call `fn` on each decoded sample, in the workers. Native operations may go before and after.

    Its draws from torch's global generator, which are those of torchvision's transforms, depend
    only on the seed, the epoch and the sample's position, on any backend.

        node.fields(image=[V.RandomResizedCrop(224), V.PerSample(v2.RandomPerspective())])

    Args:
        fn: Takes a `(C, H, W)` tensor if the field holds images. It may return a PIL image.
        pil: Give it a PIL image instead.
    """

    def __init__(self, fn: Callable[[Any], Any], *, pil: bool = False) -> None:
        if isinstance(fn, type) and hasattr(fn, "forward"):
            raise TypeError(f"PerSample takes a transform with its brackets, like {fn.__name__}()")
        if not callable(fn):
            raise TypeError(
                f"PerSample takes a function or a transform, got {describe(fn)}; an operation "
                "from spdl_nodes.vision acts on each sample already"
            )
        self.fn, self.pil = fn, check_flag("pil", pil)
        self._function = _drawing_from_torch(fn)
        #: torchvision's v2 hands an array back as it is, without a word.
        self._ignores_arrays = not self.pil and _ignores_arrays(fn)

    def __repr__(self) -> str:
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return f"PerSample({name}{', pil=True' if self.pil else ''})"

    def _call(self, value: Any, seed: int) -> Any:
        if self._ignores_arrays and isinstance(value, np.ndarray):
            raise TypeError(
                f"{self!r} takes a tensor, but would get a {value.dtype} {value.shape} array; "
                "start the list with V.Decode(), or put v2.ToImage() before the transform"
            )
        with OwnGenerator(torch.Generator().manual_seed(seed)):
            return self._function(_as_pil(value) if self.pil else value)


def _ignores_arrays(transform: Any) -> bool:
    """Whether the first to get the value is one of torchvision's, and no conversion."""
    parts = getattr(transform, "transforms", None)
    if isinstance(transform, torch.nn.Sequential):
        parts = list(transform)
    if isinstance(parts, list | tuple) and parts:
        return _ignores_arrays(parts[0])
    name = next(torchvision_names(transform), None)
    return name not in (None, "ToImage", "ToTensor", "ToPILImage", "Lambda")


def _as_pil(image: Any) -> Any:
    from PIL import Image

    is_tensor = isinstance(image, torch.Tensor)
    pixels = image.permute(1, 2, 0).numpy() if is_tensor and image.ndim == 3 else image
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8:
        found = image.dtype if is_tensor else type(image).__name__
        raise TypeError(f"PerSample(pil=True) needs a uint8 image, got {found}")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _drawing_from_torch(transform: Any) -> Any:
    """Replace the two transforms of torchvision's v1 that draw from Python's global generator."""
    kind = type(transform)
    parts = getattr(transform, "transforms", None)
    if not kind.__module__.startswith("torchvision.") or not isinstance(parts, list | tuple):
        return transform
    replaced = [_drawing_from_torch(part) for part in parts]
    if kind.__module__ == "torchvision.transforms.transforms":
        if kind.__name__ == "RandomChoice":
            return _Choice(replaced, transform.p or [1] * len(parts))
        if kind.__name__ == "RandomOrder":
            return _Order(replaced)
    if all(new is old for new, old in zip(replaced, parts, strict=True)):
        return transform
    twin = copy.copy(transform)
    twin.transforms = replaced
    return twin


class _Choice:
    def __init__(self, transforms: list[Any], weights: Any) -> None:
        self._transforms, self._weights = transforms, torch.tensor(weights, dtype=torch.float64)

    def __call__(self, image: Any) -> Any:
        return self._transforms[int(torch.multinomial(self._weights, 1))](image)


class _Order:
    def __init__(self, transforms: list[Any]) -> None:
        self._transforms = transforms

    def __call__(self, image: Any) -> Any:
        for index in torch.randperm(len(self._transforms)).tolist():
            image = self._transforms[index](image)
        return image
