"""Image operations for `.fields`, with torchvision's names, arguments and meaning.

A field's operations fuse into one native call that decodes only the pixels they need:

    node.fields(image=[V.RandomResizedCrop(224), V.RandomHorizontalFlip()])
"""

from spdl_nodes.vision._affine import RandomAffine, RandomRotation
from spdl_nodes.vision._auto_augment import RandAugment, TrivialAugmentWide
from spdl_nodes.vision._color import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from spdl_nodes.vision._containers import RandomApply, Views
from spdl_nodes.vision._decode import Decode
from spdl_nodes.vision._erasing import RandomErasing
from spdl_nodes.vision._following import Boxes, Mask
from spdl_nodes.vision._geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from spdl_nodes.vision._mixing import CutMix, MixUp, RandomChoice
from spdl_nodes.vision._on_device import ToDevice
from spdl_nodes.vision._per_sample import PerSample
from spdl_nodes.vision._values import Normalize, ToDtype

__all__ = [
    "Boxes",
    "CenterCrop",
    "ColorJitter",
    "CutMix",
    "Decode",
    "GaussianBlur",
    "Grayscale",
    "Mask",
    "MixUp",
    "Normalize",
    "Pad",
    "PerSample",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ToDevice",
    "ToDtype",
    "TrivialAugmentWide",
    "Views",
]
